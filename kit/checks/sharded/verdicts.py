"""The checks `matches-single` and `clipping`, for a loop whose ranks replayed their steps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kit.checks.judge import judge, not_applicable
from kit.checks.ranks.single import judge_as_single
from kit.replay.limits import WHOLE_GRADIENT
from kit.replay.parity import Parity
from kit.results import Check, Finding, Status


def matches_single(
    parities: Mapping[str, Parity], shares: Sequence[Finding], precision: str
) -> Check:
    """The references take the loop's word for each micro-batch's share, so `shares` judge that."""
    problems = [
        Finding("precision", 1, 0, detail=f"It trained in {p.precision}, not in {precision}.")
        for p in parities.values()
        if p.gradients and p.precision != precision
    ]
    check = judge_as_single(parities, [*shares, *problems[:1]])
    sizes = (f for f in check.findings if f.where.startswith(WHOLE_GRADIENT))
    if scales := [finding.evidence["scale"] or 0 for finding in sizes]:
        scale = max(scales, key=lambda scale: abs(scale - 1))
        check.detail += f" The whole gradient is {scale:.4g} times as long as it should be."
    return check


def clipping(parity: Parity, max_norm: float) -> Check:
    """Clipped by each rank's own norm, or each shard's, the whole gradient has another length."""
    name, sizes = "clipping", [e for e in parity.gradients if e.where == WHOLE_GRADIENT]
    if not (max_norm and sizes):
        return not_applicable(name, "Nothing is clipped across ranks.")
    clipped = [error for error in sizes if math.isclose(error.size, max_norm, rel_tol=1e-4)]
    if not clipped:
        detail = f"No checked gradient was longer than {max_norm:g}. Lower max_norm to check it."
        return Check(name, Status.SKIPPED, detail=detail)
    findings = [
        replace(
            error.finding(f"At step {error.step} {error.remark} as {max_norm:g}."),
            where=f"step {error.step}",
        )
        for error in clipped
    ]
    return judge(name, findings, f"{len(clipped)} whole gradient(s) are clipped to {max_norm:g}.")
