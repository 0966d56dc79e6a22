"""The check `resume`: resuming inside the second epoch equals never stopping."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from kit.checks.judge import judge, share_of_limit
from kit.checks.trainer.arguments import SCHEDULE, WORKERS
from kit.checks.trainer.experiment import Experiment
from kit.checks.trainer.guard import independent
from kit.checks.trainer.plain import size, weighted_sum
from kit.checks.trainer.rates import SHARES
from kit.checks.trainer.rows import FULL_WINDOW, InOrder
from kit.checks.trainer.watching import CheckpointWatcher, Run
from kit.errors import KitError
from kit.replay import limits, state, update_limits
from kit.replay.state import Tensors
from kit.results import Check, Finding

# The Trainer's own optimizer, schedule and clipping, since their state must survive too.
_SETTINGS = {
    "num_train_epochs": 2,
    "max_steps": -1,
    "gradient_accumulation_steps": FULL_WINDOW,
    "learning_rate": 1e-3,
    # At the usual 1e-8, Adam turns the rounding in a gradient that is truly zero into whole steps.
    "adam_epsilon": 1e-4,
}


class _Unbroken:
    """Two epochs without a stop, which leave a checkpoint one step into the second."""

    def __init__(
        self, experiment: Experiment, folders: ExitStack, rows: Any, dropout: bool
    ) -> None:
        self.experiment, self.rows, self.dropout = experiment, rows, dropout
        self.saved_at = experiment.epoch.full_windows + 1
        self.folder = folders.enter_context(experiment.folder())
        self.run = self._train(None, {}, 0)
        if max(self.run.batches_by_step, default=0) <= self.saved_at:
            raise KitError(f"Two epochs ended by step {self.saved_at}: nothing is left to resume.")

    def resumed(self, syncs: int = 0) -> Run:
        checkpoint = str(Path(self.folder, f"checkpoint-{self.saved_at}"))
        return self._train(checkpoint, self.run.saved_weights, syncs)

    def _train(self, checkpoint: str | None, saved: Tensors, syncs: int) -> Run:
        experiment = self.experiment
        model = experiment.new_model(self.dropout)
        watcher = CheckpointWatcher(
            model, experiment.device, experiment.team, self.saved_at, saved, syncs
        )
        # A schedule that follows a metric refuses a run that evaluates nothing.
        kind = experiment.arguments.given.get("lr_scheduler_type", "linear")
        left_out = [SCHEDULE] * (kind not in SHARES) + [WORKERS] * isinstance(self.rows, InOrder)
        settings = _SETTINGS | {"output_dir": self.folder}
        given = experiment.real_training(*left_out)
        return experiment.train(watcher, self.rows, settings, given, checkpoint)


@independent("resume")
def resume(experiment: Experiment) -> Check:
    with ExitStack() as folders:
        return _resume(experiment, partial(_Unbroken, experiment, folders))


def _resume(experiment: Experiment, train: Callable[..., _Unbroken]) -> Check:
    epoch = experiment.epoch
    # Full windows only: what becomes of a short one is for other checks to say.
    rows = experiment.rows[: epoch.full_windows * FULL_WINDOW * epoch.width]
    unbroken = train(rows, dropout=True)
    resumed = unbroken.resumed()
    # Take away one cause after another, so that none can hide behind the one before.
    findings = _other_rows(unbroken, resumed)
    if findings:
        one_batch_repeated = InOrder(rows[: epoch.batch_size], len(rows))
        unbroken = train(one_batch_repeated, dropout=True)
        resumed = unbroken.resumed()
    findings += _misloaded(unbroken, resumed)
    weights = _weights(unbroken, resumed)
    if not _agree(weights):
        worst = max(weights, key=share_of_limit)
        steady = train(unbroken.rows, dropout=False)
        weights = _weights(steady, steady.resumed())
        if _agree(weights):
            findings.append(_other_dropout(unbroken, worst))
    detail = f"Resumed after step {unbroken.saved_at}, it reached the same rows and weights."
    return judge("resume", findings + weights, detail)


def _agree(findings: list[Finding]) -> bool:
    return all(share_of_limit(finding) <= 1 for finding in findings)


def _misloaded(unbroken: _Unbroken, resumed: Run) -> list[Finding]:
    initial, findings = state.weights(unbroken.experiment.initial_model), []
    for name, loaded in resumed.misloaded_weights.items():
        is_initial = loaded.equal(initial[name].detach())
        detail = f"The resumed run starts with another {name} than was saved"
        detail += ": the one that the model was made with." if is_initial else "."
        evidence: dict[str, float | None] = {"left_as_made": float(is_initial)}
        findings.append(Finding(f"{name}: not restored", 1, 0, evidence, detail=detail))
    return findings


def _other_dropout(unbroken: _Unbroken, worst: Finding) -> Finding:
    detail = "The resumed run drew other random numbers. Without dropout it is right."
    # A loader for a lazy device ends a graph at each micro-batch that it fetches.
    lags = range(1, FULL_WINDOW + 1)
    behind = next((n for n in lags if _agree(_weights(unbroken, unbroken.resumed(n)))), None)
    if behind:
        detail += f" The device's seed was restored {behind} graph(s) behind."
    return Finding("dropout", worst.measured, worst.limit, {"graphs_behind": behind}, detail=detail)


def _other_rows(unbroken: _Unbroken, resumed: Run) -> list[Finding]:
    done = unbroken.run.batches_by_step[unbroken.saved_at]
    due, seen = unbroken.run.batches[done:], resumed.batches
    if seen == due:
        return []
    first_epoch = unbroken.run.epochs[0]
    from_first = _differences(seen, first_epoch[done - len(first_epoch) :])
    wrong = _differences(seen, due)
    detail = f"{len(due)} micro-batches remained, and {wrong} were missing, extra or of other rows."
    if not from_first:
        detail += " The resumed run went on in the first epoch's order."
    evidence: dict[str, float | None] = {"differences_from_first_epoch": from_first}
    return [Finding("order of rows", wrong, 0, evidence, detail=detail)]


def _differences(first: list[Any], second: list[Any]) -> int:
    return abs(len(first) - len(second)) + sum(a != b for a, b in zip(first, second, strict=False))


def _weights(unbroken: _Unbroken, resumed: Run) -> list[Finding]:
    """Each final weight's error, relative to how far it moved after the checkpoint."""
    final = unbroken.run.final_weights
    moved = weighted_sum([final, unbroken.run.saved_weights], [1, -1])
    moving = sum(int(tensor.count_nonzero()) for tensor in moved.values())
    if not moving:
        raise KitError("No weight moved after the checkpoint, so resuming it shows nothing.")
    typical = size(moved) / math.sqrt(moving)
    detail = "The resumed run ended with other weights, given the same rows and no dropout."
    findings = []
    for name, weight in final.items():
        unit = max(limits.norm(moved[name]), typical * math.sqrt(weight.numel() or 1))
        error = limits.distance(resumed.final_weights[name], weight) / unit
        limit = update_limits.UPDATE + update_limits.WEIGHT_ROUNDING * limits.norm(weight) / unit
        findings.append(Finding(name, error, limit, detail=detail))
    return findings
