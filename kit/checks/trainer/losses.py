"""The checks `finite` and `logged-loss`: is the logged number the loss of the rows trained on?"""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

import torch

from kit.checks.judge import count_problems, judge, non_finite, share_of_limit
from kit.checks.trainer.experiment import Experiment, Step
from kit.checks.trainer.guard import independent
from kit.checks.trainer.plain import dot
from kit.checks.trainer.watching import Run
from kit.replay.state import Tensors
from kit.results import Check, Finding

_LOG_ROUNDING = 5e-5  # older releases log four decimals


@independent("logged-loss")
def logged_loss(experiment: Experiment) -> Check:
    full = experiment.full_steps
    runs = [
        ("one batch", full, experiment.single, 1),
        ("accumulated", full, experiment.accumulated, 1),
        ("short window", experiment.short_steps, experiment.shortened, 1),
        ("logged every 2 steps", full, experiment.take_steps(full, logging_steps=2), 2),
    ]
    findings: list[Finding] = []
    inherited = []
    for label, steps, run, interval in runs:
        # A run that lost a step has no true losses to compare with, and fails another check.
        if len(run.updates) != len(steps):
            continue
        compared = list(_compare(label, steps, run, interval, [s.truth.loss for s in steps]))
        if not _agree(compared):
            descended = list(map(_descended_loss, steps, run.updates))
            faithful = list(_compare(label, steps, run, interval, descended))
            if _agree(faithful):
                inherited.append(max(compared, key=share_of_limit).detail)
                compared = faithful
        findings += compared
    detail = "Each logged loss, and the closing train_loss, is the true loss."
    if inherited:
        detail = (
            "The log shows the loss that the Trainer descended, which is wrong by a fault that "
            f"the checks of the updates report. {inherited[0]}"
        )
    return judge("logged-loss", findings, detail)


def _agree(findings: list[Finding]) -> bool:
    return all(share_of_limit(finding) <= 1 for finding in findings)


def _compare(
    label: str, steps: list[Step], run: Run, interval: int, losses: list[float]
) -> Iterator[Finding]:
    allowed = steps[0].truth.allowed
    noise = max(step.truth.loss_noise for step in steps)
    logs = [
        (f"step {end}", run.losses.get(end), fmean(losses[end - interval : end]))
        for end in range(interval, len(steps) + 1, interval)
    ]
    for place, logged, true in [*logs, ("train_loss", run.mean_loss, fmean(losses))]:
        unit = abs(true) or 1.0
        limit = (_LOG_ROUNDING + allowed.noise * noise) / unit + allowed.values
        where = f"{label}: {place}"
        if logged is None:
            yield Finding(where, None, limit, detail="No loss was logged.")
        else:
            detail = f"It logged {logged:.4f} where the loss was {true:.4f} ({where})."
            yield Finding(
                where, abs(logged - true) / unit, limit, {"scale": logged / unit}, detail=detail
            )


def _descended_loss(step: Step, update: Tensors) -> float:
    """The loss whose gradient this update is, as a weighted sum of the micro-batches' losses."""
    if step.truth.matches(update, step.truth.update):
        return step.truth.loss
    parts = step.micro_steps()
    products = [[dot(a.update, b.update) for b in parts] for a in parts]
    shares = [dot(part.update, update) for part in parts]
    weights = torch.tensor(products, dtype=torch.float64).pinverse() @ torch.tensor(shares).double()
    return sum(weight * part.loss for weight, part in zip(weights.tolist(), parts, strict=True))


@independent("finite")
def finite(experiment: Experiment) -> Check:
    """Judge every loss that the Trainer has logged so far, so ask for it after the others."""
    experiment.single  # noqa: B018
    losses = {
        f"run {number}: loss at step {step}": loss
        for number, logged in enumerate(experiment.logged, 1)
        for step, loss in logged.items()
    }
    if not losses:
        return judge("finite", [], "")
    detail = f"All {len(losses)} losses of {len(experiment.logged)} runs are finite."
    return count_problems("finite", non_finite(losses), detail)
