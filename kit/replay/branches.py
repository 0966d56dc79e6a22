"""Ties in ReLU and its relatives, max-pool, top-k and arg-max.

An input within rounding of a tie may honestly go either way, and moves a gradient by up to 8%.
So the device's choices are noted, and the references make the same ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.replay.anchors import NORMS, Anchor

_POOLS = {F.max_pool1d: 1, F.max_pool2d: 2, F.max_pool3d: 3}  # with their pooled dimensions


@dataclass
class Operation:
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def on(self, inputs: Tensor, **changes: Any) -> Any:
        """The same call with another first argument."""
        kwargs = {key: value for key, value in self.kwargs.items() if key != "input"}
        return self.func(inputs, *self.args[1:], **kwargs | changes)

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    @property
    def input(self) -> Tensor:
        inputs: Tensor = self.argument(0, "input")
        return inputs


@dataclass
class Followed:
    """One operator's input in a reference, and how far from a tie the device's choices were."""

    input: Tensor
    distance: float


@dataclass
class Kinked:
    """A function whose slope jumps at some points, which `kinks` gives in rising order."""

    name: str
    kinks: Callable[[Operation], Sequence[Any]] = lambda _call: [0]

    def note(self, call: Operation) -> tuple[Any, Tensor]:
        # Inputs, not results: a wrong ReLU must not lead the references astray.
        first, *others = (call.input.detach() > kink for kink in self.kinks(call))
        passed = sum(others, first.to(torch.uint8)) if others else first
        return call.run(), passed

    def shape(self, call: Operation) -> torch.Size:
        return call.input.shape

    def follow(self, call: Operation, passed: Tensor) -> tuple[Any, float]:
        values, distance = call.input.data, 0.0
        for number, point in enumerate(self.kinks(call)):
            above = passed > number if number else passed.bool()
            if (disputed := (values > point) != above).any():
                kink = torch.as_tensor(point).detach().to(values).expand_as(values)[disputed]
                distance = max(distance, float((values[disputed] - kink).abs().max()))
                # Nudging the input across keeps the real operator, in place or not.
                type_ = torch.finfo(values.dtype)
                nudge = (kink.abs() * type_.eps).clamp(min=type_.tiny)
                values[disputed] = kink + nudge.where(above[disputed], -nudge)
        return call.run(), distance


class Pool:
    name = "max-pool"

    def note(self, call: Operation) -> tuple[Any, Tensor]:
        return call.run(), call.input.detach().clone()

    def shape(self, call: Operation) -> torch.Size:
        return call.input.shape

    def follow(self, call: Operation, device_inputs: Tensor) -> tuple[Any, float]:
        _, chosen = call.on(device_inputs.float(), return_indices=True)
        first = -_POOLS[call.func]
        result = call.input.flatten(first).gather(-1, chosen.flatten(first)).view_as(chosen)
        return result, float((call.on(call.input.detach()) - result.detach()).max())


class TopK:
    name: str = "top-k"

    def note(self, call: Operation) -> tuple[Any, Tensor]:
        result = call.run()
        return result, result[1].clone()

    def shape(self, call: Operation) -> torch.Size:
        shape: torch.Size = call.on(call.input.detach())[1].shape
        return shape

    def follow(self, call: Operation, chosen: Tensor) -> tuple[Any, float]:
        axis, best = call.argument(2, "dim", -1), call.on(call.input.detach())[0]
        ordered = chosen.sort(axis)[0]
        if chosen.min() < 0 or chosen.max() >= call.input.shape[axis]:
            return call.run(), math.inf
        if (ordered.diff(dim=axis) == 0).any():
            return call.run(), math.inf
        values = call.input.gather(axis, chosen)
        theirs = values.detach()
        if not call.argument(4, "sorted", True):
            theirs, best = theirs.sort(axis)[0], best.sort(axis)[0]
        gap = (theirs - best).masked_fill(theirs == best, 0).abs().max()
        return torch.return_types.topk((values, chosen)), float(gap)


class ArgMax(TopK):
    """Along the last axis, as a router picks one expert."""

    name = "arg-max"

    @staticmethod
    def applies(call: Operation) -> bool:
        axis, last = call.argument(1, "dim"), call.input.dim() - 1
        return last > 0 and isinstance(axis, int) and axis in (-1, last)

    def note(self, call: Operation) -> tuple[Any, Tensor]:
        result = call.run()
        chosen = result if isinstance(result, Tensor) else result[1]
        return result, chosen.reshape(self.shape(call)).clone()

    def shape(self, call: Operation) -> torch.Size:
        return torch.Size([*call.input.shape[:-1], 1])

    def follow(self, call: Operation, chosen: Tensor) -> tuple[Any, float]:
        pair, gap = super().follow(Operation(torch.topk, (call.input, 1), {}), chosen)
        if not call.argument(2, "keepdim", False):
            pair = [part.squeeze(-1) for part in pair]
        only_index = call.func in (torch.argmax, Tensor.argmax)
        return pair[1] if only_index else torch.return_types.max(tuple(pair)), gap


Branch = Kinked | Pool | TopK | Anchor
_BRANCHES: dict[Any, Branch] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], Kinked("ReLU")),
    **dict.fromkeys([F.leaky_relu, F.leaky_relu_, F.prelu, F.selu], Kinked("leaky ReLU")),
    **dict.fromkeys([torch.abs, Tensor.abs], Kinked("abs")),
    **dict.fromkeys([F.hardswish, F.hardsigmoid], Kinked("hard swish", lambda _call: [-3, 3])),
    F.relu6: Kinked("ReLU6", lambda _call: [0, 6]),
    F.hardtanh: Kinked(
        "ReLU6", lambda call: [call.argument(1, "min_val", -1), call.argument(2, "max_val", 1)]
    ),
    F.l1_loss: Kinked("L1 loss", lambda call: [call.argument(1, "target")]),
    **dict.fromkeys(_POOLS, Pool()),
    **dict.fromkeys(NORMS, Anchor()),
    **dict.fromkeys([torch.topk, Tensor.topk], TopK()),
    **dict.fromkeys([torch.argmax, Tensor.argmax, torch.max, Tensor.max], ArgMax()),
}


def branch_of(call: Operation) -> Branch | None:
    branch = _BRANCHES.get(call.func)
    if branch is None or not call.input.is_floating_point():
        return None
    return None if isinstance(branch, ArgMax) and not branch.applies(call) else branch
