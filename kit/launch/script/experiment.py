"""The kernel's side: starts the script's process, for each purpose once."""

from __future__ import annotations

import os
import pickle
import sys
import time
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.errors import DeviceUnavailableError, InputError, KitError, ScriptError
from kit.launch.process import run_supervised
from kit.launch.script import trackers
from kit.launch.script.messages import Opened, Order, Outcome
from kit.launch.torchrun import Ranks
from kit.launch.torchrun.member import Member
from kit.records import DEADLINE_VARIABLE, PINNED_VARIABLE, record_traceback, write_record
from kit.results import COMPILE_CHECKS, MATCHES_PINNED, UNCOMPILED, Check, Scope, Status
from kit.supervision import private_folder

if TYPE_CHECKING:
    from kit.checks.display import Table
    from kit.checks.locating.explanation import Explanation
    from kit.launch.script.compiling import Reruns
    from kit.replay.parity import Parity

CHECKS = (
    "outputs", "gradients", "updates", "buffers", "dropout", "operators", "accumulation",
    "placement", "finite", "recompiles", "fallbacks", MATCHES_PINNED,
)  # fmt: skip
RANK_CHECKS = ("ranks-agree", "shards", "sharded")
_PROCESS = Path(__file__).with_name("process.py")
_SECONDS_TO_REPORT = 3  # before the kernel's own deadline
_LOGGED_CHARACTERS = 8000


class Experiment:
    """`checked_steps` is how many to check, or a list of their numbers, counted from 1.

    `equivalences` says whether those run. With `ranks`, torchrun starts the script.
    """

    def __init__(
        self,
        script: str,
        arguments: list[Any],
        device: str,
        *,
        checked_steps: int | list[int] = 3,
        timed_steps: int = 7,
        to_end: bool = False,
        seed: int = 0,
        values: dict[str, Any] | None = None,
        operators: bool | None = None,
        equivalences: bool = False,
        ranks: int | None = None,
        rendezvous: dict[str, Any] | None = None,
        stall_timeout: float = 300,
    ) -> None:
        if not os.path.isfile(script):
            raise InputError(f"There is no script {script!r}.", "Set `script` to its path.")
        self._order = Order(
            script, list(map(str, arguments)), device, checked_steps, timed_steps, to_end, seed,
            values or {}, operators=operators, equivalences=equivalences, ranks=ranks,
            rendezvous=rendezvous or {}, stall_timeout=stall_timeout,
        )  # fmt: skip

    def run(self) -> None:
        """Shows what the script printed. Raises unless a step was checked."""
        outcome = self._outcome
        if not outcome.checks:
            self.require_no_crash()

    @property
    def device(self) -> Opened:
        assert self._outcome.device
        return self._outcome.device

    @property
    def scope(self) -> Scope | None:
        return self._outcome.scope

    @property
    def parity(self) -> Parity:
        parity: Parity = self._outcome.parity
        return parity

    @property
    def rank_checks(self) -> tuple[str, ...]:
        """The names of those that torchrun adds."""
        return () if self._order.ranks is None else RANK_CHECKS

    @property
    def compile_checks(self) -> tuple[str, ...]:
        """The names of those that the script's use of torch.compile adds."""
        return COMPILE_CHECKS if self.checks(COMPILE_CHECKS[0]) else ()

    def checks(self, *names: str) -> list[Check]:
        found = [check for check in self._outcome.checks if check.name in names]
        is_asked = COMPILE_CHECKS[1] in names and self.compile_checks
        return [*found, self._reruns.compiler] if is_asked else found

    def equivalences(self) -> list[Check]:
        from kit.checks.equivalences.verdict import EQUIVALENCES, equivalences_off

        return self.checks(*EQUIVALENCES) if self._order.equivalences else equivalences_off()

    def observed(self) -> Table:
        from kit.checks.display import Table

        outcome = self._outcome
        write_record("observed", outcome.observed)
        for warning in outcome.warnings:
            write_record("warning", warning)
        notes = [f"Warning: {warning}" for warning in outcome.warnings]
        return Table(["What", "Seen"], list(outcome.observed.items()), notes)

    def timing(self) -> Table | str:
        from kit.checks.display import timing_table

        if not self._outcome.timing:
            return "No step came after the checked ones."
        if self.compile_checks:
            self._reruns.add_speedup()
        write_record("timing", self._outcome.timing)
        return timing_table(self._outcome.timing)

    def operators(self) -> Check:
        from kit.checks.kernels.verdict import NAME, judge_survey
        from kit.checks.step.parity import failing_checks

        if error := self._surveyed.error:
            return Check(NAME, Status.ERROR, detail=f"It cannot be judged. {error}")
        return judge_survey(self._surveyed.survey, failing_checks(self.parity))

    def operator_table(self) -> Table | str:
        from kit.checks.kernels.verdict import survey_table

        return (
            "No operator was judged."
            if self._surveyed.error
            else survey_table(self._surveyed.survey)
        )

    def explain(self) -> Explanation:
        """Names the first wrong module. On a failure the script runs again, up to that step."""
        from kit.checks.locating.explanation import NOTHING_DIFFERS, Explanation
        from kit.checks.locating.locate import first_failing_step

        if (number := first_failing_step(self)) is None:
            return Explanation(NOTHING_DIFFERS)
        for check in self.checks(COMPILE_CHECKS[1]):
            if check.status is Status.FAILED:  # no hook sees inside compiled code
                return Explanation(check.detail)
        write_record("progress", "Locating the fault")
        # First without dropout, which a reproducer could not repeat.
        outcome = self._again(
            purpose="locate without dropout", checked_steps=[number], backend=UNCOMPILED
        )
        if self.parity.masks and not (outcome.explanation and outcome.explanation.picture):
            outcome = self._again(purpose="locate", checked_steps=[number], backend=UNCOMPILED)
        return outcome.explanation or Explanation(f"The search stopped: {outcome.error}")

    def matches_pinned(self) -> Check:
        from kit.checks.judge import not_applicable
        from kit.checks.step import blame, parity

        if not (path := os.environ.get(PINNED_VARIABLE)):
            return not_applicable(MATCHES_PINNED, "No pin was overridden.")
        write_record("progress", "Comparing with the stack before the overrides")
        outcome = self._again(purpose="match", checked_steps=1, path=path)
        if not outcome.checks:
            return Check(
                MATCHES_PINNED, Status.ERROR, detail=f"It cannot be judged. {outcome.error}"
            )
        check, failing = outcome.checks[0], parity.failing_checks(self.parity)
        blame.record_blame(self.device.name, check.status, outcome.failing_before, failing)
        return check

    def save_pinned(self, path: str) -> None:
        """For the runner: save the reference that `matches-pinned` compares with."""
        outcome = self._again(purpose="save", checked_steps=1, path=path)
        if outcome.error:
            # A script that needs the overrides to run at all never trained without them.
            raise InputError(str(outcome.error)) if outcome.crashed else outcome.error

    def require_no_crash(self) -> None:
        """Checks that passed do not make up for a crash after them."""
        if error := self._outcome.error:
            is_suspect = self._outcome.crashed and self._outcome.account
            raise self._reruns.explained(error) if is_suspect else error

    @cached_property
    def _outcome(self) -> Outcome:
        write_record("progress", f"Starting {os.path.basename(self._order.script)}")
        outcome, output = _run(self._order)
        print(output, end="")
        if outcome.error:
            record_traceback(outcome.error)
        if isinstance(outcome.error, ScriptError) and sys.__stderr__ and not self._order.ranks:
            # The case's page opens the end of the log. Whole lines: half a secret is not hidden.
            tail = output[-_LOGGED_CHARACTERS:]
            print(tail if tail == output else tail.partition("\n")[2], file=sys.__stderr__)
        return outcome

    @cached_property
    def _surveyed(self) -> Outcome:
        """The step after the checked ones. If there was none, or it shows no fault, a new run."""
        from kit.checks.step.operators import failing_steps, step_to_survey

        first, fails = self._outcome, bool(failing_steps(self.parity))
        if not first.wants_survey or (first.survey and (first.survey.faults or not fails)):
            return Outcome(survey=first.survey)
        number = step_to_survey(self.parity) if fails else first.last_checked
        # A dispatch mode cannot begin inside a compiled call, where a step may end.
        numbers = [1, 2][: first.last_checked] if first.compiles else [number]
        again = self._again(purpose="survey", checked_steps=numbers, backend=UNCOMPILED)
        return Outcome(survey=again.survey) if again.survey else again

    @cached_property
    def _reruns(self) -> Reruns:
        from kit.launch.script.compiling import Reruns

        return Reruns(
            self._outcome,
            lambda name, timed: self._again(backend=name, timed_steps=timed, operators=False),
        )

    def _again(self, **changes: Any) -> Outcome:
        changes = {"timed_steps": 0, "to_end": False, "equivalences": False} | changes
        return _run(replace(self._order, **changes))[0]


def _run(order: Order) -> tuple[Outcome, str]:
    return _run_alone(order) if order.ranks is None else _run_on_ranks(order, order.ranks)


def _run_on_ranks(order: Order, count: int) -> tuple[Outcome, str]:
    with Ranks(order.device, count, order.rendezvous, order.stall_timeout, False) as ranks:
        try:
            outcome: Outcome = ranks.call(partial(_watch_rank, order))[0]
            outcome.device = Opened(ranks.name, ranks.describe(), ranks.workarounds)
        except (DeviceUnavailableError, InputError) as error:
            outcome = Outcome(error=error)
        except KitError as error:
            told = ScriptError(error.cause, error.remedy)
            told.raised, outcome = error.raised, Outcome(error=told, crashed=True)
            # Other nodes get another error, and would not join the runs that find its stage.
            if isinstance(error, ScriptError) and ranks.rendezvous.nodes == 1:
                outcome.account = error.account
    return outcome, ranks.output


def _watch_rank(order: Order, rank: Member) -> None:
    from kit.launch.script.session import run_watched

    def deliver(outcome: Outcome) -> None:
        rank.answer(None if rank.rank else outcome)

    rank.progress("the script")
    os.environ.update(trackers.offline(rank.folder))
    run_watched(order, rank.device, deliver, rank.team)


def _run_alone(order: Order) -> tuple[Outcome, str]:
    deadline = float(os.environ.get(DEADLINE_VARIABLE) or time.time() + 1e7) - _SECONDS_TO_REPORT
    with private_folder() as folder:
        asked, answer = folder / "order.pickle", folder / "outcome.pickle"
        asked.write_bytes(pickle.dumps(order))
        command = [sys.executable, *map(str, (_PROCESS, asked, answer, deadline))]
        ended = run_supervised(command, seconds=max(deadline - time.time(), 0.1))
        outcome: Outcome = pickle.loads(answer.read_bytes()) if answer.exists() else Outcome()
    name = os.path.basename(order.script)
    error: KitError | None = None
    if ended.timed_out:
        error = ScriptError(f"{name} timed out.", "--timeout sets the deadline.")
    elif ended.returncode or not outcome.device:
        error = ScriptError(f"{name} {ended.describe()}.", "The log has its last words.")
    outcome.error = outcome.error or error
    return outcome, ended.output
