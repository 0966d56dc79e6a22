"""Notes each loss that is not finite, in every step, with no wait for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kit.replay.branches import Operation
from kit.replay.loop.recorder import wrapper

_TESTS = ("isnan", "isinf", "isfinite")
_READS = ("item", "__float__")
_MOST_UNREAD = 512


class Losses:
    """A loss is a number with a gradient that the script runs backward from, or tests for NaN.

    One that it only reads may be a metric, and counts unless its forward pass is trained on.
    """

    def __init__(self, step: Callable[[], int]) -> None:
        hearers = [(o, name, self._tested) for o in (torch, Tensor) for name in _TESTS]
        hearers += [(Tensor, name, self._read) for name in _READS]
        self._swaps = [
            (owner, name, wrapper(getattr(owner, name), hear), vars(owner).get(name))
            for owner, name, hear in hearers
        ]
        self._is_listening = False
        self._step = step
        self._unread: list[tuple[int, Tensor]] = []
        self._wrong: set[int] = set()
        self._suspects: dict[object, int] = {}
        self._trained_up_to = -1  # in the numbering of autograd's nodes

    def listen(self) -> None:
        """Until `close`. Both are cheap, since they come around each call of compiled code."""
        self._is_listening = True
        for owner, name, hearing, _ in self._swaps:
            setattr(owner, name, hearing)

    def close(self) -> None:
        for owner, name, _, own in self._swaps if self._is_listening else ():
            setattr(owner, name, own) if own else delattr(owner, name)
        self._is_listening = False

    def backward(self, call: Operation) -> None:
        roots = call.argument(0, "tensors")
        for root in roots if isinstance(roots, list | tuple) else [roots]:
            if node := self._keep(root):
                self._trained_up_to = max(self._trained_up_to, node._sequence_nr())

    def not_finite(self) -> list[int]:
        """Return the steps that had such a loss."""
        self._read_all()
        return sorted({*self._wrong, *self._suspects.values()})

    def _tested(self, call: Operation) -> Any:
        self._keep(call.argument(0, "input"))
        return call.run()

    def _read(self, call: Operation) -> Any:
        value = call.run()
        if isinstance(value, float) and (math.isnan(value) or value == math.inf):
            nodes = list(_graph(_node_of(call.args[0])))
            if nodes and all(node._sequence_nr() > self._trained_up_to for node in nodes):
                self._suspects[key := object()] = self._step()
                for node in nodes:
                    node.register_prehook(lambda _: self._suspects.pop(key, None) and None)
        return value

    def _keep(self, loss: Any) -> Any:
        if node := _node_of(loss):
            with torch._C.DisableTorchFunction():
                self._unread.append((self._step(), loss.detach()))
                if len(self._unread) >= _MOST_UNREAD:
                    self._read_all()
        return node

    def _read_all(self) -> None:
        unread, self._unread = self._unread, []
        self._wrong |= {step for step, loss in unread if not loss.cpu().isfinite().all()}


def _node_of(tensor: Any) -> Any:
    """Return autograd's node, if the tensor is one number that has a gradient."""
    with torch._C.DisableTorchFunction():
        is_plain = isinstance(tensor, Tensor) and not torch._C._are_functorch_transforms_active()
        return tensor.grad_fn if is_plain and tensor.numel() == 1 else None


def _graph(root: Any) -> Iterator[Any]:
    """Yield the nodes that lead to `root`, but for the weights', which every step shares."""
    seen, waiting = {root, None}, [root] if root else []
    while waiting:
        if (node := waiting.pop()).next_functions:
            yield node
        waiting += (new := {earlier for earlier, _ in node.next_functions} - seen)
        seen |= new
