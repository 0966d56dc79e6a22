"""One case, from its job and environment to its result and files."""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kit.errors import InputError, KitError
from kit.host.execution import pinned
from kit.host.execution.execute import INTERRUPTED, Execution, execute
from kit.host.execution.folder import case_folder
from kit.host.execution.schedule import accelerator
from kit.host.execution.shell import stack_variables
from kit.host.execution.verdict import Verdict, judge
from kit.host.planning.known import KnownEntry
from kit.host.planning.plan import Job
from kit.host.report.files import write_atomically
from kit.host.secrets import Secrets, hide_named
from kit.host.stacks import Environment, UnsupportedPlatformError
from kit.records import FILES_VARIABLE, PINNED_VARIABLE
from kit.results import MATCHES_PINNED, CaseResult, Status

MAX_REASON = 600


@dataclass(frozen=True)
class CaseRunner:
    """What the cases of one run share."""

    folder: Path
    kit_copy: Path
    secrets: Secrets
    strict: bool
    stop: threading.Event

    def run(
        self,
        job: Job,
        environment: Environment,
        before: Environment | KitError | None,
        threads: int,
        tell: Callable[[str], None],
    ) -> CaseResult:
        """`before` is the environment before the overrides, where the case compares with it."""

        def run_in(job: Job, where: Environment, extra: dict[str, str] | None = None) -> Execution:
            variables = stack_variables(where.python, self.kit_copy, threads) | (extra or {})
            return execute(job, where.python, variables, self.stop, tell)

        try:
            with accelerator(job.case.device_row.exclusive, self.stop, tell):
                variables = {FILES_VARIABLE: str(self.folder.resolve() / case_folder(job.case.id))}
                no_reference = None
                try:
                    if isinstance(before, KitError):
                        raise before
                    if before and before.python != environment.python:
                        reference = pinned.pinned_reference(job, before, self.kit_copy, run_in)
                        variables[PINNED_VARIABLE] = str(reference)
                except KitError as error:
                    no_reference = error
                if self.stop.is_set():
                    return self.result(job, Verdict(Status.ERROR, INTERRUPTED), environment)
                started = time.monotonic()
                execution = run_in(job, environment, variables)
            if no_reference:
                _mark_uncompared(execution, no_reference)
            result = self._judged(job, environment, execution)
        except Exception as error:  # whatever befalls one case, the others go on
            reason = f"The case could not be run. {type(error).__name__}: {error}"
            return self.result(job, Verdict(Status.ERROR, reason), environment)
        result.seconds = round(time.monotonic() - started, 3)
        self._save(result, execution)
        return result

    def result(
        self, job: Job, verdict: Verdict, environment: Environment | None = None
    ) -> CaseResult:
        result = CaseResult(
            id=job.case.id,
            status=verdict.status,
            reason=" ".join(self.secrets.hide(verdict.reason).split())[:MAX_REASON],
            parameters=hide_named(job.all_parameters),
            report=(case_folder(job.case.id) / "index.html").as_posix(),
            checks=verdict.checks,
            known=verdict.known,
            warnings=verdict.warnings,
            rerun=job.rerun,
        )
        if environment:
            result.packages, result.moved = environment.packages, environment.moved
            result.python = environment.python_version
        return self.secrets.hide_within(result)

    def fingerprint(
        self,
        job: Job,
        environment: Environment,
        before: Environment | KitError | None,
        shell: dict[str, str],
    ) -> str:
        """Of all that decides a verdict. Salted and slow, since a parameter may be a password."""
        parts = [
            [job.notebook.digest, self.kit_copy.name, job.parameters, self.strict],
            job.input_stamps(),
            # A built environment's path changes with any wheel in it, even under one version.
            [str(e.python) if isinstance(e, Environment) else None for e in (environment, before)],
            [environment.python_version, environment.packages, environment.direct],
            [shell.get("shell variables"), [entry.model_dump() for entry in job.known]],
        ]
        rounds = 1 if hide_named(job.parameters) == job.parameters else 200_000
        text = json.dumps(parts, sort_keys=True).encode()
        return hashlib.pbkdf2_hmac("sha256", text, job.case.id.encode(), rounds).hex()

    def _judged(self, job: Job, environment: Environment, execution: Execution) -> CaseResult:
        evidence, case = execution.evidence, job.case
        parameters = job.all_parameters | evidence.parameters
        workload = (case.from_path and job.notebook.workload) or case.name

        def covers(entry: KnownEntry) -> bool:
            packages, direct = environment.packages, environment.direct
            return entry.covers(workload, case.device, parameters, packages, direct)

        verdict = judge(
            evidence,
            execution.ending,
            device=case.device,
            required=case.required,
            entries=list(filter(covers, job.known)),
            strict=self.strict,
        )
        result = self.result(job, verdict, environment)
        result.parameters = hide_named(parameters)
        result.timing, result.scope, result.device = (
            evidence.timing,
            evidence.scope,
            evidence.device,
        )
        result.workarounds, result.blame = evidence.workarounds, evidence.blame
        result.location = evidence.location
        if result.location and result.location.reproducer:
            result.location.reproducer = f"{case_folder(case.id)}/{result.location.reproducer}"
        return self.secrets.hide_within(result)

    def _save(self, result: CaseResult, execution: Execution) -> None:
        log, notebook = (case_folder(result.id) / name for name in ("log.txt", "notebook.ipynb"))
        try:
            write_atomically(self.folder / log, [self.secrets.hide(execution.log)])
            result.log = log.as_posix()
            node = self.secrets.hide_within(execution.node)
            write_atomically(self.folder / notebook, [json.dumps(node, indent=1)])
            result.notebook = notebook.as_posix()
        except OSError as error:
            mark_unsaved(result, error)


def _mark_uncompared(execution: Execution, error: KitError) -> None:
    """The notebook took the missing reference to mean that nothing was overridden."""
    # Pins that only the overrides make installable never trained anything to compare with.
    never_installable = isinstance(error, InputError | UnsupportedPlatformError)
    for check in execution.evidence.checks:
        if check.name == MATCHES_PINNED:
            check.status = Status.SKIPPED if never_installable else Status.ERROR
            check.detail = f"The stack before the overrides gave no reference: {error}"
            check.applicable = True


def mark_unsaved(result: CaseResult, error: OSError) -> None:
    """A verdict whose evidence is lost is an error, unless it was worse already."""
    problem = f"The case's files could not be written: {error.strerror}."
    if result.status in (Status.FAILED, Status.ERROR):
        result.warnings.append(problem)
    else:
        result.status, result.reason = Status.ERROR, problem
