"""`kit init` and `kit lab`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from kit.host.cli import console
from kit.host.cli import options as shared

if TYPE_CHECKING:
    from kit.host.planning.options import EnvironmentOptions

LAB_EXAMPLES = """\b
Examples:
  kit lab bert/xla-cpu
  kit lab llama/cpu -p model=openai-community/gpt2 -p layers=2
  kit lab bert/cpu -- --no-browser --port 8890      options for JupyterLab
"""


def init(folder: Annotated[Path, Argument(metavar="DIR", help="Made if need be.")]) -> None:
    """Start a project: a catalog, a stack and an example notebook."""
    from kit.host.planning.project import start_project

    for path in start_project(folder):
        console.out.print(console.safe(str(path)))
    run = "kit run --suite project --no-skips"
    console.out.print(console.safe(f"\nNext: cd {shlex.quote(str(folder))} && {run}"))


@shared.with_environment()
def lab(
    case: Annotated[str, Argument(help="NAME[+VARIANT]/DEVICE[@STACK], or a notebook's path.")],
    jupyter: Annotated[
        list[str] | None, Argument(metavar="[-- OPTION...]", help="Passed to JupyterLab.")
    ] = None,
    device: shared.DeviceName = None,
    parameters: shared.Parameters = None,
    stack: shared.StackName = None,
    *,
    environment: EnvironmentOptions,
) -> None:
    """Open a working copy of a case's notebook in JupyterLab, on its pinned kernel."""
    from kit.host.execution.lab import open_lab
    from kit.host.planning.catalog import load_catalog
    from kit.host.planning.options import Selection, Settings
    from kit.host.planning.parameters import split_assignments
    from kit.host.planning.plan import plan_run

    settings = Settings(split_assignments(parameters or ()), environment)
    job = plan_run(load_catalog(), Selection((case,), (), device, stack), settings).only_job()
    raise Exit(3 if open_lab(job, jupyter or (), console.tell) else 0)
