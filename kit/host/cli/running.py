"""`kit run` and `kit report`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from kit.errors import InputError, KitError
from kit.host.cli import blaming, console
from kit.host.cli import options as shared
from kit.results import RunResult, Status

if TYPE_CHECKING:
    from kit.host.execution.run import Run
    from kit.host.planning.options import RunOptions, Selection

EXAMPLES = """\b
Examples:
  kit run                                        the suite smoke
  kit run bert/xla-cpu -p steps=20 -p precision=bf16
  kit run '*/xla-cpu' --with ./torch_xla.whl     your build, under the pinned libraries
  kit run llama/cpu -r requirements.txt          your own pins
  kit run my.ipynb --device xla-cpu              your own notebook
  kit run --baseline runs/yesterday              fail only for what got worse
  kit run --suite smoke --shard 1/2 --out runs/1
"""


def run(
    cases: Annotated[
        list[str] | None,
        Argument(metavar="[CASE|NOTEBOOK]...", help="NAME[+VARIANT]/DEVICE[@STACK], or a path."),
    ] = None,
    suite: Annotated[list[str] | None, Option(metavar="NAME", help="Add a suite's cases.")] = None,
    device: shared.DeviceName = None,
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
    jobs: Annotated[
        int | None, Option("--jobs", "-j", metavar="N", help="Cases at once. Default: one a core.")
    ] = None,
    timeout: shared.Timeout = None,
    strict: Annotated[
        bool, Option("--strict", help="Known faults fail, and skips are errors.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Keep the finished cases in --out.")] = False,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run part I of N.")] = None,
    ray_address: shared.RayAddress = None,
    baseline: Annotated[
        Path | None, Option(metavar="RUN", help="Compare with this run. Implies --jobs 1.")
    ] = None,
    measure: shared.Measure = None,
) -> None:
    """Run cases, and write a report."""
    from kit.host.planning.options import RunOptions, Selection
    from kit.host.planning.parameters import split_assignments
    from kit.host.planning.selection import parse_shard

    if baseline:
        _check_baseline(baseline, out)
    elif measure is not None:
        raise InputError("--measure and --no-measure belong to --baseline.")
    part = None if shard is None else parse_shard(shard)
    selection = Selection(tuple(cases or ()), tuple(suite or ()), device, stack, part)
    options = RunOptions(
        parameters=split_assignments(parameters or ()),
        environment=shared.environment_options(
            requirements, python, with_, constraints, upgrade, index, find_links, offline
        ),
        jobs=1 if baseline and jobs is None else jobs,
        timeout=timeout,
        strict=strict,
        resume=resume,
        ray_address=ray_address,
        command=console.command_line(),
    )
    finished = run_and_recap(selection, options, out)
    result = finished.result
    if not baseline or result.interrupted:
        raise Exit(result.exit_code)
    comparison = blaming.compared(baseline, finished.folder, measure, options.parameters)
    blaming.show(comparison, finished.folder / "comparison.html")
    incomplete = any(case.status is Status.ERROR for case in result.cases)
    raise Exit(3 if incomplete and comparison.exit_code != 1 else comparison.exit_code)


def _check_baseline(baseline: Path, out: Path | None) -> None:
    from kit.host.report.folder import read_run, results_file

    read_run(baseline)
    if out and results_file(baseline).resolve() == results_file(out).resolve():
        raise InputError("--baseline and --out name one folder.", "Give --out a new one.")


def run_and_recap(selection: Selection, options: RunOptions, out: Path | None) -> Run:
    from kit.host.cli.live import LiveProgress
    from kit.host.execution.run import ReportError, run_cases

    try:
        with LiveProgress() as progress:
            finished = run_cases(selection, options, out, progress)
    except ReportError as error:
        console.complain(error)
        raise Exit(error.result.exit_code if error.result.exit_code in (1, 130) else 3) from None
    _recap(finished.result, finished.folder)
    return finished


def _recap(result: RunResult, folder: Path) -> None:
    from kit.host.report import append_step_summary, print_recap

    print_recap(result, folder, console.out)
    try:
        append_step_summary(result)
    except KitError as error:  # the exit code stays the verdict's
        console.complain(error)


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders that `kit run` wrote.")],
    out: shared.Out = None,
) -> None:
    """Merge runs from several machines or shards into one report."""
    from kit.host.execution.folder import new_folder
    from kit.host.report import merge_runs, read_run

    if out is None:
        for folder in runs:  # so that wrong input leaves no empty folder behind
            read_run(folder)
        out = new_folder()
    merged = merge_runs(runs, out)
    _recap(merged, out)
    raise Exit(merged.exit_code)
