"""The stage `execute`: a result for every job. Whatever befalls one case, the others go on."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from kit.errors import KitError
from kit.host.execution import folder as run_folder
from kit.host.execution import outcome
from kit.host.execution.case import CaseRunner
from kit.host.execution.environments import Built
from kit.host.execution.observer import RunListener
from kit.host.execution.schedule import run_side_by_side
from kit.host.planning.plan import Job
from kit.host.report import write_case_page
from kit.host.stacks import Environment, EnvironmentRequest
from kit.host.stacks.cache import key_of
from kit.imports import import_meanwhile
from kit.results import CaseResult, Status

# Once interrupted, pages show the cells only for so long: a stop must take under five seconds.
_RENDER_SECONDS_AFTER_STOP = 1.0


def execute_all(
    jobs: list[Job],
    environments: Mapping[EnvironmentRequest, Built],
    runner: CaseRunner,
    observer: RunListener,
    *,
    resume: bool,
    width: int | None,
) -> list[CaseResult]:
    """Return each job's result, in order. A run that was stopped may lack environments."""
    ledger, secrets = _Ledger(runner, observer), runner.secrets
    ready: dict[str, tuple[Environment, Built | None, str]] = {}
    for job in jobs:
        environment = environments.get(job.request)
        before = environments.get(job.pinned_request) if job.pinned_request else None
        if not job.case.applies or isinstance(environment, KitError):
            ledger.add_not_run(outcome.obstructed(job, environment, secrets))
        elif environment:
            try:
                work_done = runner.fingerprint(job, environment, before)
                fingerprint = key_of(work_done, [*map(str, job.allow)], job.in_place)
            except OSError as error:  # it reads the user's model and data folders
                ledger.add_not_run(outcome.broken(job, error, secrets, environment))
                continue
            if resume and (kept := run_folder.kept_case(runner.folder, job.case.id, fingerprint)):
                ledger.show(kept, resumed=True)
            else:
                ready[job.case.id] = environment, before, fingerprint

    def work(job: Job, threads: int) -> CaseResult:
        def tell(message: str) -> None:
            observer.case_progress(job.case.id, secrets.hide(message))

        environment, before, fingerprint = ready[job.case.id]
        try:
            return runner.run(job, environment, before, fingerprint, threads, tell)
        except BaseException as error:  # asyncio's too. No signal is raised in this thread
            return outcome.broken(job, error, secrets, environment)

    if to_run := [job for job in jobs if job.case.id in ready]:
        import_meanwhile("kit.host.report.notebook")
    # Closed, or after an exception here the kernels would run on, deaf to every signal.
    with closing(run_side_by_side(to_run, width, work, runner.stop)) as results:
        for result in results:
            ledger.add(result, ready[result.id][2])
    # A case that never began gets no files, so what an earlier run finished stays.
    return [
        ledger.results.get(job.case.id) or replace(outcome.interrupted(job, secrets), report=None)
        for job in jobs
    ]


class _Ledger:
    """The results so far. Each gets its page as it comes, in this one warm process."""

    def __init__(self, runner: CaseRunner, observer: RunListener) -> None:
        self.runner, self.observer = runner, observer
        self.results: dict[str, CaseResult] = {}
        self._render_until: float | None = None

    def add(self, result: CaseResult, fingerprint: str = "") -> None:
        folder = self.runner.folder
        if self.runner.stop.is_set() and self._render_until is None:
            self._render_until = time.monotonic() + _RENDER_SECONDS_AFTER_STOP
        hurried = self._render_until is not None and time.monotonic() > self._render_until
        try:
            write_case_page(replace(result, notebook=None) if hurried else result, folder)
            run_folder.keep_case(folder, result, fingerprint)
            if fingerprint and result.crash is None and result.status is not Status.ERROR:
                run_folder.drop_kept(folder, result.id)
        except Exception as error:
            result.report = None
            outcome.mark_unsaved(result, error, self.runner.secrets)
        self.show(result)

    def add_not_run(self, result: CaseResult) -> None:
        """Record a case that could not start. An earlier run's result stays, for --resume."""
        if run_folder.kept_case(self.runner.folder, result.id, None):
            self.show(replace(result, report=None))
        else:
            self.add(result)

    def show(self, result: CaseResult, resumed: bool = False) -> None:
        self.results[result.id] = result
        self.observer.case_finished(result, resumed)
