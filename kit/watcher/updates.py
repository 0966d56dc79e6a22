"""Takes each update of a recorded step, through PyTorch's global optimizer hooks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from kit.replay import optimizers
from kit.replay.choices import recomputing
from kit.replay.loop.guard import guarded
from kit.replay.loop.step import LoopStep, apart
from kit.replay.loop.update import Gathered, Update
from kit.replay.loop.update_operators import UpdateOperators
from kit.tensors import host_copy

if TYPE_CHECKING:
    from kit.watcher.recorder import LoopRecorder

_MOST_CLOSURES = 4  # runs of one that are taped in a step. Each keeps all weights and gradients.


class Updates:
    def __init__(self, recorder: LoopRecorder) -> None:
        self._recorder = recorder
        self.operators: UpdateOperators | None = None  # of the update that is under way
        self.current: Update | None = None
        self._stepping: list[Optimizer] = []  # outermost first
        self._closures = 0  # runs, in this update
        self._enlarged: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._delicate: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # rounding blurs a copy
        self._left: dict[tuple[Optimizer, int], Any] = {}  # the state for an optimizer's next step

    def compare(self, step: LoopStep, update: Update) -> None:
        optimizer, carries = update.optimizer, self._recorder.carries_state
        if (left := self._left.get((optimizer, step.number))) is not None:
            update.before.optimizer = left
        step.parity.add(parity := update.compare(step.number))
        self._left = {key: kept for key, kept in self._left.items() if key[0] is not optimizer}
        if carries and self._recorder.wants(step.number + 1):
            self._left[optimizer, step.number + 1] = update.state_on_host()
        if not update.is_plain:
            self._delicate.add(optimizer)
        is_first = optimizer not in self._enlarged
        self._enlarged.add(optimizer)
        rate = update.larger_rate(parity, is_first)
        if rate and (larger := update.compare_larger(step.number, rate, self._recorder.finish)):
            step.parity.add(larger)

    def finish(self) -> Update | None:
        """End the update that is under way, and have it compared."""
        recorder = self._recorder
        self.drop_operators()
        update, self.current = self.current, None
        if (step := recorder.step) and update:
            recorder.probes.tell("before_compare", update)
            with recorder.busy(), _noting_problem(update):
                if update.operators:
                    update.operators.look_at(update.written)
                    update.operators.finish()
                recorder.finish()
                step.stage.touch(update.weights.values(), on_all_ranks=True)
                if not update.problem:
                    apart(functools.partial(recorder.updated, step, update))
        if step:
            step.writer.is_aside = False
        return update

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        with self._recorder.guard():
            return None if self._recorder.is_busy else self._begin_turn(optimizer, args, kwargs)

    def _begin_turn(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        given = [value for value in (*args[1:], *kwargs.values()) if value is not None]
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if _is_skipped(optimizer) or not (given or self._has_work(optimizer)):
            return None
        self._stepping.append(optimizer)
        self._recorder.begin_turn(optimizer)
        if len(self._stepping) == 1:
            self._recorder.probes.tell("before_update", optimizer)
        if (
            not (step := self._recorder.step) or len(self._stepping) > 1
        ):  # a wrapper's update holds it
            return None
        if step.writer.open and self._recorder.compiler.is_inside:
            step.writer.problem = (
                "One compiled function holds the model's call and the optimizer's step. Compile "
                "the two apart."
            )
        elif (
            step.writer.open
            or self._recorder.is_due
            or (recomputing() and not self._recorder.hears_backward)
        ):
            step.writer.problem = "An optimizer steps inside a forward or backward pass."
        if recomputing():  # the weights' hooks step it, which a twin's must not
            step.stage.later_hooks.clear()
        self.current, self._closures = None, 0
        others = len(given) - callable(closure)
        obstacle = "The optimizer's step takes arguments of its own." if others else ""
        if not callable(closure):
            self.take(step, optimizer, obstacle=obstacle)
            return None
        watched = functools.partial(self._run_closure, step, optimizer, closure, obstacle)
        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, kwargs | {"closure": watched}

    def _has_work(self, optimizer: Optimizer) -> bool:
        """Return False for a step with no gradient at all, which only winds a schedule on."""
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        followed = bool(self._recorder.step and self._recorder.step.writer.backwards) or bool(
            self._stepping
        )
        return followed or any(weight.grad is not None for weight in weights)

    def _run_closure(
        self,
        step: LoopStep,
        optimizer: Optimizer,
        closure: Callable[..., Any],
        obstacle: str,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Tape a closure. Its first run is the step's own pass, and the update begins after it."""
        self._closures += 1
        writer, update = step.writer, self.current
        if not update:
            loss = closure(*args, **kwargs)
            with self._recorder.guard():
                self.take(step, optimizer, obstacle=obstacle)
            return loss
        update.cannot_copy("The optimizer runs its closure more than once.")
        with self.without_operators():
            if is_taped := self._closures <= _MOST_CLOSURES and not writer.problem:
                with writer.aside():
                    writer.load_anew()
            writer.is_aside = not is_taped
            loss = closure(*args, **kwargs)
            writer.is_aside = True
            with self._recorder.busy(), writer.aside():
                if is_taped:
                    self._recorder.finish()
                    found = {n: w.grad for n, w in update.weights.items() if w.grad is not None}
                    writer.hand_over(update.weights, {n: host_copy(g) for n, g in found.items()})
                else:
                    step.stage.touch(buffer for _, buffer in step.stage.live.named_buffers())
        return loss

    def take(
        self,
        step: LoopStep,
        optimizer: Optimizer,
        gather: Callable[[], Gathered] | None = None,
        obstacle: str = "",
    ) -> None:
        step.writer.is_aside, self.current = True, None
        with self._recorder.busy(), step.writer.aside(), self.without_operators():
            self._recorder.finish()
            gathered = gather() if gather else None
            given = hand.gradients if (hand := self._recorder.by_hand.watch) else None
            names, turn = self._recorder.names, step.number - 1 if step.stage.is_outline else None
            update = self.current = Update(optimizer, names, gathered, given, turn)
            step.updates.append(update)
            with _noting_problem(update):
                update.cannot_copy(obstacle)
                update.keep_state(step.stage.before.weights)
                if gathered:
                    gathered.advance()
            if not (step.writer.problem or recomputing()):
                taken = {n: w for n, w in update.weights.items() if not given or w in given}
                step.writer.hand_over(taken, update.gradients)
        if self.current and self._wants_operators(self.current):
            with _noting_problem(self.current):
                eager = bool(self.current.obstacle)  # nothing else could judge its compiled parts
                self.operators = self.operators or UpdateOperators(
                    self._recorder.device, eager, self.current.is_sampled
                )
                self.current.operators = self.operators
                self.operators.resume()
                self.operators.look_at(self.current.written)

    def _wants_operators(self, update: Update) -> bool:
        """Return whether a copy may not do. Judging each operator costs much more."""
        if update.is_sharded or update.problem or self._recorder.compiler.is_inside:
            return False
        optimizer = update.optimizer
        return (
            bool(update.obstacle)
            or (optimizer in self._delicate and not update.is_sampled)
            or not optimizers.is_per_tensor(optimizer)
        )

    @contextmanager
    def without_operators(self) -> Iterator[None]:
        operators = self.operators if self.operators and self.operators.is_listening else None
        if operators:
            operators.pause()
        try:
            yield
        finally:
            if operators:
                operators.resume()

    def drop_operators(self) -> None:
        operators, self.operators = self.operators, None
        if operators:
            operators.pause()

    def after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._recorder.is_busy or not self._stepping or self._stepping[-1] is not optimizer:
            return
        self._stepping.pop()
        if not self._stepping:
            with self._recorder.guard():
                self._recorder.end_turn(optimizer)


def _is_skipped(optimizer: Optimizer) -> bool:
    """Return whether a loss scaler has told a fused optimizer to do nothing."""
    return bool(getattr(optimizer, "found_inf", False))


def _noting_problem(update: Update) -> AbstractContextManager[None]:
    return guarded("repeat the update", functools.partial(setattr, update, "problem"))
