"""A recorded step of a loop: one pass through all its optimizers."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from kit.replay import draws, limits, state, threads
from kit.replay.compare import Comparison
from kit.replay.loop.hollowing import copy_around
from kit.replay.loop.playback import Playback
from kit.replay.loop.tape import UnreplayableError
from kit.replay.loop.taping import Taping
from kit.replay.loop.update import Update
from kit.replay.parity import Parity
from kit.replay.recording import Recording
from kit.replay.state import State
from kit.replay.twin import Twin, idle_optimizer

Result = TypeVar("Result")


@dataclass
class LoopStep:
    number: int
    taping: Taping
    updates: list[Update] = field(default_factory=list)
    parity: Parity = field(default_factory=lambda: Parity("float32"))  # of the updates
    buffers: state.Tensors = field(default_factory=dict)  # afterwards
    blocks: list[Any] = field(default_factory=list)  # of an outline: the modules that were recorded

    def __post_init__(self) -> None:
        self.stage, self.writer = self.taping.stage, self.taping.writer

    @property
    def moves_nothing(self) -> bool:
        return all(update.moves_nothing for update in self.updates)

    @property
    def precision(self) -> str:
        used = (limits.LIMITS[name].dtype for name in self.writer.precisions)
        return limits.coarsest("float32", used)

    def twin(self) -> Twin:
        hollow = self.stage.hollow
        return Twin(
            hollow,
            lambda: copy_around(hollow, {}),
            idle_optimizer,
            self.precision,
            keeps_state=True,
        )

    def playback(self) -> Playback:
        if self.writer.problem:
            raise UnreplayableError(self.writer.problem)
        return Playback(self.writer.events, self.stage)

    def compare(self, playback: Playback, traced: bool = False) -> Comparison:
        """Replay the step, once only. The model's own code runs, with any side effects."""
        after = State({}, self.buffers)
        recording = Recording(self.number, self.stage.before, self.taping.seen, after)
        under, team = [playback.redirection], self.stage.sharding.team
        comparison = Comparison(self.twin(), playback, [recording], under, traced, team)
        if team.rank:  # DDP hands rank 0's to the others, inside the model's call
            comparison.parity.buffers = []
        # An update is taken right around the optimizer, so other changes of weights do no harm.
        comparison.parity.rewritten = set()
        # A gradient cache repeats the masks of its first pass on purpose.
        masks, repeated = comparison.parity.masks, self.taping.without_gradient
        masks[:] = [mask for mask in masks if mask.place not in repeated]
        return comparison


def _on_this_card(work: Callable[[], Result]) -> Callable[[], Result]:
    """Keep this thread's GPU. A new thread has the first, where each rank would open a context."""
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else 0

    def on_card() -> Result:
        if card > 0:
            torch.cuda.set_device(card)
        return work()

    return on_card


def apart(work: Callable[[], Result]) -> Result:
    """Run it in a thread that has none of the loop's modes, autocast or default device.

    No generator of the loop's moves.
    """
    with threads.alone(), torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
        host_random = draws.host_random_state()
        try:
            try:
                started = thread.submit(threads.carried(_on_this_card(work)))
            except RuntimeError:  # Python 3.12.0 to 3.12.2 start none once the script has ended
                with torch.enable_grad(), torch.device("cpu"):
                    return work()
            return started.result()
        finally:
            draws.set_host_random_state(host_random)
