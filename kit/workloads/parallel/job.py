"""The notebook's functions, which the ranks call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from kit.watcher.ranks.spread import Strategy

Batches = list[Any]  # one rank's micro-batches of one step
Epochs = Callable[[], Iterable[Iterable[Any]]]  # gives a loader of this rank's batches for each


@dataclass(frozen=True)
class Setup:
    """Tell `prepare` what differs between the passes of one job, as in `if setup.plain: ...`."""

    micro_batches: int  # of one rank in a step
    plain: bool = False  # SGD with no clipping, since Adam and clipping hide a constant factor
    resharded: bool = False  # the checkpoint was saved by another number of ranks


@dataclass(frozen=True)
class Job:
    """Say how each rank trains, and what the ranks are meant to do together.

        job = Job(make_model, prepare, train_step, epochs, len(rows), Strategy("DDP"))

    What `prepare(model, device, setup)` returns is the first argument of
    `train_step(training, micro_batches, device)`, `save(training, folder)` and
    `load(training, folder, setup)`. Each step is meant to descend the mean loss of all labels.
    """

    make_model: Callable[[int | None], nn.Module]  # on the CPU, with at most so many layers
    prepare: Callable[[nn.Module, Any, Setup], Any]
    train_step: Callable[[Any, Batches, Any], object]
    epochs: Epochs
    rows: int  # how many ids the ranks' loaders share
    strategy: Strategy
    precision: str = "float32"
    seed: int = 0
    micro_batches: int = 1
    max_norm: float = 0
    checked_steps: Sequence[int] = (1, 2, 3)
    timed_steps: int = sys.maxsize  # at most, after the checked ones
    layers: int | None = None  # check so many whole; time and sample the whole model
    stream: Epochs | None = None  # the same rows from an IterableDataset, read only for their ids
    save: Callable[[Any, Path], object] | None = None
    load: Callable[[Any, Path, Setup], object] | None = None
    compile: Callable[[nn.Module, str], object] | None = None  # in place, with that back end
