"""What the rows of every sweep share: a process that has the device, and saves as it goes."""

from __future__ import annotations

import logging
import os
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kit.devices import Device, open_device
from kit.private.torch import TorchDispatchMode
from kit.records import RECORDS_VARIABLE
from kit.results import Architecture
from kit.watcher.operators.keeping import SCRIPT, keep
from kit.workloads.sweep.messages import BUILT, PLACE, RUNS, SavedRow, SweepRequest

_HOST_READS = "aten::_local_scalar_dense"  # a value that Python asks for is no missing kernel


class RowProcess(ABC):
    @classmethod
    def run(cls, request: SweepRequest, name: str) -> None:
        """Check one row, and save it. Call it in a process that ends afterwards."""
        os.environ.pop(RECORDS_VARIABLE, None)
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        cls(request, name).examine()

    def __init__(self, request: SweepRequest, name: str) -> None:
        self.request, self.name, self.row = request, name, Architecture(name)
        # A device that does not open fails the row, which is not for that unbuilt.
        SavedRow(self.row, RUNS).write(request.folder)
        self.note_place("")
        self.device = open_device(request.device)
        self.device.keep_few_graphs()
        self.save(BUILT)

    @abstractmethod
    def examine(self) -> None:
        """Fill in the row, and save it before each check and at the end."""

    def save(self, doing: str) -> None:
        SavedRow(self.row, doing, workarounds=self.device.workarounds).write(self.request.folder)

    def note_place(self, sentence: str) -> None:
        """Say what is under way, in case the process dies of it. It costs less than `save`."""
        (self.request.folder / self.name / PLACE).write_text(sentence, encoding="utf-8")

    def write_script(self, check: str, files: Mapping[str, bytes] | None) -> None:
        if files:
            keep(files, self.request.folder / self.name / check)
            self.row.reproducers[check] = Path(self.name, check, SCRIPT).as_posix()


@contextmanager
def counting_fallbacks(device: Device, calls: Counter[str]) -> Iterator[None]:
    """Add to `calls` what the block has run on the CPU instead."""
    before = Counter(device.fallbacks())
    yield
    calls += Counter(device.fallbacks()) - before
    del calls[_HOST_READS]


class Raising(TorchDispatchMode):
    """Notes the operators that raise."""

    def __init__(self, operators: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators = operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.operators.add(str(func.overloadpacket))
            raise
