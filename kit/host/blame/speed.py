"""Is one side slower than the other? All tests are one-sided t-tests on logarithms of times."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median, variance

from kit.results import CaseResult

SLOWDOWN = 1.10
CONFIDENCE = 0.99
LEAST_RUNS, MOST_RUNS = 3, 8
MOST_TURNS = 16  # enough to show 30% where runs differ by 15%
_BLOCKS = 5
_DRIFT = 0.025  # between two runs on a quiet machine, which no spread within a run shows
_FLOOR = 0.01  # a few runs may agree by luck

Measure = Callable[[int], float]  # a side's step time in its nth run


@dataclass(frozen=True)
class Estimate:
    ratio: float  # new over old
    error: float = math.inf  # the standard error of its logarithm
    freedom: int = 1
    runs: int = 0

    @property
    def slower(self) -> bool:
        return self.ratio >= SLOWDOWN and self._bound(-1, CONFIDENCE) > 1

    @property
    def faster(self) -> bool:
        return self.ratio <= 1 / SLOWDOWN and self._bound(1, CONFIDENCE) < 1

    @property
    def rules_out_slowdown(self) -> bool:
        return self.ratio < SLOWDOWN and self._bound(1, 0.9) < SLOWDOWN

    def _bound(self, sign: int, confidence: float) -> float:
        from scipy.stats import t  # slow to import

        return self.ratio * math.exp(min(100, sign * t.ppf(confidence, self.freedom) * self.error))


def steady_steps(case: CaseResult) -> list[float]:
    steps = case.timing.step_seconds[case.timing.warmup_steps :] if case.timing else []
    return [seconds for seconds in steps if seconds and 0 < seconds < math.inf]


def step_time(case: CaseResult) -> float | None:
    return median(steps) if (steps := steady_steps(case)) else None


def from_steps(old: Sequence[float], new: Sequence[float]) -> Estimate:
    """From one run of each. Neighbouring steps are alike, so a stretch counts as one sample."""
    blocks = min(_BLOCKS, len(old), len(new))
    if blocks < 3:
        return Estimate(median(new) / median(old))

    def samples(steps: Sequence[float]) -> list[float]:
        edges = [len(steps) * block // blocks for block in range(blocks + 1)]
        return [math.log(median(steps[start:end])) for start, end in pairwise(edges)]

    before, after = samples(old), samples(new)
    error = math.sqrt((variance(before) + variance(after)) / blocks + _DRIFT**2)
    return Estimate(math.exp(fmean(after) - fmean(before)), error, 2 * blocks - 2)


def in_turns(old: Measure, new: Measure) -> Estimate:
    """Runs the two sides in turns, so that drift cancels, until the answer is clear."""
    ratios: list[float] = []
    for run in range(MOST_TURNS):
        if run % 2:
            ratios.append(math.log(new(run) / old(run)))
        else:
            ratios.append(-math.log(old(run) / new(run)))
        estimate = _estimate(ratios, 1 / len(ratios))
        if run + 1 >= LEAST_RUNS and (estimate.slower or estimate.rules_out_slowdown):
            break
    return estimate


def against_record(old: float, new: Measure) -> Estimate:
    """Where only the new side can run again. The old time is as uncertain as any one run."""
    ratios: list[float] = []
    for run in range(MOST_RUNS):
        ratios.append(math.log(new(run) / old))
        estimate = _estimate(ratios, 1 + 1 / len(ratios))
        if estimate.ratio < SLOWDOWN or (run + 1 >= LEAST_RUNS and estimate.slower):
            break
    return estimate


def _estimate(ratios: list[float], share_of_variance: float) -> Estimate:
    ratio, runs = math.exp(fmean(ratios)), len(ratios)
    if runs < 2:
        return Estimate(ratio, runs=runs)
    error = math.sqrt(max(variance(ratios), _FLOOR**2) * share_of_variance)
    return Estimate(ratio, error, runs - 1, runs)
