"""Notes each step's loss, and any that is not finite."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from kit.imports import is_local
from kit.private.torch import (
    DisableTorchFunction,
    are_functorch_transforms_active,
    get_builtin_table,
    register_builtin,
)
from kit.replay import threads
from kit.replay.operation import Operation
from kit.watcher.patching import wrapper

_TESTS = ("isnan", "isinf", "isfinite")
_READS = ("item", "__float__")
_MOST_UNREAD = 512


class Losses:
    """A loss is a number that the script runs backward from.

    A NaN that it only reads or tests may be a metric, or a term that it leaves out. That counts
    only if the script does not train on its forward pass: it skips the batch, or quits.
    """

    def __init__(
        self, step: Callable[[], int], guard: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._swaps: list[tuple[Any, str, Any, Any]] = []
        self.is_listening = False
        self.on_suspect: Callable[[Tensor], None] = lambda loss: None
        self._step, self._guard = step, guard
        self._unread: list[tuple[int, Tensor]] = []
        self._values: dict[int, float] = {}  # by step: a loss that is not finite, or its first
        self._suspects: dict[object, int] = {}
        self._trained_up_to = -1  # in the numbering of autograd's nodes

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Make the wrappers that `listen` puts in place, and leave no trace of them afterwards."""
        hearers = [(o, name, self._tested) for o in (torch, Tensor) for name in _TESTS]
        hearers += [(Tensor, name, self._read) for name in _READS]
        with ExitStack() as undo:
            for shared, name, hear in hearers:
                owner = threads.own(shared)
                hearing = undo.enter_context(wrapper(getattr(owner, name), hear))
                self._swaps.append((owner, name, hearing, vars(owner).get(name)))
                if shared is torch:  # or TorchScript tries to compile it
                    register_builtin(hearing, f"aten::{name}")
                    undo.callback(get_builtin_table().pop, id(hearing))
            undo.callback(self.close)
            yield

    def listen(self) -> None:
        """Listen until `close`. Both come around each compiled call, so `mock` is too slow."""
        self.is_listening = True
        for owner, name, hearing, _ in self._swaps:
            setattr(owner, name, hearing)

    def close(self) -> None:
        for owner, name, _, own in self._swaps if self.is_listening else ():
            setattr(owner, name, own) if own else delattr(owner, name)
        self.is_listening = False

    def backward(self, roots: Any, keeps: bool = True) -> None:
        """Keep the losses. They are read much later, so that no step waits for the device."""
        with DisableTorchFunction():
            for root in (root for root in roots if _is_number(root) and root.grad_fn):
                self._trained_up_to = max(self._trained_up_to, root.grad_fn._sequence_nr())
                self._unread += [(self._step(), root.detach())] if keeps else []
            if len(self._unread) >= _MOST_UNREAD:
                self._read_all()

    def by_step(self) -> dict[int, float]:
        self._read_all()
        return self._values | dict.fromkeys(self._suspects.values(), math.nan)

    def _tested(self, call: Operation) -> Any:
        result = call.run()
        with self._guard(), DisableTorchFunction():
            tensor = call.argument(0, "input")
            if _is_number(tensor) and _is_wrong(tensor.detach().cpu().tolist()):
                self._suspect(tensor)
        return result

    def _read(self, call: Operation) -> Any:
        if _is_wrong(value := call.run()):
            with self._guard(), DisableTorchFunction():
                self._suspect(call.args[0])
        return value

    def _suspect(self, tensor: Tensor) -> None:
        for loss in [tensor] if tensor.grad_fn else _wrong_variables():
            nodes = list(_graph(loss.grad_fn))
            if all(node._sequence_nr() > self._trained_up_to for node in nodes):
                self._suspects[key := object()] = self._step()
                self.on_suspect(loss)
                for node in nodes:
                    node.register_prehook(lambda _, key=key: self._suspects.pop(key, None) and None)

    def _read_all(self) -> None:
        unread, self._unread = self._unread, []
        for step, loss in unread:
            if not math.isfinite(value := float(loss.cpu().sum())) or step not in self._values:
                self._values[step] = value


def _is_number(value: Any) -> bool:
    is_plain = type(value) is Tensor and not are_functorch_transforms_active()
    return is_plain and value.numel() == 1 and not value.is_meta


def _is_wrong(value: Any) -> bool:
    """Return whether it is NaN or infinity. Minus infinity is what a mask leaves."""
    while isinstance(value, list):
        value = value[0]
    return isinstance(value, float) and (math.isnan(value) or value == math.inf)


def _wrong_variables() -> Iterator[Tensor]:
    """Yield the script's variables that a detached or gathered NaN may have come from."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for value in list(frame.f_locals.values()) if is_local(frame.f_code.co_filename) else ():
            loss: Any = value.get("loss") if isinstance(value, dict) else value
            if _is_number(loss) and loss.grad_fn and _is_wrong(loss.detach().cpu().tolist()):
                yield loss


def _graph(root: Any) -> Iterator[Any]:
    """Yield the nodes that lead to `root`, but for the weights', which every step shares."""
    seen, waiting = {root, None}, [root]
    while waiting:
        if (node := waiting.pop()).next_functions:
            yield node
        waiting += (new := {earlier for earlier, _ in node.next_functions} - seen)
        seen |= new
