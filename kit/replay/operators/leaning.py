"""Roundings that lean one way, and so do not cancel over many elements: an element's *drift*."""

from __future__ import annotations

import math
import re

import numpy as np
import torch
from torch import Tensor

from kit.devices.base import Coarseness
from kit.replay.operators import allowance, numbers
from kit.replay.operators.allowance import ACCUMULATOR
from kit.replay.operators.calls import Call
from kit.replay.operators.kinds import Kind, kind_of, plain_name
from kit.replay.operators.reference import Results, true_results

# These work out a position in float32, whose rounding grows with the side.
_SAMPLE = r"_?upsample_(linear|bi|tri).*|grid_sampler.*"
_NORMS = ("norm", "linalg_vector_norm", "powsum", "linalg__powsum")


def drift(call: Call, name: str, true: Results, stated: Coarseness | None) -> Tensor | None:
    """Return what is taken off each error of this result before it is judged."""
    result, plain, kind = true[name], plain_name(call.op), kind_of(call)
    if re.fullmatch(_SAMPLE, plain):
        sides = (side for t in (*call.tensors, result) for side in t.shape[2:])
        return 2 * max(sides) * ACCUMULATOR * result.abs().max().expand(result.shape)
    if kind in (Kind.SUM, Kind.SCATTER):
        return _of_like_terms(call, name, result)
    if plain.startswith("_fused_adam") and name in call.operands:
        return _of_betas(call, name.removeprefix("max_"), true)
    if kind is not Kind.COMPOUND:
        return None
    if plain == "_ctc_loss_backward":
        return _of_alignments(call, result)
    if re.fullmatch(allowance.OF_MATRICES, plain):
        return allowance.of_compound(call, {name: result})[name]
    size = result.abs().maximum(result.abs().square().nanmean().sqrt())
    largest = max((tensor.numel() for tensor in call.tensors), default=1)
    length = largest / min(tensor.numel() for tensor in true.values() if tensor.numel())
    found: Tensor = (length * ACCUMULATOR) ** 1.5 / 8 * size  # a long sum drops its smallest terms
    if re.search("(batch|group)_norm", plain) and call.tensors[0].stride(1) == 1:
        # With channels last, each has one running sum, and group norm one of squares too.
        lost = math.sqrt(length) * _squared_offset(true) if plain == "native_group_norm" else 0
        found = (length / 4 + lost) * ACCUMULATOR * size
    if plain in _NORMS:
        return found.maximum(_lost_in_norm(call, name, result))
    if (terms := _terms_of_gradient(call, name)) is not None:
        lost_here = _lost(terms, call.dtype if stated and stated.accumulates else torch.float32)
        # A thread that begins in the middle meets other roundings, as another channel does.
        usual = lost_here.square().mean().sqrt()
        return found.maximum(lost_here.maximum(usual).view(result.shape))
    return found


def _terms_of_gradient(call: Call, name: str) -> Tensor | None:
    """Return a row for each element of a norm layer's weight or bias: what its gradient adds up."""
    kind = re.fullmatch("native_(layer|batch|group)_norm_backward", plain_name(call.op))
    if not kind or name == "result 0":
        return None
    terms = numbers.widened(call.argument("grad_out"))
    if kind[1] != "layer":
        return terms.transpose(0, 1).flatten(1) if name == "result 2" else None
    terms = terms.view(-1, math.prod(call.argument("normalized_shape")))
    if name == "result 1":
        inputs, mean, rstd = (
            numbers.widened(call.argument(n)).view(len(terms), -1)
            for n in ("input", "mean", "rstd")
        )
        terms = terms * (inputs - mean) * rstd
    return terms.T


def _lost(terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Return how far a running sum in this type strays along each row, and half as much again.

    Terms far below the sum are dropped, and equal ones, as after a pool, all round the same way.
    """
    exact = terms.numpy()
    sums = exact.astype(np.float32)
    if dtype.itemsize >= 4:
        sums = sums.cumsum(1)
    else:
        for at in range(1, sums.shape[1]):
            sums[:, at] = numbers.rounded(sums[:, at - 1] + sums[:, at], dtype)
    return 1.5 * torch.from_numpy(np.abs(sums - exact.cumsum(1)).max(1))


def _of_like_terms(call: Call, name: str, result: Tensor) -> Tensor:
    """Terms that are alike round alike. Where their signs differ, few count as alike."""
    if re.fullmatch("_embedding_bag.*backward", plain_name(call.op)):
        # A bag repeats its gradient for each of its words, though the bags may cancel each other.
        result = true_results(
            call, lambda _, wide, __: wide.abs() if numbers.is_real(wide) else wide
        )[name]
    length, size = max(allowance.lengths_of(call)[name], 1), result.abs()
    alike = size.square().div_(allowance.squares_of(call)[name].abs()).nan_to_num_()
    is_mean = plain_name(call.op) == "mean" or call.argument("reduce") == "mean"
    alike = alike.mul_(length if is_mean else 1).clamp_(max=length)
    if kind_of(call) is Kind.SCATTER:  # in the result's own type, where the first term is exact
        return (alike - 1).clamp(min=0) * numbers.unit(call.results[name].dtype) / 4 * size
    found = alike.mul_(ACCUMULATOR / 4).mul_(size)
    if plain_name(call.op).startswith("convolution_backward") and name == "result 2":
        # After a pool each image's terms are alike, though the images may cancel each other.
        terms = numbers.widened(call.tensors[0]).transpose(0, 1).flatten(1)
        return found.maximum(terms.cumsum(1).abs().sum(1) * ACCUMULATOR / 2)
    return found


def _of_betas(call: Call, name: str, true: Results) -> Tensor:
    """In float32, Adam's 1 - beta and its bias corrections have few digits left."""
    change = (true[name] - numbers.widened(call.operands[name].before)).abs()
    share: float = sum(ACCUMULATOR / (1 - call.argument(beta)) for beta in ("beta1", "beta2"))
    return change * share


def _of_alignments(call: Call, result: Tensor) -> Tensor:
    """Each frame of CTC rounds a logarithm as large as the loss, which scales a label's chance."""
    gradient, logs, loss = (
        numbers.widened(call.argument(name)) for name in ("grad", "log_probs", "neg_log_likelihood")
    )
    chances = (logs.exp() * gradient[:, None] - result).abs()
    return chances * loss.abs()[:, None] * math.sqrt(len(logs)) * ACCUMULATOR


def _lost_in_norm(call: Call, name: str, result: Tensor) -> Tensor:
    """Return what one running float32 sum of its terms loses, if the largest come first."""
    power = next((p for n in ("ord", "p") if (p := call.argument(n)) is not None), 2)
    inputs = numbers.widened(call.operands["self" + "".join(name.partition("[")[1:])].before)
    if not 0 < power < math.inf or inputs.numel() <= result.numel():
        return torch.zeros_like(result)
    axes = call.argument("dim") or list(range(inputs.dim()))
    rows = inputs.movedim(axes, list(range(-len(axes), 0))).reshape(result.numel(), -1)
    terms = rows.abs().pow(power).sort(descending=True).values
    share = _lost(terms, torch.float32) / terms.sum(1)
    root = 1 if "powsum" in plain_name(call.op) else power
    return share.view(result.shape).nan_to_num(0, 0) / root * result.abs()


def _squared_offset(true: Results) -> float:
    """By this factor a variance is less exact as a difference of squares. Past 100 that harms."""
    return min(float((true["result 1"] * true["result 2"]).square().max()), 100)
