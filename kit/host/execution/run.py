"""A run, in stages: plan, resolve, build, execute, report. No command line is involved."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

from kit import __version__
from kit.errors import DeviceUnavailableError, InputError, KitError
from kit.host import stacks
from kit.host.execution import folder as run_folder
from kit.host.execution.execute import INTERRUPTED
from kit.host.execution.kernelspec import register_kernel
from kit.host.execution.kitcopy import kit_copy
from kit.host.execution.machine import describe_machine
from kit.host.execution.outcome import CaseRunner, mark_unsaved
from kit.host.execution.schedule import run_side_by_side
from kit.host.execution.shell import describe_shell
from kit.host.execution.verdict import Verdict, not_run
from kit.host.planning.catalog import Catalog, load_catalog
from kit.host.planning.options import RunOptions, Selection
from kit.host.planning.plan import Job, plan_jobs
from kit.host.planning.selection import other_shards
from kit.host.report import write_case_page, write_reports
from kit.host.secrets import Secrets
from kit.host.stacks import Environment, EnvironmentRequest, Resolution
from kit.results import CaseResult, RunResult, Status

# Once interrupted, pages show the cells only for so long: a stop must take under five seconds.
_RENDER_SECONDS_AFTER_STOP = 1.0


class Observer:
    """Hears of a run's progress. `case_progress` is called from several threads."""

    def planned(self, jobs: list[Job]) -> None: ...
    def preparing(self, message: str) -> None: ...
    def case_progress(self, case_id: str, message: str) -> None: ...
    def case_finished(self, result: CaseResult, resumed: bool) -> None: ...


@dataclass(frozen=True)
class Run:
    result: RunResult
    folder: Path


class ReportError(KitError):
    """The cases ran, and the reports could not be written."""

    result: RunResult


def run_cases(
    selection: Selection,
    options: RunOptions | None = None,
    out: Path | None = None,
    observer: Observer | None = None,
    catalog: Catalog | None = None,
) -> Run:
    """Wrong input raises InputError before anything is built. A case's fault is its result."""
    options, observer = options or RunOptions(), observer or Observer()
    began = time.monotonic()
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    jobs = plan_jobs(catalog or load_catalog(), selection, options)
    elsewhere = other_shards([job.case for job in jobs], *selection.shard or (1, 1))
    jobs = [job for job in jobs if job.case.id not in elsewhere]
    run_folder.check_folder(out, options.resume, [job.case.id for job in jobs])
    secrets = Secrets([job.all_parameters for job in jobs], [options.command, repr(options)])
    observer.planned(jobs)

    def preparing(message: str) -> None:
        observer.preparing(secrets.hide(message))

    stop, resolutions = threading.Event(), {}
    try:
        resolutions = _resolve(jobs, preparing)
    except KeyboardInterrupt:
        stop.set()
    code = kit_copy()
    with run_folder.claimed(out, options.resume) as folder:
        runner = CaseRunner(folder, code, secrets, options.strict, stop)
        progress = _Progress(runner, observer)
        environments: dict[EnvironmentRequest, Environment | KitError] = {}
        try:
            for request, resolution in resolutions.items():
                environments[request] = _build(resolution, code, preparing)
        except KeyboardInterrupt:
            stop.set()
        with _signals_set(stop):
            _execute(jobs, environments, options, progress)
            result = RunResult(
                kit_version=__version__,
                started=started,
                seconds=round(time.monotonic() - began, 3),
                command=secrets.hide(options.command),
                machine=secrets.hide_within(describe_machine() | describe_shell()),
                interrupted=stop.is_set(),
                other_shards=elsewhere,
                cases=[progress.result_of(job) for job in jobs],
            )
            _report(result, folder)
    return Run(result, folder)


def _resolve(
    jobs: list[Job], progress: Callable[[str], None]
) -> dict[EnvironmentRequest, Resolution | KitError]:
    resolutions: dict[EnvironmentRequest, Resolution | KitError] = {}
    wanted = [job.request for job in jobs if job.case.applies]
    pinned = [job.pinned_request for job in jobs if job.case.applies and job.pinned_request]
    for request in dict.fromkeys([*wanted, *pinned]):
        try:
            resolutions[request] = stacks.resolve(request, progress)
        except KitError as error:
            # The overrides may be the very thing that makes the pins resolve.
            if isinstance(error, InputError) and request in wanted:
                raise
            resolutions[request] = error
    return resolutions


def _build(
    resolution: Resolution | KitError, code: Path, progress: Callable[[str], None]
) -> Environment | KitError:
    if isinstance(resolution, KitError):
        return resolution
    try:
        environment = stacks.build(resolution, progress)
    except KitError as error:
        return error
    register_kernel(resolution.request, environment.python, code)
    return environment


class _Progress:
    """The results so far. Each gets its page as it comes, in this one warm process."""

    def __init__(self, runner: CaseRunner, observer: Observer) -> None:
        self.runner = runner
        self.observer = observer
        self.results: dict[str, CaseResult] = {}
        self._render_until: float | None = None

    def add(self, result: CaseResult, fingerprint: str = "") -> None:
        if self.runner.stop.is_set() and self._render_until is None:
            self._render_until = time.monotonic() + _RENDER_SECONDS_AFTER_STOP
        hurried = self._render_until is not None and time.monotonic() > self._render_until
        try:
            write_case_page(
                replace(result, notebook=None) if hurried else result, self.runner.folder
            )
            run_folder.keep_case(self.runner.folder, result, fingerprint)
        except OSError as error:
            result.report = None
            mark_unsaved(result, error)
        self.results[result.id] = result
        self.observer.case_finished(result, False)

    def add_not_run(self, result: CaseResult) -> None:
        """What an earlier run finished stays on disk, for a --resume that can build its stack."""
        if run_folder.holds_verdict(self.runner.folder, result.id):
            self.results[result.id] = replace(result, report=None)
            self.observer.case_finished(result, False)
        else:
            self.add(result)

    def result_of(self, job: Job) -> CaseResult:
        """A case that never began gets no files, so what an earlier run finished stays."""
        if job.case.id not in self.results:
            return replace(self.runner.result(job, Verdict(Status.ERROR, INTERRUPTED)), report=None)
        return self.results[job.case.id]


def _execute(
    jobs: list[Job],
    environments: dict[EnvironmentRequest, Environment | KitError],
    options: RunOptions,
    progress: _Progress,
) -> None:
    runner, observer, shell = progress.runner, progress.observer, describe_shell()
    ready: dict[str, tuple[Environment, str]] = {}

    def before(job: Job) -> Environment | KitError | None:
        return environments.get(job.pinned_request) if job.pinned_request else None

    for job in jobs:
        case, environment = job.case, environments.get(job.request)
        if not case.applies or isinstance(environment, KitError):
            progress.add_not_run(runner.result(job, _obstacle(job, environment, options.strict)))
        elif environment:
            fingerprint = runner.fingerprint(job, environment, before(job), shell)
            if options.resume and (
                kept := run_folder.kept_case(runner.folder, case.id, fingerprint)
            ):
                progress.results[case.id] = kept
                observer.case_finished(kept, True)
            else:
                ready[case.id] = environment, fingerprint

    def work(job: Job, threads: int) -> CaseResult:
        def tell(message: str) -> None:
            observer.case_progress(job.case.id, runner.secrets.hide(str(message)))

        run_folder.clear_case(runner.folder, job.case.id)
        return runner.run(job, ready[job.case.id][0], before(job), threads, tell)

    to_run = [job for job in jobs if job.case.id in ready]
    for job, result in run_side_by_side(to_run, options.jobs, work, runner.stop):
        progress.add(result, ready[job.case.id][1])


def _obstacle(job: Job, error: object, strict: bool) -> Verdict:
    case = job.case
    if not case.applies:
        wanted = case.workload.devices
        hint = "" if "*" in wanted else f": it is for {', '.join(wanted)}"
        reason = f"{case.name} does not apply on {case.device}{hint}."
        return not_run(reason, may_skip=True, strict=strict)
    absent = isinstance(error, DeviceUnavailableError | stacks.UnsupportedPlatformError)
    return not_run(str(error), may_skip=absent and not case.required, strict=strict)


def _report(result: RunResult, folder: Path) -> None:
    try:
        write_reports(result, folder)
    except OSError as error:
        failure = ReportError(
            f"Cannot write the reports to {folder}: {error.strerror}.",
            "Make room, then run again with --resume.",
        )
        failure.result = result
        raise failure from None


@contextmanager
def _signals_set(stop: threading.Event) -> Iterator[None]:
    """While kernels run, a signal asks for an orderly stop, and cannot tear a report."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if in_main else []
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
