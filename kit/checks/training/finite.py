"""The check `finite`."""

from __future__ import annotations

import math

from kit.checks.judge import count_problems, unjudged
from kit.results import Check, Finding
from kit.watcher.evidence import Evidence

_MOST_LOSSES = 20  # after a NaN, every later loss is one


def finite(evidence: Evidence) -> Check:
    """Fail if a loss of any step, or a weight or buffer at the end, is infinite or NaN."""
    losses, counts = evidence.losses, evidence.non_finite
    if not (losses or counts):
        return unjudged("finite", "No loss or weight was seen.")
    origin = f" {evidence.origin}".rstrip() if evidence.has("origin") else ""
    problems = [
        Finding(where, 1, 0, detail=f"It is not finite: {loss}.{origin}")
        for where, loss in losses.items()
        if not math.isfinite(loss)
    ][:_MOST_LOSSES]
    problems += [
        Finding(name, count, 0, detail=f"{count} values are not finite.")
        for name, count in counts.items()
        if count
    ]
    detail = "Every step's loss is finite, and so are the weights and buffers at the end."
    return count_problems("finite", problems, detail)
