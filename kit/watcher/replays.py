"""Replays a loop's checked steps from their tapes, and notes what could not be replayed."""

from __future__ import annotations

import traceback
from collections import defaultdict

from kit.records import write_record
from kit.replay.compare import Comparison, HiddenDrawsError
from kit.replay.loop.guard import kits_failure
from kit.replay.loop.outline import Slopes
from kit.replay.loop.playback import Playback
from kit.replay.loop.step import LoopStep
from kit.replay.loop.tape import UnreplayableError
from kit.replay.parity import Parity
from kit.replay.team import Team, TeamError
from kit.watcher import xla_batch_norm
from kit.watcher.ranks.merging import merged_parity, merged_sentences

_FROM_THE_TAPE = ("outputs", "gradients", "buffers", "dropout", "accumulation")


class Replays:
    def __init__(self, steps: list[LoopStep], team: Team) -> None:
        self.team = team
        self.parity = Parity("float32")
        self.played: list[tuple[LoopStep, Playback | Slopes]] = []
        self.blocks: list[str] = []  # that stood for the steps that were over the budget
        self.lost_blocks: dict[str, str] = {}  # each with the cause
        self._passes: set[int] = set()  # of a step's backward passes, those that had a block
        self._is_distrusted = False
        self.doubts: set[str] = set()  # of a failure
        self.problems: dict[str, list[str]] = defaultdict(list)  # what a check could not see
        for step in steps:
            write_record("progress", f"Comparing step {step.number}")
            self._add(step)
        self.parity.unseen_passes -= self._passes
        self._merge_ranks()

    def _add(self, step: LoopStep) -> None:
        self.parity.add(step.parity)
        self.problems["updates"] += [update.problem for update in step.updates if update.problem]
        if self.team.any(self._is_distrusted):
            return
        if step.stage.is_outline:
            self._add_blocks(step)
            return
        try:
            with self.team.together():
                playback, comparison = self._compare(step)
            if self.team.size == 1:  # it replays again only where something fails
                xla_batch_norm.add_evidence(comparison)
        except Exception as error:
            for name in _FROM_THE_TAPE:
                self.problems[name].append(cause_of(error))
            if not step.updates:
                self.problems["updates"].append(cause_of(error))
            return
        found = comparison.parity
        if playback.other_numbers and found.has_failure:
            cause = (
                "The model's code computed with other numbers in the replay, such as "
                f"{min(playback.other_numbers):.6g}: it reads a value that has changed since, or "
                "one that depends on the device."
            )
            if all(device.type == "cpu" for device in found.output_devices.values()):
                self._distrust(cause)
                return
            self.doubts.add(f"{cause} Run the script on cpu to tell which.")
        if problem := step.writer.gradient_problem:
            comparison.parity.gradients = []
            self.problems["outputs"] += [] if found.outputs else [problem]
            self.problems["gradients"].append(problem)
            self.problems["accumulation"].append(problem)
        comparison.parity.hidden_masks = step.taping.hidden_masks
        self.parity.add(comparison.parity)
        self.played.append((step, playback))

    def _add_blocks(self, step: LoopStep) -> None:
        """Replay an outline's blocks. One that cannot be replayed is only left out."""
        self.parity.hidden_masks |= step.taping.hidden_masks
        self.parity.fused_dropouts |= set(step.taping.fused)
        self.parity.add(step.writer.sums.parity.at(step.number))
        self.parity.unseen_passes.update(range(1, step.writer.backwards + 1))
        while step.blocks:
            block = step.blocks.pop(0)
            try:
                self.parity.add(block.compare())
                self.blocks.append(block.name)
                self._passes.add(block.backward)
            except Exception as error:
                self.lost_blocks[block.name] = cause_of(error)
        if problem := step.writer.problem:
            self.problems["accumulation"].append(problem)
            self.parity.unfollowed.add("the steps that could not be recorded")
        elif not self.team.any(not step.writer.slopes.is_exact):
            self.played.append((step, step.writer.slopes))

    def _compare(self, step: LoopStep) -> tuple[Playback, Comparison]:
        try:
            return (playback := step.playback()), step.compare(playback)
        except (AssertionError, TypeError, ValueError):
            # A library may insist on the types that it knows. Ranks must stay in step.
            if self.team.size > 1 or not step.taping.seen.gradients:
                raise
        step.stage.hides_float64 = True
        return (playback := step.playback()), step.compare(playback)

    def _merge_ranks(self) -> None:
        self.parity = merged_parity(self.parity, self.team)
        for name in (*_FROM_THE_TAPE, "updates"):
            self.problems[name] = merged_sentences(self.problems[name], self.team)
        self.doubts = set(merged_sentences(self.doubts, self.team))
        if self.team.any(self._is_distrusted):
            self._distrust(self.problems["gradients"][-1])
            self.played = []

    def _distrust(self, cause: str) -> None:
        """Drop all comparisons: the twin is another model than the script's."""
        self._is_distrusted, parity = True, self.parity
        parity.outputs, parity.gradients, parity.buffers, parity.masks = [], [], [], []
        for name in _FROM_THE_TAPE:
            self.problems[name].append(cause)


def cause_of(error: Exception) -> str:
    if isinstance(error, UnreplayableError | HiddenDrawsError | TeamError):
        return str(error)
    traceback.print_exception(error)
    return kits_failure("repeat the step on the CPU", error)
