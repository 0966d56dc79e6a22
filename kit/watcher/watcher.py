"""Which of a script's steps are checked and which are timed, and when that is done."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Self

from kit.devices import Device
from kit.isolation import journal
from kit.records import write_record
from kit.replay import compiled, threads
from kit.replay.budget import Budget
from kit.replay.choices import RootEdge, recomputing
from kit.replay.loop.guard import guarded
from kit.replay.loop.names import Names
from kit.replay.loop.step import LoopStep
from kit.replay.loop.update import Update
from kit.replay.operation import Operation
from kit.replay.operators.recorder import active_modes
from kit.replay.operators.sampler import Sampler
from kit.replay.operators.survey import Survey
from kit.replay.team import Team
from kit.tensors import return_freed_memory
from kit.watcher import recorder
from kit.watcher.blocks.choosing import Blocks
from kit.watcher.captures import paused_in_captures
from kit.watcher.losses import Losses
from kit.watcher.operators.surveying import Surveyor
from kit.watcher.plan import Plan
from kit.watcher.probes.probe import Probe
from kit.watcher.probes.shipped import PROBES
from kit.watcher.ranks.merging import merged_survey
from kit.watcher.ranks.recorder import RankRecorder
from kit.watcher.ranks.spread import Spread, asked_of_accelerate
from kit.watcher.scaler import SkippedSteps
from kit.watcher.swallowing import Swallowed
from kit.watcher.timing import StepTimer
from kit.watcher.watched import Watched

WRAPPED = (
    *recorder.WRAPPED,
    "Module.to",
    "Module.cuda",
    "autograd.backward",
    "GradScaler.update",
    "CUDAGraph's capture",
    "DataLoader's iterators",
    "isnan",
    "isinf",
    "isfinite",
    "item",
)
_MOST_PHASES = 4  # after the first, each with new weights or another optimizer
_MOST_STILL_STEPS = 100  # at a learning rate of zero
_MOST_SILENT_STEPS = 8  # that are checked, while none has moved a weight


class Watcher(RankRecorder):
    """Watch a loop inside a `with` block. `stop` is called once the plan has been carried out.

    Unless the plan is `to_end`, `stop` should end the loop, and never return.
    """

    is_checking = True  # or it runs again, for one thing that the first run left open
    is_guarded = True  # a failure of the kit's ends the watching, and not the loop
    failure = ""  # that one, after which it cannot tell the steps apart
    patience = 20  # further steps, for an optimizer that has not had its turn
    skips_still_steps = True  # whose learning rate is zero
    traces_handlers = True  # that could hide a crash of the loop
    hears_backward = True
    probe_kinds: Sequence[type[Probe]] = PROBES

    def __init__(
        self, plan: Plan, device: Device, stop: Callable[[], None], team: Team | None = None
    ) -> None:
        super().__init__(device, team)
        self.plan, self.stop = plan, stop
        self.compiler.backend, self.compiler.require = plan.backend, device.require_compiler
        spread = Spread() if team else None
        self.watched = Watched(device, clips=self.clips, team=self.sharding.team, spread=spread)
        self.backwards = 0  # before any optimizer was made
        self.taken = 0  # whole steps
        self.caveats: list[str] = []
        self.warnings: list[str] = []
        self.losses, self.swallowed = Losses(lambda: self.number, self.guard), Swallowed()
        self.skipped = SkippedSteps()
        self._has_optimizer = False
        self._checked: dict[Optimizer, set[torch.Tensor]] = defaultdict(set)
        self._owed = 0  # checked steps, to the latest phase
        self._survey_is_due = True
        self.timer = StepTimer(device, lambda: self.compiler.account.graphs)
        self._waited, self._is_blockless = 0, False
        self.surveyor: Surveyor | None = None  # once a whole step was surveyed
        self._surveying: Surveyor | None = None
        self._survey_open = ExitStack()
        self._lasting = active_modes()
        asked = plan.checked_steps
        self._limits = plan.budget_seconds and Budget(
            plan.budget_gb, plan.budget_seconds, asked if isinstance(asked, int) else len(asked)
        )
        if self._limits and self.is_checking:
            self.budget, self.blocks = self._limits, Blocks(self._limits)
            self.budget.has_blocks, self.budget.counts_passes = (
                self._has_blocks,
                not team or team.size == 1,
            )
            self.callback(self.blocks.close)

    def __enter__(self) -> Self:
        super().__enter__()
        for name in ("to", "cuda"):
            self.wrap(nn.Module, name, self._move)
        self.wrap(torch.autograd, "_engine_run_backward", self._backward)
        self.wrap(torch.amp.GradScaler, "update", self._update_scale)
        self.enter_context(paused_in_captures(self.pause_recording, self._captured_step))
        self.enter_context(self.losses.prepared())
        self.callback(self.swallowed.close)
        self.enter_context(self._survey_open)
        for kind in self.probe_kinds if self.is_checking else ():
            self.probes.append(probe := self.enter_context(kind(self)))
            probe.start()
        return self

    def join_ranks(self, rank: int, size: int, connect: Callable[[], Any]) -> None:
        """Become a rank, after `__enter__` and before the first step, as mp.spawn's workers do."""
        was_alone = self.sharding.team.size == 1
        self.sharding.team.join(rank, size, connect)
        self.watched.spread = Spread()
        if self.budget:
            self.budget.counts_passes = size == 1
        if was_alone and size > 1:
            self._watch_ranks()

    @property
    def steps_left(self) -> list[int] | int:
        asked = self.plan.checked_steps
        if isinstance(asked, int):
            return max(asked - len(self.watched.steps), 0) or self._owed
        checked = {step.number for step in self.watched.steps}
        return [number for number in asked if number not in checked] or self._owed

    def guard(self) -> AbstractContextManager[None]:
        if self.sharding.team.size > 1 or not self.is_guarded:  # the others would wait for it
            return super().guard()
        return guarded("follow the script's steps", self._give_up)

    def _give_up(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._leave_alone()
        if not self.plan.to_end:
            self.stop()

    def wants(self, number: int) -> bool:
        left = self.steps_left
        if isinstance(left, list):
            return number in left
        waits = isinstance(self.plan.checked_steps, int) and self._waited < self.patience
        return left > 0 or (bool(self.watched.unstepped) and waits)

    def updated(self, step: LoopStep, update: Update) -> None:
        if self.steps_left or update.optimizer in self._unchecked():
            super().updated(step, update)

    def met_optimizer(self, optimizer: Optimizer) -> None:
        if not self._has_optimizer and self.is_checking:
            self.losses.listen()
        self._has_optimizer = True
        if self.number == 1:
            self._lasting = active_modes()
        super().met_optimizer(optimizer)

    def met_model(self, prefix: str, model: nn.Module) -> None:
        self.watched.models[prefix] = type(model).__name__

    def _captured_step(self) -> None:
        self.caveats.append(
            f"From step {self.number} on, the loop replays a CUDA graph, whose steps are not seen."
        )
        self._survey_open.close()
        if not self.plan.to_end:
            self.stop()

    def stalled(self) -> None:
        self.stop()

    def ended(self, step: LoopStep | None) -> None:
        timed, is_idle = self.timer.steps, False
        if step:
            self._keep(step)
        elif self._surveying:
            self.end_survey()
        elif not self.steps_left and len(timed.seconds) < self.plan.timed_steps:
            self.device.wait()
            self.timer.stop(self.number)
        else:
            is_idle = True
        if self.is_checking and not (self.steps_left or self.watched.keeps_changing):
            self._look_for_newcomers()
        is_checked = not (self.steps_left or self.wants(self.number + 1))
        surveys = is_checked and self._survey_is_due and self._surveys_now()
        done = is_checked and not surveys and len(self.timer.steps.seconds) >= self.plan.timed_steps
        self.note_step()
        if done and not self.plan.to_end:
            self.finish_plan()
        elif self._is_still():
            self.stop()
        if not is_idle:
            write_record("progress", f"Step {self.number + 1} of the script")
            self.timer.start()
        if surveys:
            self.begin_survey(self.number + 1)

    def finish_plan(self) -> None:
        self.stop()

    def note_step(self) -> None:
        """Tell the kernel how far a second start could go, if this one is stopped at a write."""
        self.taken, self.swallowed.error = self.number, None
        journal.note("step", self.number)
        if self.number == self.plan.last_step:
            self.stop()

    def _look_for_newcomers(self) -> None:
        """Give a second model, another optimizer or an unfrozen layer steps of its own."""
        unchecked, asked = self._unchecked(), self.plan.checked_steps
        new = [
            weight for o, weights in unchecked.items() if o not in self._idle for weight in weights
        ]
        if not new:
            self.watched.unstepped = {self.names.of(w) for ws in unchecked.values() for w in ws}
        elif len(self.watched.phases) == _MOST_PHASES:
            self.watched.keeps_changing = True
        else:
            self.watched.unchecked = set(map(self.names.of, new))
            self._owed = asked if isinstance(asked, int) else len(asked)
            self.watched.phases.append(self.number + 1)
            self._survey_is_due = True
            self.timer.clear()

    def note_unfinished_step(self) -> None:
        """Note weights that no checked step trained, since they were unfrozen or made late."""
        live, held = self.watched.steps[-1].stage.live.weights, self.names.held()
        moved = held.union(*self._checked.values())
        self.watched.unheld |= {n for n, w in live.items() if w.grad is not None and w not in moved}
        if not self.steps_left and not self.watched.keeps_changing:
            new = (weights for o, weights in self._unchecked().items() if o in self._turns)
            self.watched.unchecked |= {self.names.of(w) for weights in new for w in weights}

    def begin_survey(self, number: int) -> None:
        self._surveying, self._survey_is_due = self.surveyor or self._new_surveyor(), False
        # Names of its own, so that the report lists no model for having been met here.
        names = Names(lambda *_: None, self.sharding)
        names.optimizers = self.names.optimizers
        if thread := threads.current():
            self.finish()  # all must join a pending collective, and only once
            if not thread.is_first:  # it has the same operators, on the same hardware
                self._surveying.begin(number)
                return
        watching = self._surveying.watching(number, names.of, self._lasting)
        self._survey_open.enter_context(watching)

    @property
    def is_observing(self) -> bool:
        """Whether the step under way is recorded or surveyed, and so not timed."""
        return bool(self.step or self._surveying)

    def end_survey(self) -> None:
        self._survey_open.close()
        self.surveyor, self._surveying = self._surveying, None

    def finish_survey(self) -> Survey:
        assert self.surveyor
        return merged_survey(self.surveyor.finish(), self.sharding.team)

    def _new_surveyor(self) -> Surveyor:
        return Surveyor(
            self.device, Sampler(self._limits.operator_values) if self._limits else None
        )

    def _has_blocks(self) -> bool:
        """Return whether single modules can be recorded, which compiled or split ones cannot."""
        is_split = len(self.sharding.team.peers) > 1 or threads.current()
        return not (self.compiles or self.compiler.uncalled or is_split or self._is_blockless)

    def _surveys_now(self) -> bool:
        """Return whether this run can. Otherwise it takes the replay's verdict, or an eager run."""
        asked = self.plan.operators
        is_sure = self.device.always_checks_operators if asked is None else asked
        return is_sure and self.is_checking and not self.compiles

    @property
    def compiles(self) -> bool:
        return compiled.was_used() or bool(self.compiler.account.backends)

    def _is_still(self) -> bool:
        asked = self.plan.checked_steps
        return (
            isinstance(asked, int) and not self.watched.steps and self.number >= _MOST_STILL_STEPS
        )

    def _keep(self, step: LoopStep) -> None:
        if isinstance(self.plan.checked_steps, int):
            if not self.steps_left:
                self._waited += 1
                if not any(update.optimizer in self._unchecked() for update in step.updates):
                    return
            if step.updates and step.moves_nothing and self.skips_still_steps:
                if self.blocks:
                    self.blocks.forget(step)
                return
            if step.number == 1 and step.taping.is_setting_up:
                self.caveats.append(f"Step 1 was not checked. {step.writer.problem}")
                return
        watched, held = self.watched, self.names.held()
        watched.steps.append(step)
        self._owed, watched.unchecked = max(self._owed - 1, 0), set()
        found = [error for kept in watched.steps for error in kept.parity.updates]
        if found and all(error.blind for error in found):  # an optimizer may only listen at first
            waits = isinstance(self.plan.checked_steps, int) and self.patience
            self._owed = max(self._owed, bool(waits) and len(watched.steps) < _MOST_SILENT_STEPS)
        if self.budget and step.stage.is_outline and self._has_blocks():
            self._wait_for_blocks(self.budget)
        for update in step.updates:
            trained = (
                w for n, w in update.weights.items() if w.requires_grad or n in update.gradients
            )
            self._checked[update.optimizer].update(trained)
        if watched.spread:
            watched.spread.note(step, self.sharding)
            watched.spread.asked = watched.spread.asked or asked_of_accelerate()
        live = step.stage.live.weights
        watched.unheld |= {n for n, w in live.items() if w.grad is not None and w not in held}
        watched.unstepped = {self.names.of(w) for ws in self._unchecked().values() for w in ws}

    def _wait_for_blocks(self, budget: Budget) -> None:
        """Owe a step while none has a block. The first may have outgrown the budget only late."""
        steps = self.watched.steps
        if not any(step.blocks or not step.stage.is_outline for step in steps):
            self._is_blockless = len(steps) > 1
            self._owed = max(self._owed, len(steps) == 1 or budget.reconsider())

    def _unchecked(self) -> dict[Optimizer, list[torch.Tensor]]:
        """Return the optimizers with trainable weights that no checked step has seen them move."""
        moved, found = set().union(*self._checked.values()), {}
        recent = [{update.optimizer for update in s.updates} for s in self.watched.steps[-2:]]
        is_made_anew = len(recent) == 2 and not recent[0] & recent[1]  # at each step
        for optimizer in self.names.optimizers.values():
            # One that never steps may be a wrapper, or left over.
            any_will_do = is_made_anew or optimizer in self._idle
            seen = moved if any_will_do else self._checked.get(optimizer, set())
            found[optimizer] = [w for w in self.names.held_by(optimizer) - seen if w.requires_grad]
        return {optimizer: weights for optimizer, weights in found.items() if weights}

    def prepared(self, call: Operation, model: nn.Module) -> Any:
        if not (self.is_checking and self.steps_left):
            return call.run()
        return self.watched.moves.around_adapter(call, model)

    def _move(self, call: Operation) -> Any:
        return self.watched.moves.around(call) if self.steps_left else call.run()

    def _update_scale(self, call: Operation) -> None:
        call.run()
        if not self.is_busy:
            with self.guard(), self.pause_recording():
                self.skipped.note_update(call.args[0], self.number)
            if self.skipped.hopeless_step and not self.plan.to_end:
                self.stop()

    def _backward(self, call: Operation) -> Any:
        given = (root.tensor if isinstance(root, RootEdge) else root for root in call.args[0])
        roots = [root for root in given if isinstance(root, torch.Tensor)]
        with self.guard():
            if (
                call.kwargs.get("accumulate_grad") or self.by_hand.watch
            ):  # or it is torch.autograd.grad
                self._before_backward(roots)
        is_outermost = call.kwargs.get("accumulate_grad") and not recomputing()
        blocks = self.blocks if call.kwargs.get("accumulate_grad") and not self.is_busy else None
        if is_outermost:
            self.probes.tell("before_backward", roots)
        if blocks:
            blocks.before_backward(call.args[0])
        gradients = call.run()
        if is_outermost:
            self.probes.tell("after_backward")
        if blocks and is_outermost:
            with self.guard():
                blocks.after_backward()
        with self.guard():
            self.after_backward(call, gradients)
        if self.step and is_outermost and self.step.writer.backwards % 16 == 15:
            return_freed_memory()  # the tape's small objects pin each micro-batch's holes
        return gradients

    def _before_backward(self, roots: Any) -> None:
        if not self._has_optimizer:
            self.backwards += 1
            if self.backwards > recorder.MOST_BACKWARDS and not self.plan.to_end:
                self.stop()
        elif not self.is_busy and self.is_checking:
            self.losses.backward(roots)
            if self.step and self.traces_handlers:
                self.swallowed.watch_callers()

    def _call_compiled(self, *call: Any) -> Any:
        listens = self.losses.is_listening
        self.losses.close()
        try:
            return super()._call_compiled(*call)
        finally:
            if listens:
                self.losses.listen()
