"""Compare a function's whole result with the CPU's in float64.

Each kernel is judged far more sharply by itself. This sees what that cannot: a back end's own
formula or derivative, which calls no kernel in sight, and a compiler that joins kernels wrongly.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from kit.replay.operators.numbers import is_real
from kit.results import Finding, share_of_limit
from kit.workloads.opinfo.samples import HOST, Change, Sample, read
from kit.workloads.opinfo.sweep import FORWARD

Phases = dict[str, list[Tensor]]
# Entries whose right results differ in order, sign or pivots, or are whatever the memory held.
_SEVERAL_ANSWERS = r"""
    (linalg\.)?(eig|eigvals|qr|lu|lu_factor.*|ldl_factor.*|lstsq)|geqrf|topk|unique|mode
    |.*empty.*|resize.*|.*_lowrank"""
# After their first result come statistics, which each back end keeps in a form of its own.
_SAVE_FOR_THEMSELVES = r"_?native_.*norm.*|_batch_norm.*|torch\.ops\..*attention.*"
_ROOM = 20  # times what rounding does


def has_one_answer(name: str) -> bool:
    return not re.fullmatch(_SEVERAL_ANSWERS, name, re.VERBOSE)


def compared(name: str, sample: Sample, got: Phases, unit: float) -> dict[str, Finding]:
    """Return each phase's worst tensor. A phase that the CPU cannot repeat is left out."""
    true, others, found = on_cpu(sample, _wide), list[Phases](), dict[str, Finding]()
    for phase in got.keys() & true.keys():
        count = 1 if phase == FORWARD and re.fullmatch(_SAVE_FOR_THEMSELVES, name) else None
        findings = []
        for number, truth in enumerate(true[phase][:count]):
            error, limit = _error(got, phase, number, truth), _ROOM * unit
            if error > limit:
                others = others or [*_right_ones(sample, unit)]
                rounding = [_error(one, phase, number, truth) for one in others if phase in one]
                limit = _ROOM * max(unit, *rounding)
            if math.isfinite(limit):
                what = f"Result {number}" if phase == FORWARD else f"The gradient of input {number}"
                how = _how(got[phase][number : number + 1], truth, error)
                detail = f"{what} {how}, though no kernel is wrong alone. The sample is {sample}."
                measured = (error, limit) if math.isfinite(error) else (1, 0)
                findings.append(Finding("as a whole", *measured, detail=detail))
        if findings:
            found[phase] = max(findings, key=share_of_limit)
    return found


def on_cpu(sample: Sample, change: Change | None = None) -> Phases:
    """Return the phases that the CPU gets through."""
    found = {}
    with suppress(Exception):
        for phase, tensors in sample.phases(HOST, change):
            found[phase] = read(tensors)
    return found


def _how(got: list[Tensor], truth: Tensor, error: float) -> str:
    if not got:
        return "is missing"
    if got[0].shape != truth.shape:
        return f"has the shape {list(got[0].shape)}, and not {list(truth.shape)}"
    return f"is off by {error:.3g} of its size" if math.isfinite(error) else "is not finite"


def _right_ones(sample: Sample, unit: float) -> Iterator[Phases]:
    """Yield what the CPU gives in the same type, and on inputs that are one rounding away.

    Each nudge is tried both ways, so that a tie or a kink is met from both sides.
    """
    yield on_cpu(sample)
    for seed in (0, 1):
        for step in (unit, -unit):
            yield on_cpu(sample, partial(_nudged, step, torch.Generator().manual_seed(seed)))


def _wide(tensor: Tensor) -> Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.to(wide) if is_real(tensor) else tensor


def _nudged(step: float, generator: torch.Generator, tensor: Tensor) -> Tensor:
    if not is_real(tensor) or tensor.layout is not torch.strided:
        return _wide(tensor)
    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64)
    return _wide(tensor) * (1 + step * noise)


def _error(phases: Phases, phase: str, number: int, truth: Tensor) -> float:
    """Return the distance as a share of the truth's length, where the truth is finite."""
    if number >= len(phases[phase]) or phases[phase][number].shape != truth.shape:
        return math.inf
    got, true = (t.to(torch.complex128) for t in (phases[phase][number], truth))
    finite = true.isfinite()
    distance, size = float((got - true)[finite].norm()), float(true[finite].norm())
    return math.inf if math.isnan(distance) else distance / (size or 1)
