"""`with kit.watch():` checks a loop in the user's own process. It needs torch alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from kit.devices import Device
from kit.errors import InputError
from kit.live.block import Block
from kit.live.job.block import JobBlock
from kit.live.options import Options
from kit.live.run import Run
from kit.watcher.plan import BUDGET_SECONDS

__all__ = ["Run", "watch"]


def watch(
    *,
    device: str | Device | None = None,
    checked_steps: int | Sequence[int] | None = None,
    operators: bool | None = None,
    equivalences: bool = False,
    allow: str | Sequence[str] = (),
    name: str | None = None,
    budget_gb: float | None = None,
    budget_seconds: float = BUDGET_SECONDS,
    whole_run: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> AbstractContextManager[Run]:
    """Check the training that a `with` block does, and let it run to its end.

        with kit.watch() as run:
            trainer.train()
        run.assert_ok()

    device: a name such as "cuda", or an adapter. By default, wherever the weights are.
    checked_steps: how many, or their numbers from 1. By default three, or all of a shorter block.
    operators: whether to judge each operator of one more step. By default the device decides.
    equivalences: whether to check padding, caching and their like, on a Hugging Face model.
    allow: intended findings, as CHECK or CHECK:PLACE, beside those of `[tool.kit] allow`.
    name: of the case in a saved run. By default that of the calling function or file.
    budget_gb, budget_seconds: of the host, for the replay. Beyond them the kit samples.
    whole_run: follow every step with the cheap checks, and change nothing, as `kit watch` does.
    out: the folder that a whole run keeps current. By default a new one under outputs/.
    """
    __tracebackhide__ = True
    caller = sys._getframe(1)
    options = Options.read(
        device,
        checked_steps,
        operators,
        equivalences,
        allow,
        name,
        (budget_gb, budget_seconds),
        caller,
    )
    if not whole_run:
        if out is not None:
            raise InputError("out is for whole_run=True.", "Call run.save(folder) after the block.")
        return Block(options)
    if device or checked_steps or equivalences or operators is not None:
        raise InputError(
            "A whole run takes no device, checked_steps, operators or equivalences.",
            "Leave them out, or check a few steps in a block of its own.",
        )
    return JobBlock(replace(options, out=None if out is None else Path(out).expanduser()))
