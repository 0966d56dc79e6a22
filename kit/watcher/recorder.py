"""Finds a loop's steps through PyTorch's global optimizer hooks, and records the wanted ones."""

from __future__ import annotations

import functools
import inspect
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from typing_extensions import Self

from kit.devices import Device
from kit.private.torch import DisableTorchFunction, are_functorch_transforms_active
from kit.replay import state, threads
from kit.replay.budget import Budget
from kit.replay.choices import recomputing
from kit.replay.compiling.monitor import CompileTracker
from kit.replay.compiling.regions import Region
from kit.replay.loop import between
from kit.replay.loop.by_hand import ByHand
from kit.replay.loop.guard import allowing_swaps
from kit.replay.loop.names import Names
from kit.replay.loop.sharding import Sharding
from kit.replay.loop.stage import Stage
from kit.replay.loop.step import LoopStep
from kit.replay.loop.taping import Taping
from kit.replay.loop.update import Gathered, Update
from kit.replay.operation import Operation
from kit.replay.tracing import Tracer
from kit.tensors import host_copy
from kit.watcher.blocks.choosing import Blocks
from kit.watcher.by_hand import UpdatesByHand
from kit.watcher.intents import Intents
from kit.watcher.patching import wrapped, wrapper
from kit.watcher.probes.probe import Probes
from kit.watcher.updates import Updates

# Torch's own, which a twin runs though a back end has replaced them. The last is new in 2.6.
CLIPS = {
    name: plain
    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
    if (plain := getattr(nn.utils.clip_grad, name, None) or getattr(nn.utils, name, None))
}
# No hook tells of these. Each keeps its result.
WRAPPED = ("Module.__call__", "Optimizer.__init__", "Function.apply", "compile", *CLIPS)
MOST_BACKWARDS = 512  # in one step
_MOST_UPDATES = 8  # in one step, while another optimizer has yet to take its turn
OPEN: list[LoopRecorder] = []  # in this process


def _leave_fork_alone() -> None:
    """Record nothing in a fork, since a loader's worker is no part of the step."""
    for recorder in OPEN:
        if recorder.has_begun:  # an earlier fork may be the one that trains
            recorder._leave_alone()


os.register_at_fork(after_in_child=_leave_fork_alone)  # once, as none can be taken back


class LoopRecorder(ExitStack):
    """Record a loop's steps. A subclass says which it wants, and hears of each as it ends.

    A step ends once every optimizer has had its turn, as a GAN's two do.
    """

    device: Device
    budget: Budget | None = None  # with none, each step is recorded whole
    blocks: Blocks | None = None
    hears_backward = False  # whether a subclass calls `after_backward`
    # Each update starts from the state that the last one left, so that a library that loses it
    # shows. Not for a user's loop, which may change that state on purpose.
    carries_state = False

    def __init__(self, finish: Callable[[], None], sharding: Sharding) -> None:
        super().__init__()
        self.finish, self.sharding = finish, sharding
        self.names = Names(self.met_model, sharding)
        self.number = 1  # of the step that is under way
        self.step: LoopStep | None = None  # if that is being recorded
        self.clips: list[tuple[str, float, bool]] = []  # function, limit, and whether in time
        self.compiler = CompileTracker()
        self.compiler.around, self.compiler.before_graph = self._call_compiled, self._before_graph
        self._thread = threading.get_ident()
        self.is_busy = self.is_deaf = False  # for a while; for good
        self._is_in_module = False
        self._calling = ExitStack()  # the wrapper of modules' calls
        self._recording = ExitStack()
        self._frozen: state.Tensors = {}
        self._turns: list[Optimizer] = []
        self._idle: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # in earlier steps
        self._in_backward: list[Update | None] = []  # the updates inside this backward pass
        self.is_due = False  # the step is over, and ends at the next call of a module
        self.updates, self.by_hand = Updates(self), UpdatesByHand(self)
        self.intents, self.probes = Intents(self), Probes()

    # For subclasses.

    def wants(self, number: int) -> bool:
        raise NotImplementedError

    def ended(self, step: LoopStep | None) -> None:
        raise NotImplementedError

    def stalled(self) -> None:
        """Hear that more backward passes have come than any step has, and fill the memory."""

    def tracer(self) -> Tracer | None:
        return None

    def guard(self) -> AbstractContextManager[Any]:
        """Return the context of the recorder's own work inside the loop's calls."""
        return nullcontext()

    def met_model(self, prefix: str, model: nn.Module) -> None:
        pass

    def prepared(self, call: Operation, model: nn.Module) -> Any:
        """Make an adapter's call that moves the model to the device."""
        return call.run()

    def met_optimizer(self, optimizer: Optimizer) -> None:
        """Note a new optimizer. The first one begins the first step."""
        self.names.optimizers[id(optimizer)] = optimizer
        if isinstance(optimizer, ByHand):  # which is met only as the first step ends
            return
        if self.by_hand.leave() and not self.step:
            self._calling.close()
        if not self._turns:  # it may take their place, so the next step does not wait for them
            self._idle |= self._stepped
        if self.number == 1 and not (self.step or self._turns):
            self._begin()

    def updated(self, step: LoopStep, update: Update) -> None:
        """Compare the update at once, since an optimizer's state is large."""
        self.updates.compare(step, update)

    # Hooks and wrappers.

    def __enter__(self) -> Self:
        # A loop may compile its optimizer's step, and the hooks are no part of that.
        before, after = map(torch.compiler.disable, (self.updates.before, self.updates.after))
        self.enter_context(register_optimizer_step_pre_hook(threads.only_here(before)))
        self.enter_context(register_optimizer_step_post_hook(threads.only_here(after)))
        self.wrap(Optimizer, "__init__", self._make_optimizer)
        for name, plain in CLIPS.items():
            self.wrap(nn.utils, name, functools.partial(self._clip, plain))
        if torch.distributed.is_available():  # it may become a rank later
            self.wrap(torch.distributed, "all_reduce", self._all_reduce)
        apply = threads.original(torch.autograd.Function, "apply")
        apply = getattr(apply, "__func__", apply)  # from torch 2.14 on it is written in C++
        applying = classmethod(self.enter_context(wrapper(apply, self._apply)))
        functions = threads.own(torch.autograd.Function)
        self.enter_context(mock.patch.object(functions, "apply", applying))
        self.enter_context(allowing_swaps())
        self.intents.listen()
        self.enter_context(self.compiler.listening())
        self.enter_context(self._recording)
        self.callback(self._calling.close)
        self.callback(self.by_hand.leave)
        self.callback(self.updates.drop_operators)
        OPEN.append(self)
        self.callback(OPEN.remove, self)
        return self

    def wrap(self, owner: Any, name: str, around: Callable[[Operation], Any]) -> None:
        self.enter_context(wrapped(owner, name, around))

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Ignore optimizers and models for a while, since they are the kit's own."""
        was, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = was

    def pause_recording(self) -> ExitStack:
        """Record nothing for a while, as during a library's own work or a checkpoint."""
        stack = ExitStack()
        stack.enter_context(self.busy())
        if (step := self.step) and not step.writer.is_aside:
            step.writer.is_aside = True
            stack.callback(setattr, step.writer, "is_aside", False)
        return stack

    @property
    def hears_loop(self) -> bool:
        """Whether probes hear the torch functions that the loop calls outside its models."""
        return self.step is not None

    @property
    def is_foreign_thread(self) -> bool:
        return threading.get_ident() != self._thread

    @property
    def has_begun(self) -> bool:
        return bool(self.names.optimizers or self.by_hand.watch or self.number > 1)

    def _leave_alone(self) -> None:
        self.is_busy = self.is_deaf = True
        self.updates.drop_operators()
        if self.step:
            self.step.writer.is_aside = True

    def taping(self) -> Taping | None:
        is_mine = self.step and not self.is_busy and threading.get_ident() == self._thread
        return self.step.taping if self.step and is_mine else None

    def _make_optimizer(self, call: Operation) -> None:
        call.run()
        if not self.is_busy:
            with self.guard():
                self.met_optimizer(call.args[0])
            self.probes.tell("made_optimizer", call.args[0])

    def _module_called(self, call: Operation) -> Any:
        is_inner = self._is_in_module or threading.get_ident() != self._thread or recomputing()
        if is_inner or self.is_busy:
            return self._call_module(call) if self.step or self.by_hand.watch else call.run()
        self.end_if_over()
        self.probes.tell("before_call", call)
        self._is_in_module = True
        try:
            result = self._call_module(call)
        finally:
            self._is_in_module = False
        self.probes.tell("after_call", call, result)
        return result

    def _call_module(self, call: Operation) -> Any:
        self.end_if_over()
        taping, module, step = self.taping(), call.args[0], self.step
        if self.blocks and step and (taping or (recomputing() and not self.is_busy)):
            # Inside the step's own taping of it, where the model's call is known to be open.
            blocks, plain = self.blocks, call
            is_root = not step.writer.open

            def chosen(*_: Any, **__: Any) -> Any:
                return blocks.around(step, plain, plain.run, is_root)

            call = Operation(chosen, call.args, call.kwargs)
        if not taping or isinstance(module, nn.DataParallel):
            return call.run()
        taping.seen.shortcuts.note(self.device)  # a model may change a switch for one part
        most = MOST_BACKWARDS * (16 if taping.stage.is_outline else 1)
        if taping.writer.backwards > most and not taping.writer.problem:
            taping.writer.problem = f"A step has more than {most} backward passes."
            self.stalled()
        return taping.module_call(call)

    def _call_compiled(self, region: Region, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Take the kit out of dynamo's sight, so that a checked step runs the usual graphs."""
        self.end_if_over()
        step, taping, operators = self.step, self.taping(), self.updates.operators
        self._calling.close()
        try:
            with self.updates.without_operators():
                return taping.compiled_call(region, args, kwargs, run) if taping else run()
        finally:
            if operators and operators.is_listening:
                operators.ran_compiled = True
            if (step and step is self.step) or self.by_hand.watch or (self.probes and not step):
                self._hear_modules()

    def _before_graph(self, inputs: Any, autocast: set[torch.dtype]) -> None:
        if taping := self.taping():
            taping.before_graph(inputs, autocast)

    def _hear_modules(self) -> None:
        self._calling.close()
        self._calling.enter_context(wrapped(nn.Module, "__call__", self._module_called))

    def _apply(self, call: Operation) -> Any:
        taping = self.taping()
        return taping.function_call(call) if taping else call.run()

    def _all_reduce(self, call: Operation) -> Any:
        writer = taping.writer if (taping := self.taping()) else None
        is_rank = self.sharding.team.size > 1
        if is_rank and writer and not (writer.is_off or writer.open or recomputing()):
            with writer.aside():
                between.all_reduce(writer, call)
        return call.run()

    def _clip(self, plain: Callable[..., Any], call: Operation) -> Any:
        given = call.argument(0, "parameters")
        is_spent = inspect.isgenerator(given) and not given.gi_frame
        weights = [given] if isinstance(given, Tensor) else list(given)
        kwargs = {key: value for key, value in call.kwargs.items() if key != "parameters"}
        limit = call.argument(1, "max_norm", kwargs.get("clip_value"))
        self.probes.tell("before_clip", None if is_spent else weights, limit)
        run = functools.partial(call.func, weights, *call.args[1:], **kwargs)
        if not (taping := self.taping()):
            return run()
        having = []
        with taping.writer.aside():
            if float(limit) < math.inf:  # which only measures
                self.clips.append((plain.__name__, float(limit), taping.writer.backwards > 0))
            having = [weight for weight in weights if weight.grad is not None]
        replayed = Operation(plain, (having, *call.args[1:]), kwargs)
        return taping.gradient_call(replayed, run)

    # Turns. Each optimizer of a step takes one.

    def stepped_in_library(self, optimizer: Optimizer, gather: Callable[[], Gathered]) -> None:
        """Stand in for the hooks, where a library has just stepped an optimizer on shards."""
        if step := self.step:
            self.updates.take(step, optimizer, gather)
        self.end_turn(optimizer)

    def begin_turn(self, optimizer: Optimizer) -> None:
        self.names.optimizers[id(optimizer)] = optimizer

    def end_turn(self, optimizer: Optimizer) -> None:
        self._turns.append(optimizer)
        update = self.updates.finish()
        self.probes.tell("after_update", optimizer)
        if recomputing() and self.hears_backward:
            self._in_backward.append(update)
            return
        # A new optimizer that steps twice in a row has taken over from the earlier ones.
        is_new = not self.step and self.number > 1 and optimizer not in self._stepped
        has_taken_over = is_new and self._turns == [optimizer] * 2
        if has_taken_over or len(self._turns) >= _MOST_UPDATES or not self._awaited():
            self._end()

    def after_backward(self, call: Operation, gradients: Any) -> None:
        """Look for an update inside the pass, or by hand after it. `call` is autograd's engine."""
        if self.is_busy or recomputing() or are_functorch_transforms_active():
            return
        if self._in_backward:
            self._after_updates_in_backward()
        elif self.by_hand.watch or not (self.names.optimizers or self._stepped or self.number > 1):
            if not self.by_hand.watch:
                self._thread = threading.get_ident()
                self._listen()
            with DisableTorchFunction():
                self.by_hand.expect(call, gradients)

    def end_if_over(self) -> None:
        """End a step that is known to be over only once the next one begins."""
        if self.is_busy or recomputing() or threading.get_ident() != self._thread:
            return
        with self.guard():
            if self.is_due:
                self.is_due = False
                self._end()
            else:
                self.by_hand.end_if_over()

    def _after_updates_in_backward(self) -> None:
        updates, self._in_backward = list(filter(None, self._in_backward)), []
        if not (step := self.step):
            self._end()
            return
        with self.busy(), step.writer.aside():
            weights = {name: w for update in updates for name, w in update.weights.items()}
            gradients = {name: g for update in updates for name, g in update.gradients.items()}
            step.writer.hand_over(weights, gradients)
        self.is_due = not self._awaited()  # the tape cannot be closed from inside its own call

    # Steps.

    def _awaited(self) -> list[Optimizer]:
        """Return the optimizers whose weights none has moved yet, and which this step used."""
        others = [o for o in self.names.optimizers.values() if o not in self._turns]
        moved = {w for optimizer in self._turns if others for w in self.names.held_by(optimizer)}
        if self.step and not self.step.writer.problem:
            stage = self.step.stage
            return [o for o in others if any(w in stage for w in self.names.held_by(o) - moved)]
        return [o for o in others if o not in self._idle and self.names.held_by(o) - moved]

    def _begin(self) -> None:
        if self.wants(self.number):
            self._thread = threading.get_ident()
            if self.budget:
                self.budget.next_step()
            taping = Taping(
                Stage(self.names, self.finish, self._frozen, self.budget), self.tracer()
            )
            taping.listener = functools.partial(self.probes.tell, "after_function")
            self.step = LoopStep(self.number, taping)
            self._listen()
            self._recording.enter_context(taping)
            self._recording.callback(taping.writer.sums.close)
        elif self.by_hand.watch or self.probes:
            self._listen()

    def _listen(self) -> None:
        self._recording.enter_context(self._calling)
        self._hear_modules()

    def _end(self) -> None:
        step, self.step = self.step, None
        self._recording.close()
        self.compiler.end_step(self.number)
        self._idle = weakref.WeakSet(set(self.names.optimizers.values()) - set(self._turns))
        self._stepped |= set(self._turns)
        self._turns = []
        with self.busy():
            if step:
                step.writer.close()
                step.taping.seen.shortcuts.note(self.device)
                if self.blocks:
                    self.blocks.end_step(step)
                step.buffers = {n: host_copy(b) for n, b in step.stage.live.named_buffers()}
            self.ended(step)
        self.number += 1
        self._begin()
