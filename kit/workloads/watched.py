"""A loop that trains under the watcher in other processes, and can be started again.

Some checks take a further run: without the compiler, with every module watched, or from the
weights of another stack. Nothing here imports torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from kit.checks.compiling.compiler import REPLAYED, Attempt, compare_with_eager, judge_compiler
from kit.checks.display import NOTHING_DIFFERS, Explanation, Picture, Table
from kit.checks.judge import unjudged
from kit.checks.outcome import Outcome
from kit.errors import InputError, KitError, ScriptError
from kit.records import PINNED_VARIABLE, write_record
from kit.results import MATCHES_PINNED, UNCOMPILED, Check, Status
from kit.watcher.plan import Plan


class WatchedLoop:
    """Give the whole table of checks for any loop that `start(plan)` can run under the watcher."""

    outcome: Outcome  # of the first run, which `train` makes

    def __init__(self, plan: Plan, start: Callable[[Any], Outcome]) -> None:
        self.plan, self._start = plan, start

    def train(self) -> None:
        """Make the first run. It raises unless a step was checked."""
        self.outcome = self.first_run()
        if not self.outcome.checks:
            self.require_no_crash()

    def first_run(self) -> Outcome:
        return self._start(self.plan)

    def run_again(self, **changes: Any) -> Outcome:
        changes = {"timed_steps": 0, "to_end": False, "equivalences": False} | changes
        return self._start(replace(self.plan, failing=tuple(self.outcome.failing), **changes))

    @property
    def names(self) -> list[str]:
        """The table's rows, with those of the plug-ins where the loop trained."""
        return [check.name for check in self.outcome.checks]

    def run_checks(self, *chosen: str) -> list[Check]:
        return list(map(self._completed, self.outcome.run_checks(*chosen)))

    def show_observed(self) -> Table:
        return self.outcome.show_observed()

    def show_timing(self) -> Table | str:
        timing, account = self.outcome.timing, self.outcome.account
        if timing and timing.steady_step_seconds and account and account.ran_graphs:
            write_record("progress", "Timing it without the compiler")
            compare_with_eager(timing, self.eager.timing)
        return self.outcome.show_timing()

    def plot_errors(self) -> Picture | str:
        return self.outcome.plot_errors()

    def operator_table(self) -> Table | str:
        return self._surveyed.operator_table

    def explain(self) -> Explanation:
        """Name the first wrong module. On a failure the loop runs again, up to that step."""
        if (number := self.outcome.step_to_locate) is None:
            return self.outcome.explanation or Explanation(NOTHING_DIFFERS)
        if self._compiler.status is Status.FAILED:  # no hook sees inside compiled code
            return Explanation(self._compiler.detail)
        write_record("progress", "Locating the fault")
        step: dict[str, Any] = {"checked_steps": [number], "backend": UNCOMPILED}
        # First without dropout, which a reproducer could not repeat.
        outcome = self.run_again(purpose="locate without dropout", **step)
        if self.outcome.has_masks and not (outcome.explanation and outcome.explanation.plot):
            outcome = self.run_again(purpose="locate", **step)
        return outcome.explanation or Explanation(f"The search stopped: {outcome.error}")

    def save_pinned(self, path: str) -> None:
        """Save the reference that `matches-pinned` compares with. The runner calls it."""
        first: dict[str, Any] = {"checked_steps": 1, "timed_steps": 0, "to_end": False}
        outcome = self._start(replace(self.plan, purpose="save", path=path, **first))
        if outcome.error:
            # A loop that needs the overrides to run at all never trained without them.
            raise InputError(str(outcome.error)) if outcome.crashed else outcome.error

    def require_no_crash(self) -> None:
        """Raise if the loop crashed, which checks that passed before do not make up for."""
        if error := self.outcome.error:
            raise self._explained(error) if self.outcome.crashed else error

    @cached_property
    def eager(self) -> Outcome:
        """A run without the compiler."""
        timing = self.outcome.timing
        return self._with_backend(UNCOMPILED, len(timing.step_seconds) if timing else None)

    def _completed(self, check: Check) -> Check:
        """Return the result of a further run, for a check that needs one."""
        if check.name == "compiler":
            return self._compiler
        if check.name == "operators":
            return _only_check(check.name, self._surveyed)
        if check.name == MATCHES_PINNED and (path := os.environ.get(PINNED_VARIABLE)):
            write_record("progress", "Comparing with the stack before the overrides")
            outcome = self.run_again(purpose="match", checked_steps=1, path=path)
            return _only_check(check.name, outcome)
        return check

    @cached_property
    def _surveyed(self) -> Outcome:
        if not (steps := self.outcome.steps_to_survey):
            return self.outcome
        return self.run_again(purpose="survey", checked_steps=steps, backend=UNCOMPILED)

    @cached_property
    def _compiler(self) -> Check:
        first = self.outcome
        if not first.account:
            return _only_check("compiler", first)
        own, ran = Attempt.of(first.run_checks(*REPLAYED)), bool(_only_check("compiled", first))
        return judge_compiler(own, ran, first.account.backend, self._trial)

    def _explained(self, error: KitError) -> KitError:
        """Return a crash with the compiler's stage at fault, if the loop runs without it."""
        if not (account := self.outcome.account):
            return error
        blame = judge_compiler(Attempt.crashed(error), True, account.backend, self._trial)
        return ScriptError(blame.detail, str(error)) if blame.status is Status.FAILED else error

    def _with_backend(self, backend: str, timed_steps: int | None = None) -> Outcome:
        """Run again. With no `timed_steps`, go as far as the first run did if it crashed."""
        first = self.outcome
        if timed_steps is None:
            taken = len(first.account.steps) if first.account else 0
            timed_steps = taken - first.last_checked + 1 if first.crashed else 0
        return self.run_again(backend=backend, timed_steps=timed_steps, operators=False)

    def _trial(self, backend: str) -> Attempt:
        outcome = self.eager if backend == UNCOMPILED else self._with_backend(backend)
        if outcome.crashed:
            return Attempt.crashed(outcome.error)
        if not outcome.checks:
            return Attempt(problem=str(outcome.error))
        if backend != UNCOMPILED and not (ran := _only_check("compiled", outcome)):
            return Attempt(problem=ran.detail)
        return Attempt.of(outcome.run_checks(*REPLAYED))


def _only_check(name: str, outcome: Outcome) -> Check:
    return next(iter(outcome.run_checks(name)), unjudged(name, str(outcome.error)))
