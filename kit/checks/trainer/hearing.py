"""What torch.compile did in each of the Trainer's runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from transformers import TrainerCallback

from kit.checks.trainer.arguments import Arguments
from kit.checks.trainer.watching import OperatorWatcher, Watcher
from kit.devices import Device
from kit.replay import compiled
from kit.replay.compiling import dynamo
from kit.replay.compiling.account import Account
from kit.replay.compiling.monitor import Monitor
from kit.replay.compiling.regions import Region
from kit.replay.team import Team
from kit.results import UNCOMPILED, Timing


@dataclass
class Timed:
    account: Account
    graphs: list[int]  # that each step compiled
    timing: Timing


class Hearing:
    """Raises at once if the back end cannot work. That is the user's, or else the adapter's."""

    def __init__(self, device: Device, arguments: Arguments) -> None:
        self.backend = arguments.given.get("torch_compile_backend") or device.compile_backend()
        device.require_compiler(self.backend)
        self.accounts: list[Account] = []  # one for each run that should be compiled
        self.timed: Timed | None = None
        self._instead: str | None = None

    def attach(self, watcher: Watcher, trainer: Any, hooks: ExitStack) -> None:
        compiled.start_afresh()
        if watcher.monitor is None:
            watcher.monitor = Monitor()
            hooks.enter_context(watcher.monitor.listening())
            trainer.add_callback(_StepCounter(watcher.monitor))
        watcher.monitor.around = partial(_noting_rows, watcher, watcher.monitor.around)
        if isinstance(watcher, OperatorWatcher):  # a graph has no single operators
            watcher.monitor.backend = UNCOMPILED
        else:
            watcher.monitor.backend = self._instead
            self.accounts.append(watcher.monitor.account)

    @contextmanager
    def instead(self, backend: str) -> Iterator[list[Account]]:
        """Runs in here get another back end, and accounts of their own."""
        kept, self.accounts, self._instead = self.accounts, [], backend
        try:
            yield self.accounts
        finally:
            self.accounts, self._instead = kept, None


def _noting_rows(
    watcher: Watcher, around: Callable[..., Any], region: Region, args: Any, kwargs: Any, run: Any
) -> Any:
    if region.owner is not None and watcher.model in region.owner.modules():
        watcher.note_rows(watcher.model, kwargs)
    return around(region, args, kwargs, run)


class _StepCounter(TrainerCallback):
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.monitor.end_step(state.global_step)


class Stopwatch(Watcher):
    """Each step's seconds, and the graphs that dynamo compiled in it."""

    monitor: Monitor

    def __init__(self, model: nn.Module, device: Device, team: Team) -> None:
        super().__init__(model, device, team)
        self.seconds: list[float] = []
        self.graphs: list[int] = []
        self._compiled_before = dynamo.compile_seconds()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._since = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_end(args, state, control)
        self.device.wait()
        self.seconds.append(time.perf_counter() - self._since)
        self.graphs.append(self.monitor.account.graphs - sum(self.graphs))

    def finish(self) -> None:
        self.compile_seconds = dynamo.compile_seconds() - self._compiled_before
