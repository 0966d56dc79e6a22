"""What a size stands for: the weights, the amount of training, and how much must be learned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kit.errors import InputError, unknown_name


@dataclass(frozen=True)
class Plan:
    size: str
    steps: int
    batch_size: int
    learning_rate: float
    length: int  # tokens in a row, or pixels along an image's side
    margin: float | None  # the share by which held-out loss falls in the size's own steps
    pretrained: str | None = None  # a hub name or folder; None for random weights
    checked_steps: int = 6
    held_out_batches: int = 8
    accuracy: float | None = None  # what a classifier reaches in the size's own steps
    # How many of this run's steps see as many rows as the size's own, which `margin` assumes.
    steps_to_learn: int = 0

    @property
    def parameters(self) -> dict[str, int]:
        return {"steps": self.steps, "batch_size": self.batch_size}

    @property
    def held_out_rows(self) -> int:
        return self.held_out_batches * self.batch_size

    @property
    def rows(self) -> int:
        return self.steps * self.batch_size + self.held_out_rows


class Splits(NamedTuple):
    train: list[dict[str, Any]]
    held_out: list[dict[str, Any]]


def choose_plan(
    sizes: Mapping[str, Plan], size: str, steps: int | None, batch_size: int | None
) -> Plan:
    """None takes the size's own value."""
    if size not in sizes:
        raise unknown_name("size", size, sizes)
    own = sizes[size]
    steps = own.steps if steps is None else steps
    batch_size = own.batch_size if batch_size is None else batch_size
    if min(steps, batch_size) < 1:
        raise InputError(f"steps is {steps} and batch_size {batch_size}.", "Use 1 or more.")
    return replace(
        own,
        steps=steps,
        batch_size=batch_size,
        held_out_batches=-(-own.held_out_rows // batch_size),
        steps_to_learn=max(own.steps, -(-own.steps * own.batch_size // batch_size)),
    )


def split(rows: Sequence[dict[str, Any]], plan: Plan) -> Splits:
    """The held-out rows come first, so that they do not change with the number of steps."""
    if len(rows) < plan.held_out_rows + plan.batch_size:
        raise InputError(
            f"The data has {len(rows)} rows, too few for {plan.held_out_rows} held-out rows and "
            f"a batch of {plan.batch_size}.",
            "Use a smaller batch_size.",
        )
    return Splits(list(rows[plan.held_out_rows :]), list(rows[: plan.held_out_rows]))
