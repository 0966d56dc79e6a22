"""The command `kit watch`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Exit

from kit.host.cli import options as shared
from kit.host.cli.console import command_line, err, tell

EXAMPLES = """\b
Examples:
  kit watch -- python train.py --lr 3e-4
  kit watch --out runs/burn-in -- torchrun --nproc-per-node 8 train.py

\b
It exits as COMMAND does if that fails, and else by the verdict.
"""


def watch(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The real job.")],
    out: shared.Out = None,
    allow: shared.Allow = None,
) -> None:
    """Follow a real job to its end, with checks that change nothing in it."""
    from kit.host.execution.folder import check_folder, claimed
    from kit.host.execution.following import follow
    from kit.host.planning import allow as allowing
    from kit.host.report import print_recap

    allowing.require_plugins(
        allowing.unknown_checks(allowing.parse_allowances(allow or []), ()), set()
    )
    allowances = allowing.parse_allowances(allowing.with_configured(allow))
    check_folder(out, None, ())
    with claimed(out, False) as folder:
        tell(f"kit watch: the report is kept current in {folder / 'index.html'}")
        status, run = follow(command, folder, allowances, command_line(), tell)
    if run:
        print_recap(run, folder, err)  # the job's own output may be piped on
    raise Exit(status or (run.exit_code if run else 3))
