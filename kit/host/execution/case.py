"""Runs one case in its environment, and saves its notebook and log."""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from kit.errors import InputError, KitError
from kit.host.execution import inputs, outcome
from kit.host.execution.chance import Side, doubts_of
from kit.host.execution.environments import Built
from kit.host.execution.execute import Execution, execute
from kit.host.execution.folder import case_folder, clear_case
from kit.host.execution.origins import note_as_run
from kit.host.execution.pinned import discard, pinned_reference
from kit.host.execution.schedule import accelerator
from kit.host.execution.searching import bisect_command
from kit.host.execution.shell import shown_variables, stack_variables
from kit.host.planning.plan import Job
from kit.host.stacks import Environment, LackingError, UnsupportedPlatformError
from kit.records import FILES_VARIABLE, KEPT_VARIABLE, PINNED_VARIABLE
from kit.results import MATCHES_PINNED, CaseResult, Status
from kit.secrets import Secrets, hide_named
from kit.supervision import private_folder
from kit.textfiles import write_atomically


@dataclass(frozen=True)
class CaseRunner:
    """What the cases of one run share."""

    folder: Path
    kit_copy: Path
    secrets: Secrets
    stop: threading.Event
    # The user's text, by case. It goes past the results, so that no file gets it.
    excerpts: dict[str, str] = field(default_factory=dict)

    def run(
        self,
        job: Job,
        environment: Environment,
        before: Built | None,
        fingerprint: str,
        threads: int,
        tell: Callable[[str], None],
    ) -> CaseResult:
        """Run the case and save its files. `before` is the environment before the overrides."""

        def run_in(job: Job, where: Environment, extra: dict[str, str] | None = None) -> Execution:
            variables = stack_variables(where, self.kit_copy, threads) | (extra or {})
            return execute(job, where.python, variables, self.stop, tell)

        kept = clear_case(self.folder, job.case.id, fingerprint)
        with accelerator(job.case.device_row.exclusive, self.stop, tell), ExitStack() as tidy:
            variables = {FILES_VARIABLE: str(self.folder.resolve() / case_folder(job.case.id))}
            variables[KEPT_VARIABLE] = str(kept)
            reference, no_reference = None, before if isinstance(before, KitError) else None
            if isinstance(before, Environment) and before.python != environment.python:
                try:
                    reference = pinned_reference(job, before, self.kit_copy, run_in)
                    variables[PINNED_VARIABLE] = str(reference)
                except KitError as error:
                    no_reference = error
            if reference and job.case.workload.is_watched:
                tidy.callback(discard, reference, is_shared=False)
            if self.stop.is_set():
                return outcome.interrupted(job, self.secrets, environment)
            started, began_ns = time.monotonic(), time.time_ns()
            try:
                execution = run_in(job, environment, variables)
            finally:
                self.secrets.hide_in_files(self.folder / case_folder(job.case.id))
            if no_reference:
                _mark_uncompared(execution, no_reference)
            result = outcome.judged(job, environment, execution, self.secrets)
            seconds = round(time.monotonic() - started, 3)
            if reference and result.status is Status.FAILED and isinstance(before, Environment):
                old, new = (self._side(e, reference, run_in) for e in (before, environment))
                doubts = doubts_of(job, result, old, new)
                doubts.apply(execution)
                result = outcome.judged(job, environment, execution, self.secrets)
                result.sides = doubts.sides
                if doubts.difference:
                    discard(reference, is_shared=True)
            result.seconds = seconds
        for excerpt in execution.evidence.excerpts[:1]:
            self.excerpts[result.id] = self.secrets.hide(excerpt)
        self._save(job, result, execution, began_ns, no_reference or before)
        note_as_run(result)
        return result

    def _side(self, where: Environment, reference: Path, run_in: Callable[..., Execution]) -> Side:
        """Return a way to run the case again in that environment, keeping only the verdict."""

        def run(job: Job) -> CaseResult:
            if self.stop.is_set():
                return outcome.interrupted(job, self.secrets, where)
            with private_folder() as files:
                variables = {FILES_VARIABLE: str(files), PINNED_VARIABLE: str(reference)}
                execution = run_in(job, where, variables)
            return outcome.judged(job, where, execution, self.secrets)

        return Side(run)

    def fingerprint(self, job: Job, environment: Environment, before: Built | None) -> str:
        """Hash all that decides a verdict. It is salted and slow: a parameter may be a password."""
        parts = [
            [job.notebook.digest, self.kit_copy.name, job.parameters, job.strictness.value],
            job.input_stamps(),
            # A built environment's path changes with any wheel in it, even under one version.
            [str(e.python) if isinstance(e, Environment) else None for e in (environment, before)],
            [environment.python_version, environment.packages, environment.direct],
            environment.vendor_path,
            [shown_variables(), [entry.model_dump() for entry in job.known]],
        ]
        rounds = 1 if hide_named(job.parameters) == job.parameters else 200_000
        text = json.dumps(parts, sort_keys=True).encode()
        return hashlib.pbkdf2_hmac("sha256", text, job.case.id.encode(), rounds).hex()

    def _save(
        self,
        job: Job,
        result: CaseResult,
        execution: Execution,
        began_ns: int,
        before: Built | None,
    ) -> None:
        log, notebook = (case_folder(result.id) / name for name in ("log.txt", "notebook.ipynb"))
        try:
            write_atomically(self.folder / log, [self.secrets.hide(execution.log)])
            result.log = log.as_posix()
            node = self.secrets.hide_within(execution.node)
            write_atomically(self.folder / notebook, [json.dumps(node, indent=1)])
            result.notebook = notebook.as_posix()
            kept = self.folder / case_folder(result.id) / inputs.FILE
            inputs.keep_inputs(kept, job.all_parameters, execution.evidence.modules, began_ns)
            write_atomically(kept, [self.secrets.hide(kept.read_text())])
            result.bisect = self.secrets.hide(bisect_command(job, result, before, self.folder))
        except Exception as error:
            outcome.mark_unsaved(result, error, self.secrets)


def _mark_uncompared(execution: Execution, error: KitError) -> None:
    """Say why `matches-pinned` has no reference. The notebook took it that nothing moved."""
    # Pins that only the overrides make installable never trained anything to compare with.
    never_installable = isinstance(error, InputError | LackingError | UnsupportedPlatformError)
    for check in execution.evidence.checks:
        if check.name == MATCHES_PINNED:
            check.status = Status.SKIPPED if never_installable else Status.ERROR
            check.detail = f"The stack before the overrides gave no reference: {error}"
            check.applicable = True
