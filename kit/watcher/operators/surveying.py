"""Takes the survey of one step, whoever drives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from kit.devices import Device
from kit.records import write_record
from kit.replay import state
from kit.replay.operators.examiner import Examiner
from kit.replay.operators.recorder import recording
from kit.replay.operators.sampler import Sampler
from kit.replay.operators.survey import Reproducer, Survey
from kit.watcher.operators.evidence import evidence_for
from kit.watcher.operators.reproducing import reproducer, reproducers

USUAL_STEP = 2  # the first in which an optimizer has a state


class Surveyor:
    def __init__(self, device: Device, sampler: Sampler | None = None) -> None:
        self._examiner = Examiner(device, evidence_for, sampler)

    def follow(self, earlier: Surveyor) -> None:
        """Judge backward calls by what the forward calls under another surveyor have saved."""
        self._examiner.judge = earlier._examiner.judge

    def watching(
        self, step: int, name_of: Callable[[nn.Module], str], lasting: Sequence[Any] | None = None
    ) -> AbstractContextManager[None]:
        self.begin(step)
        return recording(self._examiner, name_of, lasting)

    def begin(self, step: int) -> None:
        self._examiner.survey.steps.append(step)
        write_record("progress", f"Judging each operator of step {step}")

    def finish(self, reproduce: bool = True) -> Survey:
        with torch.random.fork_rng(devices=[]):
            survey = self._examiner.finish()
            if reproduce:
                survey.reproducers = reproducers(self._examiner)
        return survey

    def reproducer(self, place: str) -> Reproducer | str:
        """Return a script that shows one fault of the finished survey, or why there is none."""
        return reproducer(self._examiner, place)


def names_in(model: nn.Module) -> Callable[[nn.Module], str]:
    names = {module: state.plain_name(name) for name, module in model.named_modules()}
    return lambda module: names.get(module, type(module).__name__)
