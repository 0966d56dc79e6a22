"""The check `evaluation`: each row counts once, and `eval_loss` is the loss of them all."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from kit.checks.judge import judge, share_of_limit
from kit.checks.trainer.arguments import EVALUATION, WORKERS
from kit.checks.trainer.experiment import PLAIN_SGD, Experiment
from kit.checks.trainer.guard import independent
from kit.checks.trainer.plain import predicts_next
from kit.checks.trainer.rows import IGNORED, Batch, Row, identity, keep_labels, label_count
from kit.checks.trainer.watching import Watcher
from kit.replay.limits import LIMITS
from kit.replay.twin import Arithmetic
from kit.results import Check, Finding

NAME = "evaluation"
_BATCH_SIZE = 2


class _Evaluator(Watcher):
    """Evaluates once the training is over: ZeRO below stage 3 cannot do so before."""

    def __init__(self, experiment: Experiment, rows: Batch) -> None:
        super().__init__(experiment.new_model(dropout=True), experiment.device, experiment.team)
        self.rows = rows
        self.numbers = {identity(row["input_ids"]): n for n, row in enumerate(rows)}
        self.batches: list[list[int]] = []  # the rows that reached the model, by number
        self.scored: list[int] = []  # and those that reached `compute_metrics`

    def attach(self, trainer: Any, hooks: ExitStack) -> None:
        super().attach(trainer, hooks)
        hooks.enter_context(self.model.register_forward_pre_hook(self._note, with_kwargs=True))
        # Numbers take the place of the logits, on their way from all ranks to the metrics.
        trainer.preprocess_logits_for_metrics = lambda *_: torch.tensor(self.batches[-1]).to(
            trainer.args.device
        )
        trainer.compute_metrics = self._score

    def _note(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not model.training:
            self.batches.append([self.numbers[identity(row)] for row in kwargs["input_ids"].cpu()])

    def _score(self, found: Any, **_: Any) -> dict[str, float]:
        self.scored += _flat(found.predictions)
        return {}

    def finish(self) -> None:
        loss = self.trainer.evaluate(self.rows).get("eval_loss", math.nan)
        self.by_rank, self.losses = zip(*self.team.gather((self.batches, loss), NAME), strict=True)


def _flat(numbers: Any) -> list[int]:
    if isinstance(numbers, list | tuple):
        return [number for part in numbers for number in _flat(part)]
    return [int(n) for n in np.ravel(numbers.cpu() if torch.is_tensor(numbers) else numbers)]


@independent(NAME)
def evaluation(experiment: Experiment) -> Check:
    given = experiment.arguments.given
    findings: list[Finding] = []
    # The user's batch may hold all the rows, and then shows nothing of how batches are weighed.
    sizes = sorted({_BATCH_SIZE, given.get("per_device_eval_batch_size", _BATCH_SIZE)})
    rows = _telling(experiment, experiment.rows[:-1])  # an odd number
    for size in sizes:
        findings += _findings(experiment, rows, size)
    detail = (
        f"Each of {len(rows)} rows counts once, in batches of {' and of '.join(map(str, sizes))}, "
        "and eval_loss is their true loss."
    )
    if given.get("dataloader_drop_last"):
        detail += " dataloader_drop_last leaves out an incomplete batch here too."
    return judge(NAME, findings, detail)


def _telling(experiment: Experiment, rows: Batch) -> Batch:
    """An untrained model's loss is alike for all labels, so a wrong weighing would not show.

    The first half of the rows get few labels, and the least likely; the rest the likeliest.
    """
    model, told = experiment.new_model().eval(), []
    for number, row in enumerate(rows):
        is_hard = 2 * number < len(rows)
        with torch.no_grad():
            logits = model(**default_collate([row])).logits[0]
        labels = logits.argmin(-1) if is_hard else logits.argmax(-1)
        if labels.shape != row["labels"].shape or row["labels"].is_floating_point():
            return rows
        labels = labels.roll(1) if predicts_next(model, row["labels"][None]) else labels
        row = row | {"labels": labels.masked_fill(row["labels"] == IGNORED, IGNORED)}
        told.append(keep_labels(row, 0.1) if is_hard else row)
    return told


def _findings(experiment: Experiment, rows: Batch, size: int) -> Iterator[Finding]:
    arguments, width = experiment.arguments, size * experiment.team.size
    drops_last = arguments.given.get("dataloader_drop_last")
    due = len(rows) // width * width if drops_last else len(rows)
    if not due:
        return
    watcher = _Evaluator(experiment, rows)
    still = {"learning_rate": 0.0, "max_steps": 1, "gradient_accumulation_steps": 1}
    settings = PLAIN_SGD | still | {"per_device_eval_batch_size": size}
    given = experiment.plain_training() | arguments.only(EVALUATION, WORKERS)
    experiment.train(watcher, experiment.rows, settings, given)
    fed = [number for batches in watcher.by_rank for batch in batches for number in batch]
    # Ranks fill up their last batches with rows from the start, which must not count.
    padding = -due % width if experiment.team.size > 1 else 0
    yield _miscounted(f"batches of {size}: the model's rows", fed, due, padding)
    if not given.get("prediction_loss_only"):
        yield _miscounted(f"batches of {size}: the metrics' rows", watcher.scored, due, 0)
    yield _loss(experiment, watcher, rows[:due], f"batches of {size}: eval_loss")


def _miscounted(where: str, found: list[int], due: int, padding: int) -> Finding:
    seen, wanted = Counter(found), Counter(range(due))
    missed, extra = (wanted - seen).total(), max(0, (seen - wanted).total() - padding)
    detail = f"Of {due} rows, {missed} are missing and {extra} come again ({where})."
    return Finding(where, missed + extra, 0, {"missed": missed, "extra": extra}, detail=detail)


def _loss(experiment: Experiment, watcher: _Evaluator, rows: Batch, where: str) -> Finding:
    loop, given = experiment.loop, experiment.arguments.given
    whole = (name for name in ("bf16", "fp16") if given.get(f"{name}_full_eval"))
    allowed, true = LIMITS[next(whole, loop.precision)], loop.evaluate(rows)
    noise = min(abs(loop.evaluate(rows, Arithmetic.WORKING) - true), allowed.values_noise * true)
    unit = abs(true) or 1.0
    limit = allowed.values + allowed.noise * noise / unit
    logged = max(watcher.losses, key=lambda loss: np.nan_to_num(abs(loss - true), nan=math.inf))
    detail = f"It is {logged:.4f} where the loss of all rows is {true:.4f} ({where})."
    finding = Finding(where, abs(logged - true) / unit, limit, {"scale": logged / unit})
    if share_of_limit(finding) > 1:
        for name, cause, losses in _faults(experiment, watcher, len(rows)):
            share = min(abs(logged - loss) / (abs(loss) or 1) for loss in losses) / limit
            finding.evidence[name] = share
            detail += f" {cause}" * (share <= 1)
    finding.detail = detail
    return finding


def _faults(
    experiment: Experiment, watcher: _Evaluator, count: int
) -> Iterator[tuple[str, str, list[float]]]:
    """What `eval_loss` is if each of `count` rows stands for the batch that it came in."""
    own, shared, by_batch = [], [], []
    for turn in zip(*watcher.by_rank, strict=False):
        batches = [[watcher.rows[number] for number in batch] for batch in turn]
        labels = [sum(map(_targets, batch)) for batch in batches]
        for batch, weight in zip(batches, labels, strict=True):
            loss = experiment.loop.evaluate(batch)
            by_batch.append(loss)
            own += [loss] * len(batch)
            # Newer releases divide by the labels that the ranks' batches have on average.
            shared += [loss * weight / fmean(labels)] * len(batch)
    if own:
        means = [fmean(own[:count]), fmean(shared[:count])]
        yield "batch_means_error", "It is a mean of the batches' means.", means
        if (ranks := experiment.team.size) > 1:
            cause = "The ranks' losses are added up, not averaged."
            yield "summed_error", cause, [ranks * means[0]]
        elif len(set(map(len, watcher.batches))) > 1:
            cause = "The short last batch counts as a whole one."
            yield "whole_batches_error", cause, [fmean(by_batch)]


def _targets(row: Row) -> int:
    """A row's first token is predicted from nothing."""
    return label_count({"labels": row["labels"][1:]} if row["labels"].dim() else row)
