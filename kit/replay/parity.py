"""What the comparisons found, over all the checked steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from kit.replay.limits import TensorError, coarser
from kit.replay.masks import Mask

# One step of a 16-bit gradient may be unlucky, but not by this many times its limit.
_GROSS = 5
ERRORS = ("outputs", "gradients", "sums", "updates", "state", "buffers")


@dataclass
class Parity:
    precision: str  # whose limits applied
    batches_a_step: int = 1
    ran_uncompiled: bool = False  # the model has compiled parts, and no graph was made
    outputs: list[TensorError] = field(default_factory=list)
    gradients: list[TensorError] = field(default_factory=list)
    sums: list[TensorError] = field(default_factory=list)  # of a sampled step: each `.grad`
    updates: list[TensorError] = field(default_factory=list)
    # The optimizer's state, and the weights that had no gradient.
    state: list[TensorError] = field(default_factory=list)
    buffers: list[TensorError] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    losses: dict[int, tuple[float, float]] = field(default_factory=dict)  # device's, and true
    learning_rates: list[list[Any]] = field(default_factory=list)  # by step and group
    # For each step that the loss scaler skipped: why it should not have, or nothing.
    skips: dict[int, str] = field(default_factory=dict)
    altered_settings: dict[str, str] = field(default_factory=dict)  # the optimizer's, with how
    output_devices: dict[str, torch.device] = field(default_factory=dict)
    # The steps at which autocast did nothing, with the precision that was asked for.
    full_precision_steps: dict[int, str] = field(default_factory=dict)

    # What was not compared, or not at full strength. Each holds places or operators.
    unseen_outputs: set[str] = field(default_factory=set)
    unseen_branches: set[str] = field(default_factory=set)
    fused_dropouts: set[str] = field(default_factory=set)
    trusted_draws: set[str] = field(default_factory=set)
    narrowed: set[str] = field(default_factory=set)
    unheld: set[str] = field(default_factory=set)
    shared: set[str] = field(default_factory=set)  # of a block, and reached from outside midway
    unfollowed: set[str] = field(default_factory=set)  # what happened to `.grad` in a sampled step
    unseen_passes: set[int] = field(default_factory=set)  # backward, by number: no block had them
    unsampled: set[str] = field(default_factory=set)  # weights that a sampled update passed over
    rewritten: set[str] = field(default_factory=set)
    hidden_masks: set[str] = field(default_factory=set)  # why dropout was switched off

    def at(self, step: int) -> Parity:
        for error in (error for kind in ERRORS for error in getattr(self, kind)):
            error.step = step
        return self

    def add(self, other: Parity) -> None:
        self.precision = coarser(self.precision, other.precision)
        for name, mine in vars(self).items():
            if isinstance(mine, list):
                mine.extend(getattr(other, name))
            elif isinstance(mine, dict | set):
                mine.update(getattr(other, name))

    @property
    def has_failure(self) -> bool:
        kinds = ("outputs", "gradients", "buffers")
        return any(error.share > 1 for kind in kinds for error in self.deciding(kind))

    def deciding(self, kind: str) -> list[TensorError]:
        """Return the step that decides for each tensor: its worst, or else its median.

        The median is for gradients in 16 bits, and where a tie could not be followed.
        """
        by_median = kind == "gradients" and (self.precision != "float32" or self.unseen_branches)
        deciding = []
        for steps in by_tensor(getattr(self, kind)):
            telling = [error for error in steps if not error.blind or error.share > 1] or steps
            ranked = sorted(telling, key=lambda error: error.share)
            is_gross = ranked[-1].share > _GROSS and not ranked[-1].error < 0.2
            deciding.append(ranked[len(ranked) // 2] if by_median and not is_gross else ranked[-1])
        return deciding


def by_tensor(errors: Iterable[TensorError]) -> list[list[TensorError]]:
    grouped = defaultdict(list)
    for error in errors:
        grouped[error.where].append(error)
    return list(grouped.values())


def some(places: Collection[str]) -> str:
    more = f" and {len(places) - 2} more" if len(places) > 2 else ""
    return ", ".join(sorted(places)[:2]) + more
