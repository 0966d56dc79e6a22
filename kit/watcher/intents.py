"""Tapes an adapter's calls as what they promise, and not as what they do.

A tape repeats whatever Python did. So an adapter that doubled every gradient would have its twin
double them too, and pass.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from kit.devices import Device
from kit.private.torch import DisableTorchFunction
from kit.replay import optimizers, threads
from kit.replay.loop import tape
from kit.replay.loop.update import Update
from kit.replay.operation import Operation

if TYPE_CHECKING:
    from kit.watcher.recorder import LoopRecorder

_PROMISES = ("prepare_model", "autocast", "backward", "step")


class Intents:
    def __init__(self, recorder: LoopRecorder) -> None:
        self._recorder = recorder
        self._is_inside = False  # as when an adapter calls its base class
        self._left: WeakKeyDictionary[Optimizer, list[tuple[Tensor, int]]] = WeakKeyDictionary()

    def listen(self) -> None:
        """Wrap every adapter, since a script opens its own, and any object that stands for one."""
        for kind in set(_adapters(Device)):
            self._wrap(kind, vars(kind))
        if not isinstance(device := self._recorder.device, Device):
            self._wrap(device, _PROMISES)
        later = classmethod(lambda kind: self._wrap(kind, vars(kind)))
        base = threads.own(Device)
        self._recorder.enter_context(mock.patch.object(base, "__init_subclass__", later))

    def _wrap(self, owner: Any, own: Container[str]) -> None:
        for name in (name for name in _PROMISES if name in own):
            self._recorder.wrap(owner, name, partial(self._outermost, getattr(self, f"_{name}")))

    def _outermost(self, around: Callable[[Operation, Any], Any], call: Operation) -> Any:
        if self._is_inside or self._recorder.is_busy:
            return call.run()
        self._is_inside = True
        try:
            return around(call, [*call.args, *call.kwargs.values()][-1])
        finally:
            self._is_inside = False

    def _prepare_model(self, call: Operation, model: Any) -> Any:
        with self._recorder.names.adapted.noting(model):
            return self._recorder.prepared(call, model)

    def _autocast(self, call: Operation, precision: str) -> AbstractContextManager[Any]:
        return self._in_precision(call.run(), precision)

    @contextmanager
    def _in_precision(self, block: AbstractContextManager[Any], precision: str) -> Iterator[Any]:
        """Have the references lower their precision, also where the adapter's block does not."""
        with block as entered, ExitStack() as undo:
            taping, kind = self._recorder.taping(), self._recorder.device.torch_device.type
            is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            if taping and precision != "float32" and not is_on:
                undo.enter_context(mock.patch.object(taping.writer, "promised", precision))
            yield entered

    def _backward(self, call: Operation, loss: Tensor) -> Any:
        taping = self._recorder.taping()
        return taping.library_backward(loss, None, "", call.run) if taping else call.run()

    def _step(self, call: Operation, optimizer: Any) -> Any:
        """Take the update around the adapter's whole call, which also clears the gradients."""
        recorder, number = self._recorder, self._recorder.number
        if "param_groups" not in vars(optimizer):  # it only wraps the one that the hooks hear
            return call.run()
        recorder.updates.before(optimizer, (optimizer,), {})
        update = recorder.updates.current
        result = _run_between_hooks(call, update) if update and update.operators else call.run()
        recorder.updates.after(optimizer)
        with recorder.pause_recording(), DisableTorchFunction():
            held = optimizers.held(optimizer)
            self._left[optimizer] = [(w.grad, w.grad._version) for w in held if w.grad is not None]
        if step := recorder.step:
            step.stage.stale = [pair for left in self._left.values() for pair in left]
            if step.number == number:  # another optimizer has yet to take its turn
                own = {name: w for name, w in step.stage.live.weights.items() if w in held}
                with step.writer.aside():
                    step.writer.add(Operation(tape.drop_gradients, (own,), {}))
        return result


def _adapters(kind: type[Any]) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _adapters(child)


def _run_between_hooks(call: Operation, update: Update) -> Any:
    """Note whether the adapter did more than call the optimizer, which no operator would show."""
    optimizer, marks = update.optimizer, [_marks(update.optimizer)]

    def mark(*_: Any) -> None:
        marks.append(_marks(optimizer))

    with optimizers.before_every_hook(optimizer, mark), optimizer.register_step_post_hook(mark):
        result = call.run()
    mark()
    # A state that is made beforehand only adds marks.
    update.is_altered = len(marks) < 4 or not (marks[0] <= marks[1] and marks[-2] == marks[-1])
    return result


def _marks(optimizer: Optimizer) -> set[object]:
    """Return what changes with any setting, weight or state, and costs no copy."""
    marks: set[object] = set()
    for number, group in enumerate(optimizer.param_groups):
        keys = group.keys() - {"params", *optimizers.KERNELS}
        values: dict[object, Any] = {key: group[key] for key in keys}
        for place, weight in enumerate(group["params"]):
            values |= {(place, key): v for key, v in optimizer.state.get(weight, {}).items()}
            values[place] = weight
        marks |= {
            (number, key, (id(v), v._version) if isinstance(v, Tensor) else repr(v))
            for key, v in values.items()
        }
    return marks
