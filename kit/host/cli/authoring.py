"""`kit init` and `kit lab`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from kit.host.cli import console
from kit.host.cli import options as shared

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
    console.out.print(
        console.safe(f"\nNext: cd {shlex.quote(str(folder))} && kit run --suite project")
    )


def lab(
    case: Annotated[str, Argument(help="NAME[+VARIANT]/DEVICE[@STACK], or a notebook's path.")],
    jupyter: Annotated[
        list[str] | None, Argument(metavar="[-- OPTION...]", help="Passed to JupyterLab.")
    ] = None,
    device: shared.DeviceName = None,
    parameters: shared.Parameters = None,
    stack: shared.StackName = None,
    requirements: shared.Requirements = None,
    python: shared.Python = None,
    with_: shared.With = None,
    constraints: shared.Constraints = None,
    upgrade: shared.Upgrade = None,
    index: shared.Index = None,
    find_links: shared.FindLinks = None,
    offline: shared.Offline = False,
) -> None:
    """Open a working copy of a case's notebook in JupyterLab, on its pinned kernel."""
    from kit.host.execution.lab import open_lab
    from kit.host.planning.options import RunOptions, Selection
    from kit.host.planning.parameters import split_assignments

    options = RunOptions(
        parameters=split_assignments(parameters or ()),
        environment=shared.environment_options(
            requirements, python, with_, constraints, upgrade, index, find_links, offline
        ),
    )
    status = open_lab(Selection((case,), (), device, stack), options, jupyter or (), console.tell)
    raise Exit(3 if status else 0)
