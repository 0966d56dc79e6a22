"""The checks `ranks-agree`, `matches-single` and `shards`: comparisons of what ranks returned.

Nothing here knows the launcher. Each rank fills a `RankReport` through a `RankTrainer`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kit.checks.judge import count_problems, judge
from kit.checks.ranks.training import RankReport, RankStep
from kit.checks.step.observed import Parity
from kit.checks.step.parity import deciding_errors
from kit.checks.step.recipe import Recipe
from kit.checks.step.reference import reference_step, reference_update
from kit.errors import InputError
from kit.replay import limits
from kit.results import Check, Finding
from kit.tensors import map_tensors, named_tensors

RANK_CHECKS = ("ranks-agree", "matches-single", "shards")


def ranks_agree(reports: Sequence[RankReport], ranks: int, nodes: int = 1) -> Check:
    """The world's size, the number of hosts, and every rank's final weights against rank 0's."""
    findings = []
    answered, hosts = sorted(r.rank for r in reports), sorted({r.host for r in reports})
    if answered != list(range(ranks)):
        detail = f"{ranks} ranks were asked for, and these answered: {answered}."
        findings.append(Finding("ranks", 1, 0, {"answered": len(answered)}, detail=detail))
    for report in reports:
        if report.world_size != ranks:
            detail = f"Rank {report.rank} is in a world of {report.world_size}, not {ranks}."
            evidence: dict[str, float | None] = {"world_size": report.world_size}
            findings.append(Finding(f"rank {report.rank}: world", 1, 0, evidence, detail=detail))
    if len(hosts) != nodes:
        detail = f"{nodes} hosts were asked for, and the ranks sit on: {', '.join(hosts)}."
        findings.append(Finding("hosts", 1, 0, {"hosts": len(hosts)}, detail=detail))
    # Rank 0 meets itself too, so that NaN fails in a world of one.
    for report in _in_order(reports):
        findings += _weight_findings(_in_order(reports)[0], report)
    detail = f"{ranks} ranks on {nodes} host{'s' * (nodes != 1)} end with equal weights."
    return judge("ranks-agree", findings, detail)


def _weight_findings(first: RankReport, report: RankReport) -> list[Finding]:
    findings = []
    for name in first.weights | report.weights:
        truth = first.weights.get(name, torch.zeros(()))
        size = limits.norm(truth) or 1.0
        # Hosts with different processors may round each update differently.
        limit = len(first.losses) * limits.WEIGHT_ROUNDING
        limit += limits.UPDATE * first.moved.get(name, 0) / size
        error = limits.distance(report.weights.get(name), truth) / size
        detail = f"Rank {report.rank} ends {error:.2g} from rank {first.rank}."
        findings.append(Finding(f"rank {report.rank}: {name}", error, limit, detail=detail))
    return findings


def matches_single(
    reports: Sequence[RankReport], recipe: Recipe, parity: Parity | None = None
) -> Check:
    """Rank 0's gradients and updates, against one float64 process on all ranks' rows together.

    `ranks-agree` holds the other ranks to rank 0. Batch norm takes its statistics from each rank's
    rows alone, as it does under DDP, unless the model uses SyncBatchNorm. `parity` is the result
    of `against_single`, if the caller has it already.
    """
    parity = parity or against_single(reports, recipe)
    checked = {step for report in reports for step in report.checked}
    findings = [
        Finding(f"rank {report.rank}: step {step}", detail="The rank never took this step.")
        for report in reports
        for step in checked - report.checked.keys()
    ]
    kinds = {"gradients": parity.gradients, "updates": parity.updates, "outputs": parity.outputs}
    for kind, errors in kinds.items():
        for error in deciding_errors(kind, errors, recipe.precision):
            where = error.where + {"gradients": " gradient", "updates": " update"}.get(kind, "")
            detail = f"At step {error.step} it is {error.error:.2g} from one process in float64."
            findings.append(
                Finding(where, error.error, error.limit, {"step": error.step}, detail=detail)
            )
    detail = f"Gradients and updates match one process in float64 at {len(checked)} steps."
    if any(report.local_batch_norm for report in reports):
        detail += " Batch norm's statistics are each rank's own, in the reference too."
    if recipe.precision == "bf16":
        detail += " bf16 shows only gross faults."
    return judge("matches-single", findings, detail)


def against_single(reports: Sequence[RankReport], recipe: Recipe) -> Parity:
    """Repeat each step that every rank kept, from rank 0's state."""
    reports, parity = _in_order(reports), Parity(recipe.precision)
    for step in reports[0].checked if reports else ():
        if all(step in report.checked for report in reports):
            parts = [report.checked[step] for report in reports]
            _compare(recipe, parts, reports[0].local_batch_norm, step, parity)
    return parity


def _compare(
    recipe: Recipe, parts: Sequence[RankStep], local_batch_norm: bool, step: int, parity: Parity
) -> None:
    first, allowed = parts[0], limits.LIMITS[recipe.precision]
    if first.before is None:
        raise InputError("Rank 0 returned no report.", "Pass every rank's.")
    batch = _join([part.batch for part in parts])
    branches = _join([part.branches for part in parts])
    with _BatchNormByRank([part.rows for part in parts]) if local_batch_norm else nullcontext():
        working = reference_step(recipe, first.before, batch, branches, exact=False)
        truth = reference_step(recipe, first.before, batch, branches, exact=True)
    # The reference optimizer consumes what it is given.
    before = replace(first.before, optimizer=dict(first.before.optimizer))
    updated = reference_update(recipe, before, dict(first.gradients), None).weights
    ties = limits.branch_errors(working.branches, truth.branches, allowed)
    gradients = limits.gradient_errors(first.gradients, working.gradients, truth.gradients, allowed)
    updates = [
        limits.update_error(name, before.weights[name], first.after[name], weight.detach())
        for name, weight in updated.items()
    ]
    for error in [*ties, *gradients, *updates]:
        error.step = step
    parity.outputs += ties
    parity.gradients += gradients
    parity.updates += updates


def _join(parts: Sequence[Any]) -> Any:
    """The ranks' tensors, one below the other."""
    columns = zip(*([tensor for _, tensor in named_tensors(part)] for part in parts), strict=True)
    try:
        joined = iter([torch.cat(column) for column in columns])
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The ranks' batches cannot be joined into one: {error}",
            "Pad every rank's rows to one length.",
        ) from error
    return map_tensors(parts[0], lambda _: next(joined))


class _BatchNormByRank(TorchFunctionMode):
    def __init__(self, rows: list[int]) -> None:
        super().__init__()
        self.rows = rows

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        inputs, *statistics = args
        # Copies, since the backward pass may keep the running statistics that the next part moves.
        return torch.cat(
            [
                func(part, *map_tensors(statistics, torch.clone), **(kwargs or {}))
                for part in inputs.split(self.rows)
            ]
        )


def shards(reports: Sequence[RankReport], rows: int, names: Iterable[str]) -> Check:
    """In each named data set the ranks see ids 0 to `rows` - 1 once an epoch, in a new order."""
    reports, names, problems = _in_order(reports), list(names), []
    for name in names:
        by_rank = [report.ids.get(name, []) for report in reports]
        counts = {len(epochs) for epochs in by_rank}
        if len(counts) != 1 or min(counts) < 2:
            detail = f"Every rank must read two epochs or more, and they read {sorted(counts)}."
            problems.append(Finding(f"{name}: epochs", 1, 0, detail=detail))
            continue
        epochs = list(zip(*by_rank, strict=True))
        for number, epoch in enumerate(epochs):
            repeated = epoch in epochs[:number]
            problems += _epoch_problems(f"{name}, epoch {number}", epoch, rows, repeated)
    if not names:
        return judge("shards", [], "")
    detail = (
        f"{len(reports)} ranks share {rows} rows, in a new order each epoch: {', '.join(names)}."
    )
    return count_problems("shards", problems, detail)


def _epoch_problems(
    place: str, by_rank: Sequence[list[list[int]]], rows: int, repeated: bool
) -> list[Finding]:
    seen = Counter(row for batches in by_rank for batch in batches for row in batch)
    extra = list(seen - Counter(range(rows)))
    missing = [row for row in range(rows) if row not in seen]
    lengths = [len(batches) for batches in by_rank]
    faults = {
        "disjoint": (
            len(extra),
            f"{len(extra)} ids come more often than they should: {extra[:5]}.",
        ),
        "complete": (len(missing), f"{len(missing)} ids never come: {missing[:5]}."),
        "reshuffled": (int(repeated), "The order is an earlier epoch's. Is set_epoch called?"),
        "batches": (max(lengths) - min(lengths), f"The ranks take {lengths} batches."),
    }
    return [
        Finding(f"{place}: {fault}", count, 0, {"rows": rows}, detail=detail)
        for fault, (count, detail) in faults.items()
        if count
    ]


def _in_order(reports: Sequence[RankReport]) -> list[RankReport]:
    return sorted(reports, key=lambda report: report.rank)
