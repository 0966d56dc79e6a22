"""`kit selftest`."""

from __future__ import annotations

from typing import Annotated

from rich.text import Text
from typer import Exit, Option

from kit.host.cli import console
from kit.host.cli import options as shared
from kit.host.cli.running import run_and_recap
from kit.results import Status

_FIGURES = ("caught", "located", "false-alarms", "sensitivity-float32", "sensitivity-bf16")


def selftest(
    device: Annotated[str, Option(metavar="NAME", help="Plant the faults in this device.")] = "cpu",
    parameters: shared.Parameters = None,
    out: shared.Out = None,
    stack: shared.StackName = None,
    requirements: shared.Requirements = None,
    python: shared.Python = None,
    with_: shared.With = None,
    constraints: shared.Constraints = None,
    upgrade: shared.Upgrade = None,
    index: shared.Index = None,
    find_links: shared.FindLinks = None,
    offline: shared.Offline = False,
    timeout: shared.Timeout = None,
) -> None:
    """Plant faults one at a time, and count those that the checks catch."""
    from kit.host.planning.options import RunOptions, Selection
    from kit.host.planning.parameters import split_assignments
    from kit.host.report.text import GLYPHS

    options = RunOptions(
        parameters=split_assignments(parameters or ()),
        environment=shared.environment_options(
            requirements, python, with_, constraints, upgrade, index, find_links, offline
        ),
        timeout=timeout,
        excuse_known=False,
        compare_with_pinned=False,
        command=console.command_line(),
    )
    finished = run_and_recap(Selection(("selftest",), device=device, stack=stack), options, out)
    checks = {check.name: check for case in finished.result.cases for check in case.checks}
    if figures := [checks[name] for name in _FIGURES if name in checks]:
        console.out.print(Text(console.safe(f"\nPlanted faults on {device}"), "bold"))
    for check in figures:
        colour = "green" if check.status is Status.PASSED else "red"
        wrong = "" if check.name.startswith("sens") else ", ".join(f.where for f in check.findings)
        text = console.safe(f"{check.detail} Not: {wrong}." if wrong else check.detail)
        console.out.print(Text.assemble((f"  {GLYPHS[check.status]} ", colour), text))
    raise Exit(finished.result.exit_code)
