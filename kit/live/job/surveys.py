"""Samples the operators of a step now and then, within a share of the job's time."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from kit.devices import Device
from kit.job.curves import CurveKeeper
from kit.replay.operators.examiner import Examiner
from kit.replay.operators.recorder import recording
from kit.replay.operators.sampler import Sampler
from kit.replay.operators.survey import Survey
from kit.watcher.operators.evidence import evidence_for

SHARE = 0.008  # of the job's time
_SAMPLE = 1 << 14  # values
# A short job of quick steps would hardly be sampled. It gets up to 5 ms a step, and 10 s in all.
_QUICK_STEP, _GRANT, _GRANTED_STEPS = 0.1, 0.05, 2000
# Under a dispatch mode, autograd derives these by another formula, which rounds otherwise.
_OTHER_FORMULA = ("aten.prod", "aten.cumprod", "aten._linalg_det")
_CLEAR = 3  # times a limit. Among a long job's many samples, one may pass it narrowly by chance.


class Surveys:
    def __init__(self, name_of: Callable[[nn.Module], str]) -> None:
        self.survey = Survey()  # of all steps
        self.shares = CurveKeeper("Share of the operators' limit", keeps_peak=True, limit=1)
        self.onsets: dict[str, tuple[int, int]] = {}  # by place: the last right step, and the next
        self._name_of = name_of
        self._sampler = Sampler(0, _SAMPLE, turn=0)
        self._examiner: Examiner | None = None
        self._open = ExitStack()
        self._seconds = deque[float](maxlen=9)  # of the latest plain steps
        self._credit, self._since, self._last_right = 0.0, time.perf_counter(), 0
        self._doubted: set[str] | None = None  # operators that the next step is to settle

    def begin(self, step: int, device: Device, lasting: Sequence[Any]) -> None:
        """Sample this step, if the time for it has been saved up."""
        if self._credit >= 0 or self._doubted:
            self._examiner = Examiner(device, evidence_for, self._sampler)
            self._examiner.tries_layouts = False
            self._examiner.survey.steps.append(step)
            self._open.enter_context(recording(self._examiner, self._name_of, lasting, eager=False))

    def before_backward(self) -> None:
        """Stop sampling if it would change this step's gradients."""
        survey = self._examiner.survey if self._examiner else Survey()
        if any(key[0] in _OTHER_FORMULA for key in (*survey.rows, *survey.not_compared)):
            self.pause()

    def pause(self) -> None:
        self._open.close()

    def end(self, step: int) -> bool:
        """Hear of the end of any step. Return whether it has shown a new fault."""
        self.pause()
        examiner, self._examiner = self._examiner, None
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        if not examiner:
            self._seconds.append(seconds)
            grant = _GRANT * (_QUICK_STEP - seconds) if step <= _GRANTED_STEPS else 0
            self._credit = min(self._credit + max(SHARE * seconds, grant), 0)
            return False
        # The first step is no measure, since it warms up.
        plain = statistics.median(self._seconds) if len(self._seconds) > 1 else 0
        # Far beyond the kit's own work, the time went to the job's, as to a checkpoint.
        extra = min(seconds - plain, 3 * (examiner.seconds + plain)) if plain else 0
        self._credit -= max(extra, examiner.seconds)
        self._sampler.next_step()
        return self._take(step, examiner.survey)

    def _take(self, step: int, found: Survey) -> bool:
        doubted, self._doubted = self._doubted, None
        known = {fault.operator for fault in self.survey.faults.values()} | (doubted or set())
        narrow = {f.operator for f in found.faults.values() if f.reading.share < _CLEAR}
        narrow |= found.unsteady.keys()
        is_clear = any(f.reading.share >= _CLEAR for f in found.faults.values())
        if narrow - known and not (is_clear or narrow & known):
            self._doubted = None if doubted else narrow
            return False
        new = found.faults.keys() - self.survey.faults.keys()
        self.onsets |= dict.fromkeys(new, (self._last_right, step))
        self._last_right = self._last_right if found.faults else step
        self.survey.absorb(found)
        self.shares.add(step, max((row.reading.share for row in found.rows.values()), default=0))
        return bool(new)
