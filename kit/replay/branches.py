"""Functions that choose: kinks, extremes, sorting, comparisons and rounding.

An input within rounding of a tie may honestly go either way, and moves a gradient by up to 8%.
So the device's choices are noted, and the references make the same ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.private.torch import OpOverloadPacket, disable_current_modes
from kit.replay.operation import Operation
from kit.tensors import is_dense

_HUGE = 1e8  # a mask's value, which follows the type
_SHORT_WAY = 2.0**-20  # from the device's input towards a reference's: it passes no tie


@dataclass
class Followed:
    """One operator's input in a reference, and how far from a tie the device's choices were."""

    input: Tensor
    distance: float


@dataclass
class Branch:
    """A kind of choice. Unless a subclass knows better, the device's inputs are what is noted.

    A common kind is told apart `by_line`, as code may take another path in float64 or on the CPU.
    """

    name: str
    by_line: bool = False
    jumps = False  # whether its value does, and not only its slope

    def inputs(self, call: Operation) -> list[Tensor]:
        return list(filter(_is_real, (*call.args, *call.kwargs.values())))

    def note(self, call: Operation) -> list[Tensor]:
        # Inputs, not results: a wrong kernel must not lead the references astray.
        return [tensor.detach().clone() for tensor in self.inputs(call)]

    def note_result(self, result: Any) -> list[Tensor]:
        return []

    def shapes(self, call: Operation) -> list[torch.Size]:
        return [tensor.shape for tensor in self.inputs(call)]

    def follow(self, call: Operation, noted: list[Tensor]) -> tuple[Any, float]:
        """Return the result with the device's choices, and how far from a tie those were."""
        raise NotImplementedError


@dataclass
class Kinked(Branch):
    """An elementwise function whose slope jumps at some points, which `kinks` gives in order."""

    kinks: Callable[[Operation], Sequence[Any]] = lambda _call: [0]

    def inputs(self, call: Operation) -> list[Tensor]:
        return [call.input]

    def note(self, call: Operation) -> list[Tensor]:
        # A byte for each value. In 16 bits many lie right on a kink, which has its own slope.
        first, *others = (_side(call.input.detach(), kink) for kink in self.kinks(call))
        return [sum(others, first)]

    def follow(self, call: Operation, noted: list[Tensor]) -> tuple[Any, float]:
        values, distance = call.input.data, 0.0
        for number, point in enumerate(self.kinks(call)):
            side = (noted[0].to(torch.int8) - 2 * number).clamp(0, 2)
            if (disputed := _side(values, point) != side).any():
                if not (_in_place(call) or call.kwargs.get("inplace")):
                    call = _given(call, [call.input.clone()])
                    values = call.input.data
                kink = torch.as_tensor(point).detach().to(values).expand_as(values)[disputed]
                distance = max(distance, _largest(values[disputed] - kink))
                # Nudging the input across keeps the real operator, in place or not.
                type_ = torch.finfo(values.dtype)
                nudge = (kink.abs() * type_.eps).clamp(min=type_.tiny)
                with disable_current_modes():
                    values[disputed] = kink + nudge * (side[disputed] - 1)
        return call.run(), distance


class Piecewise(Branch):
    """Any other continuous function. Its value is a reference's own, and its slope the device's."""

    def follow(self, call: Operation, noted: list[Tensor]) -> tuple[Any, float]:
        inputs, pure = self.inputs(call), _out_of_place(call)
        with torch.no_grad():
            own = pure.run()
        has_indices = not isinstance(own, Tensor)
        if not (has_indices or (torch.is_grad_enabled() and any(t.requires_grad for t in inputs))):
            return _delivered(call, own), 0.0
        # Simulated rounding would part a maximum from the input that its backward pass looks for.
        with disable_current_modes():
            theirs = _given(pure, list(map(_with_value, inputs, noted))).run()
            value, piece = (own[0], theirs[0]) if has_indices else (own, theirs)
            is_exact = value.dtype is torch.float64  # a shorter type would lose so short a way
            distance = self._gap(pure, noted, value, piece.detach()) if is_exact else 0.0
            result = _with_value(piece, value)
        return ((result, *theirs[1:]) if has_indices else _delivered(call, result)), distance

    @torch.no_grad()
    def _gap(self, call: Operation, noted: list[Tensor], value: Tensor, piece: Tensor) -> float:
        """Return how far from `value` the device's piece leads, if it goes on to these inputs."""
        ways = [(t - n).nan_to_num(0, 0, 0) for t, n in zip(self.inputs(call), noted, strict=True)]
        near = [n.to(way) + _SHORT_WAY * way for n, way in zip(noted, ways, strict=True)]
        onward = _given(call, near).run()
        rise = ((onward if isinstance(onward, Tensor) else onward[0]) - piece) / _SHORT_WAY
        return min(_largest(piece + rise - value), max(map(_largest, ways)))


@dataclass
class Stepped(Branch):
    """A function whose value jumps, as a comparison's does. It is given the device's inputs."""

    by_line: bool = True
    is_elementwise: bool = True
    jumps = True

    def follow(self, call: Operation, noted: list[Tensor]) -> tuple[Any, float]:
        inputs, pure = self.inputs(call), _out_of_place(call)
        own = pure.run()
        # A NaN or an infinity that only the device has is near no tie, and is not followed.
        noted = [
            device.where(device.abs().lt(_HUGE) | ~mine.abs().lt(_HUGE), mine.detach().to(device))
            for mine, device in zip(inputs, noted, strict=True)
        ]
        # Such kernels have no 16-bit form, and autocast widens their inputs.
        theirs = _given(pure, [n if self.is_elementwise else n.float() for n in noted]).run()
        ways = [
            (mine.detach() - device).masked_fill(device.abs() >= _HUGE, 0)
            for mine, device in zip(inputs, noted, strict=True)
        ]
        if own.shape != theirs.shape:
            return theirs, max(map(_largest, ways))
        disputed = own.detach().double() != theirs.double()
        chosen = (w.expand_as(own)[disputed] if self.is_elementwise else w for w in ways)
        distance = max(map(_largest, chosen)) if disputed.any() else 0.0
        return _delivered(call, _with_value(own, theirs)), distance


class Observed(Branch):
    """A fake quantizer that moves its own range. It runs once, on the device's first input."""

    jumps = True

    def inputs(self, call: Operation) -> list[Tensor]:
        return [call.input]

    def follow(self, call: Operation, noted: list[Tensor]) -> tuple[Any, float]:
        # Its kernel keeps the range in float32, and rejects anything else before it writes.
        if any(t.dtype is torch.float64 for t in super().inputs(call)):
            raise NotImplementedError
        result = call.on(_with_value(call.input, noted[0]))
        return result, _largest(call.input.detach() - noted[0])


@dataclass
class IndexChoice(Branch):
    """A function that gives places along an axis. Those are noted, as equals come in any order."""

    axis_at: int = 1  # among the arguments
    default_axis: int | None = -1
    jumps = True

    def axis(self, call: Operation) -> Any:
        return call.argument(self.axis_at, "dim", call.kwargs.get("axis", self.default_axis))

    def note(self, call: Operation) -> list[Tensor]:
        return []

    def note_result(self, result: Any) -> list[Tensor]:
        return [_indices(result).clone()]

    def shapes(self, call: Operation) -> list[torch.Size]:
        return [_indices(call.on(call.input.detach())).shape]

    def follow(self, call: Operation, noted: list[Tensor]) -> tuple[Any, float]:
        own, axis = call.on(call.input.detach()), self.axis(call)
        inputs, axis = (call.input.flatten(), 0) if axis is None else (call.input, axis)
        shape = list(inputs.shape)
        shape[axis] = -1
        chosen = noted[0].reshape(shape)
        is_outside = chosen.min() < 0 or chosen.max() >= inputs.shape[axis]
        if is_outside or (chosen.sort(axis)[0].diff(dim=axis) == 0).any():
            return call.run(), math.inf
        values = inputs.gather(axis, chosen)
        theirs, best = values.detach(), inputs.detach().gather(axis, _indices(own).reshape(shape))
        if not call.argument(4, "sorted", True):
            theirs, best = theirs.sort(axis)[0], best.sort(axis)[0]
        gap = float((theirs - best).masked_fill(theirs == best, 0).abs().max())
        indices = noted[0].clone()
        pair = values.reshape(indices.shape), indices
        return indices if isinstance(own, Tensor) else type(own)(pair), gap


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype.itemsize > 1


def _side(values: Tensor, kink: Any) -> Tensor:
    """Return 0 for each value below the kink, 1 on it and 2 above."""
    side: Tensor = (values > kink).to(torch.uint8) + (values >= kink)
    return side


def _indices(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[1]


def _largest(differences: Tensor) -> float:
    return float(differences.nan_to_num(0, 0, 0).abs().max()) if differences.numel() else 0.0


def _with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """Return a copy with these values, whose gradient still goes to `tensor`."""
    copy = tensor.clone()
    copy.data.copy_(value)
    return copy


def _given(call: Operation, inputs: list[Tensor]) -> Operation:
    """Return the call with these in place of its first real tensors."""
    others = iter(inputs)
    args = tuple(next(others, value) if _is_real(value) else value for value in call.args)
    kwargs = {key: next(others, v) if _is_real(v) else v for key, v in call.kwargs.items()}
    return Operation(call.func, args, kwargs)


def _in_place(call: Operation) -> bool:
    name: str = call.func.__name__
    return name.endswith("_") and not name.endswith("__")


def _out_of_place(call: Operation) -> Operation:
    func = getattr(Tensor, call.func.__name__[:-1]) if _in_place(call) else call.func
    return Operation(func, call.args, call.kwargs)


def _delivered(call: Operation, result: Tensor) -> Tensor:
    return call.input.copy_(result) if _in_place(call) else result


def _forms(names: str) -> Iterator[Any]:
    """Yield each as a function and as a method, in place and not."""
    for name in names.split():
        for owner in (torch, Tensor, F):
            yield from filter(None, (getattr(owner, name + end, None) for end in ("", "_")))


def _each(names: str, branch: Branch) -> dict[Any, Branch]:
    return dict.fromkeys(_forms(names), branch)


_EXTREME, _ROUNDING = Piecewise("extreme", by_line=True), Stepped("rounding")
_ARG_MAX = IndexChoice("arg-max", default_axis=None)
_POOLS = " ".join(
    f"{kind}max_pool{axes}d{form}"
    for kind in ("", "adaptive_")
    for axes in (1, 2, 3)
    for form in ("", "_with_indices")
)
_BRANCHES: dict[Any, Branch] = {
    **_each("relu", Kinked("ReLU")),
    **_each("leaky_relu prelu selu", Kinked("leaky ReLU")),
    **_each("abs absolute __abs__", Kinked("abs")),
    **_each("hardswish hardsigmoid", Kinked("hard swish", kinks=lambda _call: [-3, 3])),
    F.relu6: Kinked("ReLU6", kinks=lambda _call: [0, 6]),
    **_each(
        "hardtanh",
        Kinked(
            "ReLU6", kinks=lambda c: [c.argument(1, "min_val", -1), c.argument(2, "max_val", 1)]
        ),
    ),
    F.l1_loss: Piecewise("L1 loss"),
    **_each(_POOLS, Piecewise("max-pool")),
    **_each("clamp clip clamp_min clamp_max softshrink", Piecewise("clamp", by_line=True)),
    **_each("maximum minimum fmax fmin amax amin scatter_reduce index_reduce", _EXTREME),
    **_each(
        "margin_ranking_loss hinge_embedding_loss cosine_embedding_loss triplet_margin_loss "
        "multi_margin_loss multilabel_margin_loss",
        Piecewise("hinge", by_line=True),
    ),
    F.grid_sample: Piecewise("sampling", by_line=True),
    **_each("topk", IndexChoice("top-k", axis_at=2)),
    **_each("kthvalue", IndexChoice("order", by_line=True, axis_at=2)),
    **_each("sort argsort", IndexChoice("order", by_line=True)),
    **_each("argmax argmin max min median", _ARG_MAX),
    **_each(
        "gt ge lt le eq ne greater less greater_equal less_equal "
        "__gt__ __ge__ __lt__ __le__ __eq__ __ne__",
        Stepped("comparison"),
    ),
    **_each("round floor ceil trunc fix sign sgn floor_divide __floordiv__", _ROUNDING),
    **dict.fromkeys([Tensor.long, Tensor.int, Tensor.short, Tensor.char, Tensor.byte], _ROUNDING),
    **_each(
        "bucketize searchsorted fake_quantize_per_tensor_affine fake_quantize_per_channel_affine",
        Stepped("grid", is_elementwise=False),
    ),
    torch.fused_moving_avg_obs_fake_quant: Observed("grid", by_line=True),
    # Inside a function that a mode sees as one call.
    torch.ops.aten.max.dim: _ARG_MAX,
}


def branch_of(call: Operation) -> Branch | None:
    branch = _BRANCHES.get(call.func) or _by_arguments(call)
    if branch is None or call.kwargs.get("out") is not None:
        return None
    inputs = branch.inputs(call)
    if not (inputs and all(_is_real(t) and is_dense(t) and t.numel() for t in inputs)):
        return None
    if branch is _ARG_MAX:
        return _arg_max(call)
    if branch is _EXTREME and "_reduce" in call.func.__name__:
        return branch if call.argument(4, "reduce") in ("amax", "amin") else None
    return None if isinstance(branch, IndexChoice) and not call.input.dim() else branch


def _by_arguments(call: Operation) -> Branch | None:
    if call.func in (Tensor.to, Tensor.type):
        asked = [v for v in (*call.args, *call.kwargs.values()) if isinstance(v, torch.dtype)]
        is_fine = not asked or asked[0].is_complex or asked[0].is_floating_point
        return _ROUNDING if not is_fine or (asked and asked[0].itemsize == 1) else None
    if call.kwargs.get("rounding_mode"):
        return _ROUNDING
    is_operator = isinstance(call.func, OpOverloadPacket)
    return (
        Stepped("NMS", is_elementwise=False)
        if is_operator and call.func.__name__ == "nms"
        else None
    )


def _arg_max(call: Operation) -> Branch | None:
    axis, last = _ARG_MAX.axis(call), call.input.dim() - 1
    if not isinstance(axis, int) and not call.func.__name__.startswith("arg"):
        return _EXTREME  # of all values, or of two tensors
    if last < 0:
        return None
    # Along the last axis, as a router picks one expert.
    is_by_row = last > 0 and axis in (-1, last)
    return _ARG_MAX if is_by_row else IndexChoice("arg-max", by_line=True, default_axis=None)
