"""Compare a function's whole result with the CPU's in float64.

Each kernel is judged far more sharply by itself. This sees what that cannot: a back end's own
formula or derivative, which calls no kernel in sight, and a compiler that joins kernels wrongly.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from kit.replay.operators.distributions import largest_gap
from kit.replay.operators.numbers import is_real
from kit.results import Finding, share_of_limit
from kit.workloads.opinfo.samples import ARGUMENTS, HOST, Change, Sample, read
from kit.workloads.opinfo.sweep import BACKWARD, FORWARD

Phases = dict[str, list[Tensor]]
# Entries whose right results differ in order, sign or pivots, or are whatever the memory held.
# A line search may end on any good step: in bf16 the CPU takes 0.12 where float64 takes 0.45.
_SEVERAL_ANSWERS = r"""
    (linalg\.)?(eig|eigvals|qr|lu|lu_factor.*|ldl_factor.*|lstsq)|geqrf|topk|unique|mode
    |.*empty.*|resize.*|.*_lowrank|optim\.LBFGS"""
# After their first result come statistics, which each back end keeps in a form of its own.
_SAVE_FOR_THEMSELVES = r"_?native_.*norm.*|_batch_norm.*|torch\.ops\..*attention.*"
PLACE = "as a whole"
_WHAT = {FORWARD: "Result", ARGUMENTS: "After the call, input", BACKWARD: "The gradient of input"}
_NUDGES = 6  # any one may happen to leave a single sum where it was
_ROOM = 20  # times what rounding does


def has_one_answer(name: str) -> bool:
    return not re.fullmatch(_SEVERAL_ANSWERS, name, re.VERBOSE)


def compared(
    name: str, sample: Sample, got: Phases, unit: float, is_cpu: bool = False
) -> dict[str, Finding]:
    """Return each phase's worst tensor. A phase that the CPU cannot repeat is left out."""
    true, usual = on_cpu(sample, _wide), got if is_cpu else on_cpu(sample)
    nudged, found = list[Phases](), defaultdict[str, list[Finding]](list)
    for phase in got.keys() & true.keys():
        count = 1 if phase == FORWARD and re.fullmatch(_SAVE_FOR_THEMSELVES, name) else None
        for number, truth in enumerate(true[phase][:count]):
            error, limit = _error(got, phase, number, truth), _ROOM * unit
            if error > limit:
                nudged = nudged or [*_nudged_runs(sample, unit)]
                # What is under test cannot vouch for itself.
                others = [one for one in (*nudged, usual) if phase in one and one is not got]
                limit = _ROOM * max([unit, *(_error(one, phase, number, truth) for one in others)])
            how = _other_form(*(one.get(phase, [])[number : number + 1] for one in (got, usual)))
            if how or math.isfinite(limit):
                measured, most = (error, limit) if math.isfinite(error) and not how else (1, 0)
                how = how or _how(error)
                detail = f"{_WHAT[phase]} {number} {how}. The sample is {sample}."
                finding = Finding(PLACE, measured, most, detail=detail)
                found[BACKWARD if phase == BACKWARD else FORWARD].append(finding)
    return {phase: max(findings, key=share_of_limit) for phase, findings in found.items()}


def drawn(sample: Sample, got: Phases, unit: float) -> dict[str, Finding]:
    """Compare the distribution of a large random result with the CPU's, by the DKW inequality."""
    ours = got[FORWARD][0]
    true = on_cpu(sample, _wide)[FORWARD][0].to(ours.dtype)
    both = [one.double().flatten().sort().values for one in (ours, true)]
    ranks = [torch.searchsorted(one, torch.cat(both), right=True) / len(one) for one in both]
    gap, limit = float((ranks[0] - ranks[1]).abs().max()), 2 * largest_gap(len(both[0])) + 4 * unit
    detail = f"Its draws are {gap:.3g} from the CPU's, by rank. The sample is {sample}."
    return {FORWARD: Finding(PLACE, gap, limit, detail=detail)}


def lost_gradient(sample: Sample, got: Phases) -> Finding | None:
    """Return a finding if a call that did not raise has no backward pass, where it should."""
    if BACKWARD in got or not sample.trains or BACKWARD not in on_cpu(sample, _wide):
        return None
    detail = f"Its result does not require a gradient, as the CPU's does. The sample is {sample}."
    return Finding(PLACE, 1, 0, detail=detail)


def on_cpu(sample: Sample, change: Change | None = None) -> Phases:
    """Return the phases that the CPU gets through."""
    found = {}
    with suppress(Exception):
        for phase, tensors in sample.phases(HOST, change):
            found[phase] = read(tensors)
    return found


def _other_form(got: list[Tensor], usual: list[Tensor]) -> str:
    """Say how a tensor differs from the CPU's in shape or type. Each list has one, or none."""
    if not got:
        return "is missing"
    forms = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in (*got, *usual)]
    return f"is {forms[0]}, and on the CPU {forms[1]}" if forms[0] != forms[-1] else ""


def _how(error: float) -> str:
    how = f"is off by {error:.3g} of its size" if math.isfinite(error) else "is not finite"
    return f"{how}, though no kernel is wrong alone"


def _nudged_runs(sample: Sample, unit: float) -> Iterator[Phases]:
    """Yield what the CPU gives on inputs that are one rounding away.

    Each nudge is tried both ways, so that a tie or a kink is met from both sides.
    """
    for seed in range(_NUDGES):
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
