"""A watcher for each reason to run a loop. Each concludes in an outcome that any process can read.

watcher = watcher_for(plan, device, stop)
with watcher:
    train()
outcome = watcher.conclude("train.py")  # if `watcher.has_evidence`
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel
from torch.optim import Optimizer
from typing_extensions import Self

from kit.checks import table
from kit.checks.compiling.compiled import compiler_facts
from kit.checks.display import Explanation
from kit.checks.locating import explanation, locate, traced
from kit.checks.outcome import Outcome
from kit.checks.plots import gradient_errors
from kit.checks.replay import operators, parity
from kit.checks.upgrade.first_step import FirstStep, SameDraws
from kit.devices import Device, float32
from kit.errors import AbsentError
from kit.replay import threads
from kit.replay.draws import EVERY_ATTENTION, disable_dropout
from kit.replay.layout import Placement
from kit.replay.loop.step import LoopStep, apart
from kit.replay.loop.update import Update
from kit.replay.operation import Operation
from kit.replay.team import Team
from kit.replay.tracing import Tracer
from kit.results import MATCHES_PINNED, Check, Scope
from kit.watcher.evidence import Evidence
from kit.watcher.gathering import gather_evidence, placement_of
from kit.watcher.plan import Plan
from kit.watcher.probes.loaders import Loaders
from kit.watcher.probes.modes import Modes
from kit.watcher.ranks.merging import merged_sentences
from kit.watcher.replays import Replays
from kit.watcher.second_epoch import SecondEpoch
from kit.watcher.watcher import Watcher


class Checking(Watcher):
    """Run the whole table."""

    awaits_second_epoch = True
    _second: SecondEpoch | None = None
    _placement: Placement | None = None  # from before the loop could move its model away

    @property
    def is_past_plan(self) -> bool:
        """Whether it only waits for the second epoch, and neither checks nor times a step."""
        return bool(self._second and self._second.is_awaited)

    def finish_plan(self) -> None:
        """Stop the loop, unless the plan is the usual one and a second epoch is near."""
        plan = self.plan
        is_usual = plan.checked_steps == Plan.checked_steps and plan.timed_steps > 0
        if (
            self.probes
            and is_usual
            and self.awaits_second_epoch
            and not (plan.backend or plan.last_step)
        ):
            self._second = SecondEpoch(
                self.probes.find(Loaders), self.probes.find(Modes), self.watched.team
            )
            if self._second.goes_on(self.number, self.timer.steps.seconds):
                self._placement = placement_of(self.watched)
                return
        self.stop()

    def ended(self, step: LoopStep | None) -> None:
        if not (self._second and self.is_past_plan):
            super().ended(step)
            return
        # The journal hears of no more steps: after a refused write, the next start stops in time.
        self.taken, self.swallowed.error = self.number, None
        if not self._second.goes_on(self.number, self.timer.steps.seconds):
            self.stop()

    def _module_called(self, call: Operation) -> Any:
        """Cut a slow evaluation short. One rank alone cannot, as the others would wait for it."""
        is_overdue = self._second and self._second.is_overdue and self.watched.team.size == 1
        if is_overdue and not self.is_busy and threading.get_ident() == self._thread:
            with self.busy(), torch.inference_mode(False), torch.enable_grad():
                self.number = self.taken
                self.stop()
        return super()._module_called(call)

    @property
    def has_evidence(self) -> bool:
        return bool(self.watched.steps)

    def gather(self) -> Evidence:
        """Return the evidence. A workload that knows more than the watcher adds its parts here."""
        evidence = gather_evidence(self)
        if self._placement:
            evidence.add(placement=self._placement)
        return evidence

    def conclude(self, name: str) -> Outcome:
        """Call it on every rank, once the watcher is closed. `name` is the loop's, for reports."""
        self.evidence = evidence = self.gather()
        again = self._steps_to_survey(evidence)
        outcome = Outcome(checks=[_run(check, evidence) for check in table.names()])
        outcome.warnings = merged_sentences(evidence.warnings, evidence.team)
        outcome.timing, outcome.observed = evidence.timing, dict(evidence.observed)
        if evidence.has("compilation"):
            outcome.account = evidence.compilation.account
            outcome.observed |= compiler_facts(outcome.account)
        outcome.operator_table, outcome.steps_to_survey = operators.operator_table(evidence), again
        found, numbers = evidence.parity, [step.number for step in self.watched.steps]
        outcome.precision, outcome.errors = found.precision, gradient_errors(found)
        outcome.failing, outcome.has_masks = parity.failing_checks(found), bool(found.masks)
        outcome.step_to_locate, outcome.last_checked = parity.first_failing_step(found), numbers[-1]
        covers = f"step{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))} of {name}"
        if evidence.blocks is not None:
            covers += ", sampled"
            if outcome.step_to_locate is not None:  # a search would replay the whole model
                outcome.step_to_locate, outcome.explanation = (
                    None,
                    Explanation(explanation.BY_BLOCK),
                )
        outcome.scope = Scope("own", name, evidence.caveats, covers)
        return outcome

    def _steps_to_survey(self, evidence: Evidence) -> list[int]:
        """Return those whose operators another run should judge, and note why this one did not."""
        last, found = self.watched.steps[-1].number, evidence.parity
        if not operators.is_wanted(self.plan.operators, self.device, lambda: found):
            evidence.add(survey=operators.OFF)
            return []
        fails = bool(parity.failing_steps(found))
        if not evidence.has("survey"):
            why = "The steps are compiled" if self.compiles else "No step was left for it"
            evidence.add(survey=AbsentError(f"{why}, so no operator was judged.", applies=True))
        elif evidence.survey.faults or not fails:
            return []
        if self.compiles:  # a dispatch mode cannot begin in a compiled call, where a step may end
            return [1, 2][:last]
        return [operators.step_to_survey(found) if fails else last]


class Surveying(Checking):
    """Judge the operators of the plan's steps, which follow each other, and record none."""

    is_checking = False

    @property
    def has_evidence(self) -> bool:
        return bool(self.surveyor)

    def wants(self, number: int) -> bool:
        return False

    def met_optimizer(self, optimizer: Optimizer) -> None:
        super().met_optimizer(optimizer)
        if 1 in self._asked and not self._surveying:
            self.begin_survey(1)

    def ended(self, step: LoopStep | None) -> None:
        if self.number + 1 in self._asked:
            begin = self._surveying.begin if self._surveying else self.begin_survey
            begin(self.number + 1)
        elif self._surveying:
            self.end_survey()
            self.stop()
        self.note_step()

    def conclude(self, name: str) -> Outcome:
        self.evidence = Evidence(self.device, self.watched.team, survey=self.finish_survey())
        check = table.run_one("operators", self.evidence, self.plan.failing)
        return Outcome(checks=[check], operator_table=operators.operator_table(self.evidence))

    @property
    def _asked(self) -> list[int]:
        return cast(list[int], self.plan.checked_steps)


class Locating(Checking):
    """Watch every module of one step, to name the first wrong one."""

    is_checking = False

    def tracer(self) -> Tracer:
        return Tracer({})

    def met_model(self, prefix: str, model: nn.Module) -> None:
        super().met_model(prefix, model)
        if self.plan.purpose == "locate without dropout":
            disable_dropout(model)

    def updated(self, step: LoopStep, update: Update) -> None:
        """Compare nothing: no module is at fault for an update."""

    def conclude(self, name: str) -> Outcome:
        step = self.watched.steps[0]

        def search() -> locate.Located | None:
            assert step.taping.tracer
            results = step.taping.seen.gradients | step.buffers
            with self.watched.team.together():
                comparison = step.compare(step.playback(), traced=True)
            return locate.search(traced.traced_step(comparison, step.taping.tracer, results))

        self.device.synchronize()
        return Outcome(explanation=apart(lambda: explanation.explain_search(search, self.device)))


class Comparing(Checking):
    """Take the first step, in the stack before the overrides or in the one after them."""

    is_checking, patience, skips_still_steps = False, 0, False

    def __init__(
        self, plan: Plan, device: Device, stop: Callable[[], None], team: Team | None = None
    ) -> None:
        super().__init__(plan, device, stop, team)
        self._draws = SameDraws(device)

    @cached_property
    def _first(self) -> FirstStep:
        """This rank's part of the reference. The rank is known once a model is called."""
        plan = self.plan
        saved = torch.load(plan.path, weights_only=True) if plan.purpose == "match" else None
        if saved:
            saved = {"models": saved["models"]} | saved["ranks"][self.sharding.team.rank]
        return FirstStep(saved, self.sharding, self.device)

    def __enter__(self) -> Self:
        self.enter_context(self._draws)
        super().__enter__()
        return self

    def met_optimizer(self, optimizer: Optimizer) -> None:
        self._draws.counts.clear()  # the models are made, by however many draws
        super().met_optimizer(optimizer)

    def met_model(self, prefix: str, model: nn.Module) -> None:
        super().met_model(prefix, model)
        self._first.met_model(prefix, model)

    def updated(self, step: LoopStep, update: Update) -> None:
        """Undo it, so that a second optimizer starts from the same weights in both stacks."""
        step.parity.add(update.compare(step.number))
        for name, weight in () if update.is_sharded else update.weights.items():
            weight.detach().copy_(update.before.weights[name])

    def conclude(self, name: str) -> Outcome:
        self.device.synchronize()
        return apart(self._match if self._first.pinned else self._save)

    def _save(self) -> Outcome:
        steps, team = self.watched.steps, self.watched.team
        own = self._first.saved(steps[0]) | {"device": self.device.name}
        own["failing"] = parity.failing_checks(Replays(steps, team).parity)
        saved = {"models": own.pop("models"), "ranks": team.gather(own, "the first step")}
        if os.environ.get("LOCAL_RANK", str(team.rank)) == "0" or team.size == 1:
            torch.save(saved, self.plan.path)
        return Outcome()

    def _match(self) -> Outcome:
        pinned, upgrade = self._first.pinned or {}, self._first.compare(self.watched.steps[0])
        upgrade.failing = list(self.plan.failing)
        upgrade.failing_before = pinned["failing"] if pinned["device"] == self.device.name else None
        evidence = Evidence(self.device, self.watched.team, upgrade=upgrade)
        return Outcome(checks=[table.run_one(MATCHES_PINNED, evidence)])


def watcher_for(
    plan: Plan, device: Device, stop: Callable[[], None], team: Team | None = None
) -> Checking:
    kinds = {"check": Checking, "survey": Surveying, "save": Comparing, "match": Comparing}
    return kinds.get(plan.purpose, Locating)(plan, device, stop, team)


def _run(name: str, evidence: Evidence) -> Check:
    """Run a check away from the loop's modes. An equivalence uses the device, so it must stay."""
    if name in table.names("equivalences"):
        with threads.alone(), float32.kept(), sdpa_kernel(EVERY_ATTENTION):
            evidence.device.use_full_precision()  # or two right ways differ by 1e-3
            return table.run_one(name, evidence)
    return apart(lambda: table.run_one(name, evidence))
