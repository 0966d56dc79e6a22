"""Roundings that lean one way, and so do not cancel over many elements: an element's *drift*."""

from __future__ import annotations

import math
import re

import torch
from torch import Tensor

from kit.devices.base import Coarseness
from kit.replay.limits import LIMITS
from kit.replay.operators import allowance, norms, numbers, products
from kit.replay.operators.allowance import ACCUMULATOR
from kit.replay.operators.arrays import np
from kit.replay.operators.calls import Call
from kit.replay.operators.kinds import OpKind, is_attention, kind_of, plain_name
from kit.replay.operators.reference import Results, true_results

# These work out a position in float32, whose rounding grows with the side.
_SAMPLE = r"_?upsample_(linear|bi|tri).*|grid_sampler.*"
_NORMS = ("norm", "linalg_vector_norm", "powsum", "linalg__powsum")
_BY_CHANCE = 0.05  # the share of neighbours that are equal in any tensor of few digits


def drift(call: Call, name: str, true: Results, stated: Coarseness | None) -> Tensor | None:
    """Return what is taken off each error of this result before it is judged."""
    found = _of_kernel(call, name, true, stated)
    if not call.products:
        return found
    return of_short_factors(call, name, true[name]) + (0 if found is None else found)


def of_short_factors(call: Call, name: str, result: Tensor) -> Tensor:
    """Return how far the result moves when its factors are cut off, or rounded, whichever is more.

    Equal factors all move one way, and a cut moves every one towards zero.
    """
    digits, found = LIMITS[str(call.products)].dtype, torch.zeros_like(result)
    for rounds in (False, True):

        def change(argument: str, wide: Tensor, _: Tensor, rounds: bool = rounds) -> Tensor:
            is_factor = products.is_factor(argument, wide)
            return products.cut(wide, digits, rounds) if is_factor else wide

        found = found.maximum((true_results(call, change)[name] - result).abs())
    return found


def _of_kernel(call: Call, name: str, true: Results, stated: Coarseness | None) -> Tensor | None:
    result, plain, kind = true[name], plain_name(call.op), kind_of(call)
    if re.fullmatch(_SAMPLE, plain):
        return _of_positions(call, name, result)
    if kind in (OpKind.SUM, OpKind.SCATTER):
        return _of_like_terms(call, name, result)
    if plain.startswith("_fused_adam") and name in call.operands:
        return _of_betas(call, name.removeprefix("max_"), true)
    if kind is not OpKind.COMPOUND:
        return None
    if plain == "_ctc_loss_backward":
        return _of_alignments(call, result)
    if re.fullmatch(allowance.OF_MATRICES, plain):
        spread = allowance.of_compound(call, {name: result})[name]
        return spread + _of_series(call, result) if plain == "linalg_matrix_exp" else spread
    size = result.abs().maximum(result.abs().square().nanmean().sqrt())
    largest = max((tensor.numel() for tensor in call.tensors), default=1)
    length = largest / min(tensor.numel() for tensor in true.values() if tensor.numel())
    found: Tensor = (length * ACCUMULATOR) ** 1.5 / 8 * size  # a long sum drops its smallest terms
    if re.search("(batch|group)_norm", plain) and call.tensors[0].stride(1) == 1:
        # With channels last, each has one running sum, and group norm one of squares too.
        lost = math.sqrt(length) * _squared_offset(true) if plain == "native_group_norm" else 0
        found = (length / 4 + lost) * ACCUMULATOR * size
    if plain in _NORMS:
        return found.maximum(norms.of_vector(call, name, result))
    if re.fullmatch(norms.LAYERS, plain):
        sums_in = call.dtype if stated and stated.accumulates else torch.float32
        return found.maximum(norms.of_layer(call, name, true, sums_in))
    if is_attention(call.op):  # padding gives it equal rows to average
        values = call.argument("value")
        return found + _repetition(values) * values.shape[-2] * ACCUMULATOR / 4 * size
    if "avg_pool" in plain:
        window = max(length, math.prod(call.argument("kernel_size") or ()))
        return found + _repetition(call.tensors[0]) * window * ACCUMULATOR / 4 * size
    return found


def _of_positions(call: Call, name: str, result: Tensor) -> Tensor:
    """Return the drift of an operator that works out positions.

    A grid's point on the border of two pixels falls in either, and its gradient jumps there.
    """
    sides = (side for t in (*call.tensors, result) for side in t.shape[2:])
    found: Tensor = 2 * max(sides) * ACCUMULATOR * result.abs().max().expand(result.shape)
    for step in (-allowance.FINE_UNIT, allowance.FINE_UNIT) if "grid" in call.operands else ():

        def change(argument: str, wide: Tensor, _: Tensor, by: float = step) -> Tensor:
            return wide + by if argument == "grid" else wide

        found = found.maximum((true_results(call, change)[name] - result).abs())
    return found


def _of_like_terms(call: Call, name: str, result: Tensor) -> Tensor:
    """Return the drift of a sum whose terms are alike, and so round alike.

    Where their signs differ, few count as alike. But runs of equal terms, as a pool or padding
    makes them, may cancel only after each has leant.
    """
    found = _if_alike(call, name, result.abs())
    repeated = 1 if _is_bags_gradient(call) else math.prod(map(_repetition, _factors(call, name)))
    if repeated < _BY_CHANCE:
        return found
    sizes = true_results(call, lambda _, t, __: t.abs().to(t.dtype) if numbers.is_real(t) else t)
    return found.maximum(repeated * _if_alike(call, name, sizes[name].abs()))


def _if_alike(call: Call, name: str, size: Tensor) -> Tensor:
    length = max(allowance.lengths_of(call)[name], 1)
    alike = size.square().div_(allowance.squares_of(call)[name].abs()).nan_to_num_()
    is_mean = plain_name(call.op) == "mean" or call.argument("reduce") == "mean"
    if _is_bags_gradient(call):
        alike.fill_(length)
    alike = alike.mul_(length if is_mean else 1).clamp_(max=length)
    if kind_of(call) is OpKind.SCATTER:  # in the result's own type, where the first term is exact
        return (alike - 1).clamp(min=0) * numbers.unit(call.results[name].dtype) / 4 * size
    return alike.mul_(ACCUMULATOR / 4).mul_(size)


def _is_bags_gradient(call: Call) -> bool:
    """Return whether it is an embedding bag's gradient, whose words all get the same term."""
    return bool(re.fullmatch("_embedding_bag.*backward", plain_name(call.op)))


def _factors(call: Call, name: str) -> list[Tensor]:
    """Return the tensors whose products are the terms of this result."""
    given = {n: o.before for n, o in call.operands.items() if numbers.is_real(o.before)}
    if "convolution_backward" in plain_name(call.op):
        others = {"result 0": ["weight"], "result 1": ["input"]}.get(name, [])
        return [given[n] for n in ("grad_output", *others)]
    is_product = plain_name(call.op) in ("mm", "bmm", "mv", "dot", "matmul")
    added = ("bias", "out") if is_product else ("self", "bias", "out")
    return [t for n, t in given.items() if n not in added] or list(given.values())


def _repetition(tensor: Tensor) -> float:
    """Return the largest share, along any axis, of nonzero elements that equal the one before."""
    values, most = numbers.array(tensor), 0
    for axis in range(values.ndim):
        line = np.moveaxis(values, axis, 0)
        most = max(most, int(np.count_nonzero((line[1:] == line[:-1]) & (line[1:] != 0))))
    return most / max(int(np.count_nonzero(values)), 1)


def _of_series(call: Call, result: Tensor) -> Tensor:
    """Return the drift of a matrix's exponential.

    It is a series of rounded constants, squared as often as the matrix is large.
    """
    length = torch.linalg.matrix_norm(numbers.widened(call.tensors[0]), 1, keepdim=True)
    found: Tensor = 16 * ACCUMULATOR * length.clamp(min=1) * result.abs()
    return found


def _of_betas(call: Call, name: str, true: Results) -> Tensor:
    """Return the drift of fused Adam, whose 1 - beta has few digits left in float32."""
    change = (true[name] - numbers.widened(call.operands[name].before)).abs()
    share: float = sum(ACCUMULATOR / (1 - call.argument(beta)) for beta in ("beta1", "beta2"))
    return change * share


def _of_alignments(call: Call, result: Tensor) -> Tensor:
    """Return the drift of CTC's gradient.

    Each frame of CTC rounds a logarithm as large as the loss, which scales a label's chance.
    """
    gradient, logs, loss = (
        numbers.widened(call.argument(name)) for name in ("grad", "log_probs", "neg_log_likelihood")
    )
    chances = (logs.exp() * gradient[:, None] - result).abs()
    return chances * loss.abs()[:, None] * math.sqrt(len(logs)) * ACCUMULATOR


def _squared_offset(true: Results) -> float:
    """Return how much less exact a variance is as a difference of squares, up to 100."""
    return min(float((true["result 1"] * true["result 2"]).square().max()), 100)
