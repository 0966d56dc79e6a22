"""DataLoaders whose workers are never forked from the process that holds the device."""

from __future__ import annotations

import itertools
import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader

from kit.errors import InputError


def make_loader(
    dataset: Any,
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    workers: int = 0,
    collate: Callable[[list[Any]], Any] | None = None,
    drop_last: bool = False,
) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size,
        shuffle=shuffle,
        generator=torch.Generator().manual_seed(seed),
        collate_fn=collate,
        drop_last=drop_last,
        num_workers=workers,
        multiprocessing_context=_worker_context() if workers else None,
    )


def take_batches(loader: Iterable[Any], count: int) -> list[Any]:
    """The first `count` batches, going round the loader again as often as that takes."""
    batches: list[Any] = []
    while len(batches) < count:
        epoch = list(itertools.islice(loader, count - len(batches)))
        if not epoch:
            raise InputError("The data gave no batch.", "Use more rows or a smaller batch_size.")
        batches += epoch
    return batches


def _worker_context() -> BaseContext:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return context
