"""How far honest rounding can move each element of a result: its *spread*.

One rounding of the result is always allowed. This adds what the steps inside an operator cost.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from functools import reduce
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kit.devices.base import Coarseness
from kit.replay.limits import LIMITS
from kit.replay.operators import numbers
from kit.replay.operators.arrays import as_tensor, generator, np
from kit.replay.operators.calls import Call
from kit.replay.operators.kinds import OpKind, is_attention, kind_of, plain_name
from kit.replay.operators.reference import Results, true_results

# No library rounds float32's functions correctly, so its unit here is four roundings.
FINE_UNIT = 4 * numbers.unit(torch.float32)
ACCUMULATOR = numbers.unit(torch.float32)
_MASKED = -1e4  # and below: it stands for minus infinity, and is not moved
# These take a small result as the difference of numbers near their first input, or near 1.
_CANCEL_INPUT = r"gelu|silu|mish|hardswish|.*_backward"
_CANCEL_ONE = (
    r"[cs]?elu|softplus|(hard|log_)?sigmoid(_forward)?|_log_softmax|logsumexp|.*entropy.*"
    r"|logit|mvlgamma"
)
# One direction, the worst conditioned, carries all of their error.
OF_MATRICES = r"linalg_(pinv|matrix_exp|householder_product)|cholesky(_inverse)?|triangular_solve"
_lengths: dict[str, dict[str, float]] = {}
_squared: WeakKeyDictionary[Call, Results] = WeakKeyDictionary()


def unit_of(dtype: torch.dtype) -> float:
    return max(numbers.unit(dtype), FINE_UNIT)


def unit_of_factors(call: Call) -> float:
    """Return the most that a factor of this product may lose, or 0 if it must stay whole."""
    return torch.finfo(LIMITS[call.products].dtype).eps if call.products else 0


def spreads(call: Call, true: Results, stated: Coarseness | None) -> Results:
    real = {n: t for n, t in true.items() if numbers.is_real(t) and t.numel() and n in call.results}
    kind = kind_of(call)
    if kind in (OpKind.SUM, OpKind.SCATTER):
        found = _of_sums(call, real, in_own_type=kind is OpKind.SCATTER)
    elif kind is OpKind.COMPOUND:
        found = of_compound(call, real)
    else:
        found = _of_elementwise(call, real, is_coarse=bool(stated))
    for name, result in real.items():
        # A norm may round the gradients of its float32 weights to its input's type.
        rounds_to = call.dtype if "backward" in plain_name(call.op) else call.results[name].dtype
        found[name] = found[name].maximum(result.abs() * unit_of(rounds_to))
        if stated:
            found[name] *= stated.factor * _growth(call, name, stated)
    return found


def stated_bias(call: Call, name: str, stated: Coarseness | None) -> float:
    """Return the bias, in roundings, that a stated coarseness allows.

    Its constants are rounded too, and a short accumulator drops small terms.
    """
    if not stated:
        return 0
    return max(1.5, _growth(call, name, stated) / 3, stated.factor * stated.leans)


def _growth(call: Call, name: str, stated: Coarseness) -> float:
    if not stated.accumulates or (stated.results and name not in stated.results):
        return 1
    if stated.in_runs_of:
        shape, axes = call.tensors[0].shape, call.argument("dim")
        sides = [shape[axis] for axis in axes] if axes and shape else shape
        return math.sqrt(math.prod(min(side, stated.in_runs_of) for side in sides))
    if kind_of(call) is OpKind.SUM:
        return math.sqrt(max(lengths_of(call)[name], 1))
    return math.sqrt(max(tensor.numel() for tensor in call.tensors) / call.results[name].numel())


def _of_elementwise(call: Call, true: Results, is_coarse: bool) -> Results:
    """Return the spread of an elementwise operator.

    A function of one tensor is computed in float32. One of several may round each term.
    """
    inputs = {_group(name) for name, o in call.operands.items() if numbers.is_real(o.before)}
    inner = unit_of(call.dtype) if is_coarse else FINE_UNIT
    step = unit_of(call.dtype) if len(inputs) > 1 else inner
    found = {name: _cancelled(call, result) * inner for name, result in true.items()}
    for moved in inputs:
        for factor in (1 + step, 1 - step):

            def change(
                name: str, wide: Tensor, _: Tensor, at: str = moved, by: float = factor
            ) -> Tensor:
                return wide * by if _group(name) == at else wide

            other = true_results(call, change)
            found = {n: s.maximum(_distance(other[n], true[n])) for n, s in found.items()}
    return found


def _of_sums(call: Call, true: Results, in_own_type: bool) -> Results:
    """Return the spread of a sum, whose partial sums are about the root of its terms' squares."""
    squares, lengths, found = squares_of(call), lengths_of(call), {}
    for name, result in true.items():
        length = lengths[name]
        root = (squares[name].abs() / (length if plain_name(call.op) == "mean" else 1)).sqrt()
        in_float32 = ACCUMULATOR * (length / 4 + math.sqrt(length)) * root
        short = max(unit_of(call.results[name].dtype), unit_of_factors(call))
        if in_own_type:
            root = root.maximum(result.abs()) * (2 + math.sqrt(length))
        found[name] = (in_float32 + short * root / 2).nan_to_num(math.inf, math.inf)
    return found


def squares_of(call: Call) -> Results:
    """Return the results of the same call on the squares of its terms."""
    if call not in _squared:
        factors = {n: call.arguments[n] ** 2 for n in ("alpha", "beta") if n in call.arguments}
        squared = replace(call, arguments=call.arguments | factors)
        _squared[call] = true_results(squared, lambda _, t, __: _if_real(t, t.conj() * t))
    return _squared[call]


def lengths_of(call: Call) -> dict[str, float]:
    """Return the most terms that an element of each result has."""
    if plain_name(call.op) == "mean":
        return {n: call.tensors[0].numel() / max(t.numel(), 1) for n, t in call.results.items()}
    if call.argument("reduce") == "mean":
        most = int(call.argument("index").flatten().bincount(minlength=1).max())
        return dict.fromkeys(call.results, most + 1)
    key = call.signature()
    if key not in _lengths or kind_of(call) is OpKind.SCATTER:
        plain = {n: v for n, v in call.arguments.items() if n not in ("alpha", "beta")}
        if plain.get("mode") == 1:  # a bag's mean has the terms of its sum
            plain["mode"] = 0
        if plain.get("scale_grad_by_freq"):
            plain["scale_grad_by_freq"] = False
        counts = true_results(
            replace(call, arguments=plain),
            lambda _, wide, __: _if_real(wide, wide.new_ones(()).expand_as(wide).contiguous()),
        )
        _lengths[key] = {n: float(t.abs().max()) for n, t in counts.items() if t.numel()}
    return _lengths[key]


def of_compound(call: Call, true: Results) -> Results:
    """Return how far the result moves when every input moves by one rounding, up or down."""
    step, dice = max(unit_of(call.dtype), unit_of_factors(call)), generator()
    least = numbers.underflow(call.dtype) if call.dtype is torch.float16 else 0

    def change(_: str, wide: Tensor, __: Tensor) -> Tensor:
        if not numbers.is_real(wide):
            return wide
        signs = as_tensor(np.asarray(dice.integers(2, size=wide.shape) * 2.0 - 1))
        moved = wide + signs * (wide.abs() * step).clamp(min=least)
        return moved.where((wide.real > _MASKED) & (wide != 0), wide)

    # A few draws could all leave a lone number where it was.
    is_small = min((t.numel() for t in true.values()), default=0) < 64 and call.elements < 4096
    draws = 8 if is_small or re.fullmatch(OF_MATRICES, plain_name(call.op)) else 2
    others, found = [true_results(call, change) for _ in range(draws)], {}
    largest = max((tensor.numel() for tensor in call.tensors), default=1)
    widest = max((side for tensor in call.tensors for side in tensor.shape), default=1)
    for name, result in true.items():
        moved = reduce(torch.maximum, (_distance(other[name], result) for other in others))
        spread = _beside_neighbours(moved).maximum(_cancelled(call, result) * step)
        if plain_name(call.op) == "_log_softmax_backward_data":  # it is g - g * p, with p near 1
            spread = spread.maximum(numbers.widened(call.tensors[0]).abs() * FINE_UNIT)
        growth = math.sqrt(max(largest / result.numel(), widest)) * ACCUMULATOR / 4
        if is_attention(call.op) and (sums := call.argument("logsumexp")) is not None:
            sums = numbers.widened(sums).nan_to_num(0, 0, 0)  # its rounding moves a row's weights
            growth += ACCUMULATOR * float(sums.where(sums > _MASKED, 0).abs().max())
        found[name] = spread + growth * (spread / step + result.abs())
    return found


def _beside_neighbours(moved: Tensor) -> Tensor:
    """Raise each element's spread to what is usual along its axes: chance leaves some unmoved."""
    squares = moved.square()
    lines = (squares.mean(axis, keepdim=True) for axis in range(moved.dim()))
    return reduce(torch.maximum, lines, squares).sqrt()


def _cancelled(call: Call, result: Tensor) -> Tensor:
    name, size = plain_name(call.op), torch.zeros_like(result.real)
    if name.endswith("_window"):  # a sum of cosines
        return size + 1
    if not call.operands.keys() - {"out"}:  # a range, whose numbers may cross zero
        return size + result.abs().max()
    if name == "gelu_backward":
        gradient, inputs = map(numbers.widened, call.tensors[:2])
        return gradient.abs() * (1 + inputs.clamp(-8, 8).square() / 4)
    if name in ("silu_backward", "mish_backward"):
        # They multiply 1 - sigmoid(x) or the like by x, and so its rounding, until it is zero.
        gradient, inputs = map(numbers.widened, call.tensors[:2])
        return gradient.abs() * (1 + inputs.clamp(0, 17) / 4)
    if name == "glu_backward":  # its sigmoid is rounded before it is taken from 1
        gradient, inputs = map(numbers.widened, call.tensors[:2])
        gated = inputs.chunk(2, call.argument("dim"))[0]
        return (
            torch.cat([torch.zeros_like(gated), gradient * gated], call.argument("dim")).abs() / 4
        )
    if name == "logit" and (least := call.argument("eps")):  # 1 - eps is rounded in float32
        return (
            (numbers.widened(call.tensors[0]) > 1 - least)
            * (ACCUMULATOR / unit_of(call.dtype) / least)
            + size
            + 1
        )
    if _normalizes_single_numbers(call):  # it takes x / sqrt(eps) from itself, in float32
        weight = 1 if (w := call.argument("weight")) is None else float(w.abs().max())
        terms = numbers.widened(call.tensors[0]).abs() * weight / math.sqrt(call.argument("eps"))
        return terms * FINE_UNIT / unit_of(call.dtype) if terms.shape == result.shape else size
    if name == "_euclidean_dist":  # the root of a difference of squares
        squares = 8 * max(float(numbers.widened(t).square().sum(-1).max()) for t in call.tensors)
        return squares / (result + math.sqrt(squares * unit_of(call.dtype)))
    if re.fullmatch(_CANCEL_INPUT, name) and call.tensors[0].shape == result.shape:
        return (
            numbers.widened(call.tensors[0]).abs() if kind_of(call) is OpKind.ELEMENTWISE else size
        )
    return size + 1 if re.fullmatch(_CANCEL_ONE, name) and "backward" not in name else size


def _normalizes_single_numbers(call: Call) -> bool:
    """Return whether each group of a norm is one number.

    No change of the inputs moves such a norm's result, so none shows its rounding.
    """
    is_norm = plain_name(call.op) in ("native_group_norm", "native_layer_norm")
    return is_norm and call.results["result 1"].numel() == call.tensors[0].numel()


def _distance(other: Tensor, true: Tensor) -> Tensor:
    return (other - true).abs().nan_to_num_(0, 0)


def _if_real(tensor: Tensor, other: Tensor) -> Tensor:
    return other if numbers.is_real(tensor) else tensor


def _group(name: str) -> str:
    """Return a tensor's list. Its tensors go to separate results, so they can move together."""
    return name.partition("[")[0]
