"""All that was kept of a script's run, and its steps against their references."""

from __future__ import annotations

import traceback
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from kit.checks import xla_batch_norm
from kit.checks.script.moves import Moves
from kit.checks.step.training import Steps
from kit.devices import Device
from kit.records import write_record
from kit.replay.compare import HiddenDrawsError
from kit.replay.loop.playback import Playback
from kit.replay.loop.step import LoopStep
from kit.replay.loop.tape import UnreplayableError
from kit.replay.parity import Parity

_FROM_THE_TAPE = ("outputs", "gradients", "buffers", "dropout", "accumulation")


@dataclass
class Watched:
    device: Device
    steps: list[LoopStep] = field(default_factory=list)  # the checked ones
    timed: Steps = field(default_factory=Steps)  # the unobserved ones after them
    moves: Moves = field(default_factory=Moves)
    models: dict[str, str] = field(default_factory=dict)  # classes, by the prefix of their names
    clips: list[tuple[str, float, bool]] = field(default_factory=list)
    unheld: set[str] = field(default_factory=set)  # with a gradient, and in no optimizer
    idle_optimizers: list[str] = field(default_factory=list)

    @cached_property
    def replays(self) -> Replays:
        replays = Replays()
        for step in self.steps:
            write_record("progress", f"Comparing step {step.number}")
            replays.add(step)
        return replays

    @property
    def parity(self) -> Parity:
        return self.replays.parity

    @property
    def warmup_steps(self) -> int:
        """A lazy device compiles a step's graph only in the next, and the first is cut short."""
        return 1 if self.timed.compilations is None else 3


class Replays:
    def __init__(self) -> None:
        self.parity = Parity("float32")
        self.played: list[tuple[LoopStep, Playback]] = []
        self.problems: dict[str, list[str]] = defaultdict(list)  # what a check could not see

    def add(self, step: LoopStep) -> None:
        self.parity.add(step.parity)
        self.problems["updates"] += [update.problem for update in step.updates if update.problem]
        try:
            playback = step.playback()
            comparison = step.compare(playback)
            xla_batch_norm.add_evidence(comparison)
        except Exception as error:
            for name in _FROM_THE_TAPE:
                self.problems[name].append(cause_of(error))
            if not step.updates:
                self.problems["updates"].append(cause_of(error))
            return
        if problem := step.writer.gradient_problem:
            comparison.parity.gradients = []
            self.problems["gradients"].append(problem)
            self.problems["accumulation"].append(problem)
        comparison.parity.hidden_masks = step.taping.hidden_masks
        self.parity.add(comparison.parity)
        self.played.append((step, playback))


def cause_of(error: Exception) -> str:
    if isinstance(error, UnreplayableError | HiddenDrawsError):
        return str(error)
    traceback.print_exception(error)
    headline = str(error).partition("\n")[0][:300]
    return f"On the CPU the step raises {type(error).__name__}: {headline}"
