"""Turns what a job's watcher has seen so far into this process's part of the run."""

from __future__ import annotations

import math
import os
import platform
import socket
import sys
import time
from collections import deque
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import nn

from kit.checks import table
from kit.checks.judge import not_applicable
from kit.errors import AbsentError, UnjudgedError
from kit.job.parts import Part
from kit.live.ranks import world
from kit.live.saving import installed_packages
from kit.replay.layout import count_non_finite
from kit.results import CaseResult, Check, Scope, Status
from kit.secrets import Secrets
from kit.tensors import is_dense
from kit.watcher.evidence import Evidence, Later
from kit.watcher.probes.lapses import LapseProbe
from kit.watcher.timing import TimedSteps

if TYPE_CHECKING:
    from kit.live.job.watcher import JobWatcher

CHECKS = ("finite", "loop", "operators")
_OTHERS = "A whole run gets only the checks that cost little. `kit run` makes this one."
_REAL = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_TIMED = 50  # of the latest steps


class Reporter:
    def __init__(self, watcher: JobWatcher) -> None:
        self.has_ended = False
        self._watcher, self._started = watcher, time.time()
        self._seconds, self._since = deque[float](maxlen=_TIMED), time.perf_counter()
        self._ranks, self._must_agree = (0, 1), False  # as they were while it trained

    def note_step(self) -> None:
        now = time.perf_counter()
        self._seconds.append(round(now - self._since, 6))
        self._since, self._ranks = now, world()
        self._must_agree = self._ranks[1] > 1 and self._watcher.digests.must_agree

    def part(self) -> Part:
        watcher, (rank, ranks) = self._watcher, self._ranks
        return Part(
            self._case(), self._started, socket.gethostname(), os.getpid(), rank, ranks,
            watcher.taken, self.has_ended, watcher.digests.by_step, self._must_agree,
            watcher.numbers.has_origin,
        )  # fmt: skip

    @cached_property
    def _constants(self) -> tuple[Secrets, dict[str, str]]:
        return Secrets([{"arguments": sys.argv[1:]}]), installed_packages()

    def _case(self) -> CaseResult:
        watcher, numbers = self._watcher, self._watcher.numbers
        case = CaseResult("job", Status.UNVALIDATED, crash=watcher.failure or None)
        if not (watcher.taken or numbers.wrong or watcher.failure or watcher.skipped.hopeless_step):
            return case
        evidence, (secrets, packages) = self._evidence(), self._constants
        made = {name: table.run_one(name, evidence) for name in CHECKS}
        made["operators"] = self._with_onset(made["operators"])
        made, case.warnings = secrets.hide_within(made), secrets.hide_within(evidence.warnings)
        case.checks = [made[n] if n in made else not_applicable(n, _OTHERS) for n in table.SHIPPED]
        warmup = max(2 - (watcher.taken - len(self._seconds)), 0)
        case.timing = TimedSteps(seconds=list(self._seconds), warmup=warmup).summary(0)
        curves = (keeper.curve() for keeper in (numbers.loss, numbers.norm, watcher.surveys.shares))
        return replace(
            case,
            packages=packages,
            scope=Scope("own", "", [*watcher.caveats, *self._caveats()]),
            device=watcher.device.describe(),
            python=platform.python_version(),
            interpreter=sys.executable,
            seconds=round(time.time() - self._started, 3),
            curves=[curve for curve in curves if curve.steps],
        )

    def _evidence(self) -> Evidence:
        watcher, numbers = self._watcher, self._watcher.numbers
        losses = dict(numbers.wrong) or ({"every loss": 0} if numbers.loss.curve().steps else {})
        if step := watcher.skipped.hopeless_step:
            losses[f"gradients of step {step}, which the loss scaler skips at any scale"] = math.nan
        evidence = Evidence(watcher.device, losses=losses, origin=numbers.origin, non_finite={})
        if self.has_ended and not (numbers.wrong or watcher.device.is_lazy):
            weights = {
                f"weight {n}": watcher.sharding.local(w) for n, w in enumerate(watcher.names.held())
            }
            total = sum(count_non_finite(weights, {}).values())
            buffers = {
                f"{name} at the end": count
                for model, masks in watcher.masks.items()
                for name, count in non_finite_buffers(model).items()
                if name not in masks
            }
            evidence.add(non_finite={"the weights at the end": total} | buffers if weights else {})
        for probe in watcher.probes:
            if probe.failure and not numbers.wrong:
                evidence.add(**{probe.part: Later(lambda p=probe: _raise(p.failure))})  # type: ignore[misc]
            elif isinstance(probe, LapseProbe):
                evidence.add(**{probe.part: Later(probe.so_far)})
        if watcher.surveys.survey.calls:
            evidence.add(survey=watcher.surveys.survey)
        else:
            evidence.add(survey=AbsentError(self._why_unsampled(), applies=True))
        return evidence

    def _why_unsampled(self) -> str:
        if self._watcher.may_listen:
            return "No step has been sampled so far."
        return (
            "To look at the operators of compiled code or a lazy device would change how they "
            "run. `kit run` judges them."
        )

    def _with_onset(self, check: Check) -> Check:
        for finding in check.findings:
            if onset := self._watcher.surveys.onsets.get(finding.where):
                right, wrong = onset
                before = f", and not at the sampled step before, {right:,}" * bool(right)
                sentence = f"It first showed at step {wrong:,}{before}."
                if finding.where == check.where:
                    check.detail = check.detail.replace(
                        finding.detail, f"{finding.detail} {sentence}"
                    )
                finding.detail += f" {sentence}"
                finding.evidence |= {"first wrong step": wrong, "last right step": right}
        return check

    def _caveats(self) -> list[str]:
        watcher = self._watcher
        if watcher.device.is_lazy:
            return [
                "On a lazy device only the loss and the loop are watched, and no tensor is read."
            ]
        if watcher.has_compiled:
            return ["Inside compiled code, no operator is sampled and no layer's mode is watched."]
        return []


def non_finite_buffers(model: nn.Module) -> dict[str, int]:
    """Count the NaNs and infinities of each buffer that has any. Each is tested where it lies."""
    real = ((n, b) for n, b in model.named_buffers() if is_dense(b) and b.dtype in _REAL)
    counts = {name: int((~b.isfinite()).sum()) for name, b in real if not b.is_meta}
    return {name: count for name, count in counts.items() if count}


def _raise(cause: str) -> None:
    raise UnjudgedError(cause)
