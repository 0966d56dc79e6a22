"""Random operators, whose results are judged by their distribution."""

from __future__ import annotations

import math

import torch

from kit.replay.operators import measures, numbers
from kit.replay.operators.arrays import as_array, as_tensor, generator, np
from kit.replay.operators.calls import Call, NotComparedError
from kit.replay.operators.kinds import plain_name
from kit.replay.operators.measures import Reading
from kit.replay.operators.numbers import Array

_SURPRISE = math.log(2e10)  # fair draws pass each test but once in 10^10
_MOST = 1 << 18  # draws that are sorted


def judge_draws(call: Call) -> list[Reading]:
    name = plain_name(call.op).removesuffix("_like").removesuffix("_functional")
    result = next(iter(call.results.values()))
    draws = numbers.flat(result).astype(np.float64)
    if not len(draws):
        return [measures.RIGHT]

    def given(*names: str, default: float) -> Array:
        """Return the first of these arguments that the call has, for each draw."""
        value = next((v for n in names if (v := call.argument(n)) is not None), default)
        values = numbers.array(value) if isinstance(value, torch.Tensor) else value
        return np.broadcast_to(values, result.shape).astype(np.float64).ravel()

    # A short type has few numbers to draw from.
    grain = 4 * numbers.unit(result.dtype) if result.is_floating_point() else 0
    if result.is_complex():
        name = ""
    match name:
        case "bernoulli":
            is_rate = call.op._overloadname in ("default", "out")
            return _coins(draws, given("self" if is_rate else "p", default=0.5), grain)
        case "native_dropout" if result.is_floating_point():
            return _dropout(call)
        case "rand" | "uniform":
            low, high = given("from", default=0), given("to", default=1)
            if (high > low).all():
                grain *= float((np.maximum(-low, high) / (high - low)).max())
                return _even((draws - low) / (high - low), grain)
        case "randn" | "normal":
            mean, deviation = given("mean", default=0), given("std", default=1)
            if (deviation > 0).all():
                grain *= 1 + float((np.abs(mean) / deviation).max())
                scores = as_tensor((draws - mean) / deviation)
                return _even(as_array(torch.special.ndtr(scores)), grain)
        case "log_normal":
            scores = (np.log(draws) - given("mean", default=1)) / given("std", default=2)
            if result.dtype is not torch.float16:  # whose range is too short for its tails
                return _even(as_array(torch.special.ndtr(as_tensor(scores))), grain)
        case "cauchy":
            median, sigma = given("median", default=0), given("sigma", default=1)
            grain *= 1 + float((np.abs(median) / sigma).max())
            return _even(np.arctan((draws - median) / sigma) / math.pi + 0.5, grain)
        case "geometric":
            misses, within = 1 - given("p", default=0.5), generator().random(len(draws))
            return _even(1 - misses ** (draws - 1) * (1 - (1 - misses) * within), grain)
        case "exponential":
            return _even(-np.expm1(-draws * given("lambd", default=1)), grain)
        case "randint" | "random" if call.argument("high") or call.argument("to"):
            low, high = given("low", "from", default=0), given("high", "to", default=0)
            within = generator().random(len(draws))
            return _even((draws - low + within) / (high - low), grain)
        case "randperm":
            in_order = np.arange(len(draws))
            complete = measures.exactness(np.sort(draws), in_order, result.dtype)
            return [complete, *_even((draws[: len(draws) // 2 + 1] + 0.5) / len(draws), 0)]
    raise NotComparedError("It draws random numbers whose distribution the kit does not know.")


def _dropout(call: Call) -> list[Reading]:
    result, mask = call.results.values()
    kept = numbers.flat(mask).astype(np.float64)
    rate = call.argument("p") if call.argument("train") is not False else 0
    true = numbers.flat(call.tensors[0]) * kept * (1 / (1 - rate) if rate < 1 else 0)
    unit = max(numbers.unit(result.dtype), 2**-22)
    rule = measures.Rule(size=2, wild=4, bias=2)
    return [
        *_coins(kept, np.full(len(kept), 1 - rate), 0),
        *measures.closeness(numbers.flat(result), true, None, result.dtype, unit, rule),
    ]


def _coins(draws: Array, chances: Array, grain: float) -> list[Reading]:
    """Judge draws of 0 or 1 against their chances, by Bernstein's inequality."""
    if others := int(np.count_nonzero((draws != 0) & (draws != 1))):
        return [Reading("distribution", others, 0, "{:.0f} draw(s) are neither 0 nor 1.")]
    variance, third = float((chances * (1 - chances)).sum()), _SURPRISE / 3
    limit = (third + math.sqrt(third**2 + 2 * variance * _SURPRISE)) / len(draws) + grain / 2
    sentence = "The share of ones is {:.3g} from the chance that was asked for."
    return [Reading("distribution", abs(float((draws - chances).mean())), limit, sentence)]


def largest_gap(count: int) -> float:
    """Return how far in rank so many fair draws may be from their distribution."""
    return math.sqrt(_SURPRISE / (2 * count))


def _even(ranks: Array, grain: float) -> list[Reading]:
    """Judge whether `ranks` are uniform from 0 to 1, by the DKW inequality."""
    if outside := int(np.count_nonzero(~((ranks >= -grain) & (ranks <= 1 + grain)))):
        return [Reading("distribution", outside, 0, "{:.0f} draw(s) are out of range.")]
    sample = np.sort(ranks[:: len(ranks) // _MOST + 1])
    gap = float(np.abs(sample - (np.arange(len(sample)) + 0.5) / len(sample)).max())
    limit = largest_gap(len(sample)) + grain
    sentence = "Its draws are {:.3g} from their distribution, by the largest gap in rank."
    return [Reading("distribution", gap, limit, sentence)]
