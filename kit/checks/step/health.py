"""The checks `finite`, `learns` and `accuracy`: does training as a whole go anywhere?"""

from __future__ import annotations

import math
import statistics

import torch

from kit.checks.judge import count_problems, judge, non_finite
from kit.checks.step.experiment import Experiment
from kit.replay import state
from kit.replay.recording import RETURNED_LOSS, Seen
from kit.results import Check, Finding, Status, share_of_limit

_TINY_LOSS = 1e-6


def finite(experiment: Experiment) -> Check:
    training = experiment.training
    losses = {f"loss at step {n}": loss for n, loss in enumerate(training.steps.losses, 1)}
    losses |= {f"eager loss at step {n}": loss for n, loss in enumerate(training.eager_losses, 1)}
    losses["held-out loss"] = held_out_loss(training.held_out_after)
    losses["held-out loss before training"] = held_out_loss(training.held_out_before)
    problems = non_finite(losses)
    initial, final = state.buffers(experiment.recipe.initial_model), training.final
    for name, tensor in (final.weights | final.buffers).items():
        # A mask may hold infinities from the start.
        was_finite = initial[name].isfinite() if name in initial else True
        if count := int((~tensor.isfinite() & was_finite).sum()):
            problems.append(Finding(name, count, 0, detail=f"{count} values are not finite."))
    return count_problems("finite", problems, "Every loss, weight and buffer is finite.")


def learns(experiment: Experiment, margin: float | None = 0.1, after_steps: int = 0) -> Check:
    """Held-out loss falls by `margin`, a share of its first value.

    A run of fewer than `after_steps` steps that falls short is skipped, not failed. With no margin,
    the losses are only shown. A loss that diverges fails either way.
    """
    before = held_out_loss(experiment.training.held_out_before)
    after = held_out_loss(experiment.training.held_out_after)
    detail = f"Held-out loss went from {before:.4g} to {after:.4g}"
    size = abs(before) or _TINY_LOSS
    ratio = 1 + (after - before) / size
    # A few steps may honestly lift a loss a little, and a small loss several times over.
    diverged = Finding("held-out loss", ratio, min(1.25 + 0.5 / size, 10))
    if share_of_limit(diverged) > 1:
        diverged.limit = diverged.limit if margin is None else 1 - margin
        advice = "If every comparison passes, lower the learning rate."
        return judge("learns", [diverged], f"{detail}: training diverges. {advice}")
    if margin is None:
        detail += "; no margin is known for this recipe."
        return Check("learns", Status.SKIPPED, ratio, detail=detail, applicable=False)
    detail += f"; it must fall by {margin:.0%}."
    check = judge("learns", [Finding("held-out loss", ratio, 1 - margin)], detail)
    return _unless_cut_short(check, experiment, after_steps)


def accuracy(experiment: Experiment, at_least: float | None, after_steps: int = 0) -> Check:
    """A classifier's held-out accuracy. The measurement is the share that it gets wrong."""
    logits = torch.cat(
        [seen.outputs["model: logits"] for seen in experiment.training.held_out_after]
    )
    labels = torch.cat([batch["labels"] for batch in experiment.held_out])
    right = int(((logits.argmax(-1) == labels) & logits.isfinite().all(-1)).sum())
    detail, rate = f"{right} of {len(labels)} held-out rows are right", 1 - right / len(labels)
    if at_least is None:
        detail += "; no accuracy is known for this recipe."
        return Check("accuracy", Status.SKIPPED, rate, detail=detail, applicable=False)
    detail += f"; it must be {at_least:.0%} or more."
    wrong = Finding("held-out error rate", rate, 1 - at_least)
    return _unless_cut_short(judge("accuracy", [wrong], detail), experiment, after_steps)


def held_out_loss(batches: list[Seen]) -> float:
    return statistics.fmean(float(seen.outputs[RETURNED_LOSS]) for seen in batches)


def _unless_cut_short(check: Check, experiment: Experiment, needed: int) -> Check:
    steps = len(experiment.batches) - experiment.training.steps.skipped
    if check.status is Status.FAILED and steps < needed and math.isfinite(check.measured or 0):
        check.status, check.findings = Status.SKIPPED, []
        check.detail += f" That takes {needed} steps, and this run had {steps}."
    return check
