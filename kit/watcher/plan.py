"""Which steps the watcher checks and times. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kit.errors import InputError

BUDGET_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Plan:
    checked_steps: int | list[int] = 3  # how many, or their numbers, counted from 1
    timed_steps: int = 7  # unobserved, after the checked ones
    to_end: bool = False  # the loop is never stopped
    operators: bool | None = None  # None leaves that check to the device
    equivalences: bool = False
    # For a replay, beyond which it samples: memory in GB, and time. With no time, it never does.
    budget_gb: float | None = None
    budget_seconds: float | None = None
    backend: str | None = None  # for torch.compile, in place of the loop's own
    last_step: int | None = None  # after which the loop is stopped in any case

    # For a run that follows the first.
    purpose: Literal["check", "survey", "locate", "locate without dropout", "save", "match"] = (
        "check"
    )
    path: str = ""  # of the reference that is saved or matched
    failing: tuple[str, ...] = ()  # the checks of the first run's step replay

    def __post_init__(self) -> None:
        for name in ("budget_gb", "budget_seconds"):
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and value > 0):
                raise InputError(f"{name} is {value!r}.", "Give a number above zero.")
