"""A result beside the truth: its size of error, its wildest element, and its bias."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from kit.replay.operators import numbers
from kit.replay.operators.arrays import frexp, np
from kit.replay.operators.numbers import Array
from kit.results import Finding, share_of_limit

_CHUNK = 1 << 15  # stays in the processor's cache
_CHANCE = 3  # spreads, each of which is over twice an honest error's standard deviation
_SLOPE, _FEWEST_FOR_SLOPE = 4e-4, 2048
_FEWEST_DIGITS = 48  # different ones, among which a wrong scale cannot look like truncation


@dataclass(frozen=True)
class Reading:
    measure: str
    measured: float
    limit: float
    sentence: str  # with a place for `measured`
    result: str = ""  # the name of the tensor

    @property
    def share(self) -> float:
        return share_of_limit(Finding("", self.measured, self.limit))

    @property
    def text(self) -> str:
        return self.sentence.format(self.measured)


RIGHT = Reading("exact", 0, 0, "It is exact.")


@dataclass(frozen=True)
class Rule:
    """The limits for one kind of operator.

    `size` and `wild` count spreads, and `bias` counts roundings.
    """

    size: float
    wild: float
    bias: float
    keeps_nan: bool = False  # a loss scaler relies on that


def exactness(got: Array, true: Array, dtype: torch.dtype) -> Reading:
    """Judge a result that must equal the truth, once that is rounded to the type."""
    wrong = np.flatnonzero(got != true)
    if len(wrong) and (dtype.is_floating_point or dtype.is_complex):
        got, true = got[wrong], true[wrong]
        # PyTorch itself takes a float64 to a short type by way of float32.
        right = got == numbers.rounded(true.astype(np.float32), dtype)
        if not right.all():
            right |= (got == numbers.rounded(true, dtype)) | (np.isnan(got) & np.isnan(true))
            right |= (got == 0) & (np.abs(true) <= numbers.underflow(dtype))
        wrong = wrong[~right]
    if not len(wrong):
        return RIGHT
    sentence = "{:.0f} element(s) are not the exact result, correctly rounded."
    return Reading("exact", len(wrong), 0, sentence)


def closeness(
    got: Array,
    true: Array,
    spread: Array | None,
    dtype: torch.dtype,
    unit: float,
    rule: Rule,
    drift: Array | None = None,
    enough: float = math.inf,  # a share of the limit beyond which the caller needs no more
) -> list[Reading]:
    """Judge a result by its wildest element, its size of error and its bias.

    Each error, less its drift, counts in its own spread: small elements weigh as large ones.
    """
    count, squares, along, weight, wildest = 0, 0.0, 0.0, 0.0, 0.0
    floor = numbers.underflow(dtype)
    for start in range(0, len(true), _CHUNK):
        part = slice(start, start + _CHUNK)
        wanted = np.asarray(true[part], np.float64)
        error = got[part] - wanted
        if not math.isfinite(error.sum()):
            if rule.keeps_nan and (lost := np.isnan(wanted) & np.isfinite(got[part])).any():
                sentence = "{:.0f} element(s) are finite, where the true ones are NaN."
                return [Reading("nan", int(lost.sum()), 0, sentence)]
            error, wanted = _beyond_range(got[part], wanted, dtype)
        if drift is not None:
            error -= error.clip(-drift[part], drift[part])
        room = np.abs(wanted)
        room *= unit
        room += floor
        if spread is not None:
            np.fmax(room, spread[part], out=room)
        error /= room
        size = np.divide(wanted, room, out=room)
        size[np.abs(wanted) < floor / unit] = 0  # near underflow, honest rounding leans one way
        count += int(max(np.count_nonzero(wanted), np.count_nonzero(error)))
        # Not `dot`, whose threads would spin beside torch's.
        squares += float(np.einsum("i,i", error, error))
        along += float(np.einsum("i,i", error, size))
        weight += float(np.einsum("i,i", size, size))
        largest = np.abs(error, out=error).max()
        if not largest <= wildest:
            wildest = float(np.nan_to_num(largest, nan=math.inf, posinf=math.inf))
        if wildest / rule.wild > enough:
            break
    if not wildest:
        return [RIGHT]
    if math.isinf(wildest):
        sentence = "An element is not finite, where the true one is."
        return [Reading("wild", math.inf, rule.wild, sentence)]
    few = (rule.wild - rule.size) / math.sqrt(count)
    readings = [
        Reading("wild", wildest, rule.wild, "One element is off by {:.3g} roundings."),
        Reading(
            "size", math.sqrt(squares / count), rule.size + few,
            "Its elements are off by {:.3g} roundings, as a root mean square.",
        ),
    ]  # fmt: skip
    if weight > 1:
        limit = rule.bias * unit + _CHANCE / math.sqrt(weight)
        sentence = f"It is too {'large' if along > 0 else 'small'} by a share of {{:.3g}}."
        readings.append(Reading("bias", abs(along) / weight, limit, sentence))
        if unit > 1e-4 and along / weight < -unit / 4:
            readings += _truncation(got[:_CHUNK], true[:_CHUNK], dtype)
    return readings


def slope(got: Array, true: Array, dtype: torch.dtype, terms: int) -> list[Reading]:
    """Judge a 16-bit product's error along its correctly rounded result.

    That shows a factor of a quarter of one rounding, given results that are many and unlike.
    """
    got, true = got[:_CHUNK], true[:_CHUNK]
    exact = numbers.rounded(true, dtype)
    if len(true) < _FEWEST_FOR_SLOPE or not math.isfinite((exact + got).sum()):
        return []
    if len(np.unique(exact)) < _FEWEST_FOR_SLOPE / 4:  # equal ones would round alike
        return []
    scale = (
        np.abs(true) + float(np.abs(true).mean()) + numbers.underflow(dtype) / numbers.unit(dtype)
    )
    weight = float(((true / scale) ** 2).sum())
    found = float(((got - exact) * true / scale**2).sum()) / weight
    # A float32 accumulator may truncate, and a split product may round twice.
    limit = (
        _SLOPE
        + terms * numbers.unit(torch.float32) / 8
        + _CHANCE * numbers.unit(dtype) / math.sqrt(weight)
    )
    sentence = f"It is too {'large' if found > 0 else 'small'} by a share of {{:.3g}}."
    return [Reading("bias", abs(found), limit, sentence)]


def _beyond_range(got: Array, true: Array, dtype: torch.dtype) -> tuple[Array, Array]:
    """Return the error and the truth where some are not finite.

    Infinity is the number after the largest. Where the truth is NaN, no value is asked.
    """
    edge = float(torch.finfo(dtype).max)
    unasked = np.isnan(true) | (np.isinf(true) & np.isnan(got))
    true = np.where(unasked, 0, true.clip(-edge, edge))
    error = np.where(unasked, 0, got.astype(np.float64).clip(-edge, edge) - true)
    return error, true


def _truncation(got: Array, true: Array, dtype: torch.dtype) -> list[Reading]:
    """Detect a kernel that cuts digits off.

    Its bias is under one rounding, as a rounded constant's is, so it is known by its digits.
    """
    cut = numbers.rounded(true, dtype, np.trunc)
    telling = np.isfinite(true) & (cut != numbers.rounded(true, dtype))
    if len(np.unique(frexp(cut[telling])[0])) < _FEWEST_DIGITS or np.mean(got == cut) < 0.97:
        return []
    sentence = "It cuts digits off: {:.0%} of the elements that should round up are rounded down."
    share = float(np.mean(got[telling] == cut[telling]))
    return [Reading("truncation", share, 0.75, sentence)]
