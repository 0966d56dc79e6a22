"""One rank's side of the checks in `ranks`: it trains, and keeps the evidence on the host."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from kit.checks.step.recipe import Recipe
from kit.devices import Device
from kit.errors import InputError
from kit.replay import limits, state
from kit.replay.observer import Observer, to_host
from kit.replay.state import State, Tensors
from kit.tensors import host_copy, map_tensors, named_tensors

ID = "id"  # the key under which a row may carry its number. The model never gets it.
_FEWEST_ROWS = 12  # two epochs have the same order by chance once in 479 million


def number_rows(rows: Sequence[Mapping[str, Any]], ranks: int) -> list[dict[str, Any]]:
    """Gives each row its id, and drops one if the ranks could otherwise share them evenly."""
    rows = rows[:-1] if ranks > 1 and len(rows) % ranks == 0 else rows
    if len(rows) < _FEWEST_ROWS:
        raise InputError(
            f"{len(rows)} rows are too few to tell a new order from chance.",
            f"Raise steps or batch_size, for {_FEWEST_ROWS} rows or more.",
        )
    return [{**row, ID: number} for number, row in enumerate(rows)]


class Rank(Protocol):
    """What a launcher knows of the process that it started."""

    rank: int
    world_size: int  # as the collectives see it
    host: str
    device: Device
    progress: Callable[[str], None]


@dataclass
class RankStep:
    batch: Any
    rows: int
    branches: Tensors
    # Rank 0's alone.
    before: State | None = None
    gradients: Tensors = field(default_factory=dict)  # as the optimizer got them
    after: Tensors = field(default_factory=dict)


@dataclass
class RankReport:
    rank: int
    world_size: int
    host: str
    local_batch_norm: bool = False
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # of the steps that were not observed
    checked: dict[int, RankStep] = field(default_factory=dict)  # by step, from 1
    weights: Tensors = field(default_factory=dict)  # at the end
    moved: dict[str, float] = field(default_factory=dict)  # each weight's distance from its start
    # For each data set: its epochs, their batches, and the ids in each.
    ids: dict[str, list[list[list[int]]]] = field(default_factory=dict)
    peak_memory: int | None = None


class RankTrainer:
    """Calls the recipe's step on `model`, which is on the device, wrapped, and without dropout."""

    def __init__(
        self, rank: Rank, recipe: Recipe, model: nn.Module, checked: Collection[int]
    ) -> None:
        self.rank = rank
        self.device = rank.device
        self.recipe = recipe
        self.model = model
        self.checked = checked
        self.optimizer = recipe.make_optimizer(model)
        self.names = [name for name, _ in recipe.initial_model.named_parameters()]
        norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        local = any(not isinstance(norm, nn.SyncBatchNorm) for norm in norms)
        self._report = RankReport(rank.rank, rank.world_size, rank.host, local)
        self.device.synchronize()

    def train(self, loader: Iterable[Any], name: str = "rows") -> None:
        """One epoch."""
        for batch in self._noting_ids(loader, name):
            step = len(self._report.losses) + 1
            self.rank.progress(f"step {step}")
            if step in self.checked:
                self._report.checked[step] = self._observed_step(batch)
            else:
                self._report.seconds.append(self._step(self.device.prepare_batch(batch)))

    def read(self, loader: Iterable[Any], name: str) -> None:
        """One epoch, for its ids alone."""
        for number, _ in enumerate(self._noting_ids(loader, name), 1):
            self.rank.progress(f"batch {number} of the {name}")

    def report(self) -> RankReport:
        report = self._report
        report.weights = state.read_state(self.model, self.names).weights
        for name, start in self.recipe.initial_model.named_parameters():
            report.moved[name] = limits.distance(report.weights[name], start.detach())
        report.peak_memory = self.device.peak_memory()
        return report

    def _noting_ids(self, loader: Iterable[Any], name: str) -> Iterable[Any]:
        epoch: list[list[int]] = []
        self._report.ids.setdefault(name, []).append(epoch)
        for batch in loader:
            if isinstance(batch, Mapping) and ID in batch:
                epoch.append(batch[ID].tolist())
                batch = {key: value for key, value in batch.items() if key != ID}
            yield batch

    def _step(self, batch: Any) -> float:
        started = time.perf_counter()
        loss = self.recipe.train_step(self.model, batch, self.optimizer, self.device)
        self.device.synchronize()
        seconds = time.perf_counter() - started
        self._report.losses.append(float(loss.detach().cpu()))
        return seconds

    def _observed_step(self, batch: Any) -> RankStep:
        rows = next(len(tensor) for _, tensor in named_tensors(batch) if tensor.dim())
        step = RankStep(map_tensors(batch, host_copy), rows, {})
        if self.rank.rank == 0:
            step.before = state.read_state(self.model, self.names, self.optimizer)
        batch = self.device.prepare_batch(batch)
        with Observer(self.model, self.optimizer) as seen:
            self._step(batch)
        step.branches = to_host(seen.branches.recorded)
        if self.rank.rank == 0:
            gradients = to_host(seen.gradients)
            step.gradients = {name: gradients[name] for name in self.names if name in gradients}
            step.after = state.read_state(self.model, self.names).weights
        return step
