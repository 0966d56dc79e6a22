"""Judges calls as they reach the host, repeats the distinct ones, and keeps the survey."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kit.devices import Device
from kit.errors import headline
from kit.replay.operators.bench import Bench, unobserved
from kit.replay.operators.calls import BrokenReferenceError, Call, NotComparedError
from kit.replay.operators.judging import Judge, worst
from kit.replay.operators.kinds import Kind, kind_of
from kit.replay.operators.layouts import layouts_for
from kit.replay.operators.measures import Reading
from kit.replay.operators.shrinking import shrunk
from kit.replay.operators.survey import Survey

# Further measurements of a failing result, which tell a documented fault from another.
Explain = Callable[[Judge, Call, Reading], dict[str, float]]

_MOST_REPEATED = 1 << 18  # elements of a call that waits to be repeated
_LARGEST_KEPT = 1 << 22  # where it cannot be cut


class Examiner:
    def __init__(self, device: Device, explain: Explain | None = None) -> None:
        self.bench, self.judge, self.survey = Bench(device), Judge(device.coarseness), Survey()
        self.explain = explain
        self.examples: dict[str, Call] = {}  # for each fault's place
        self._distinct: dict[str, Call] = {}
        # A lazy device's compiler may skip a rounding between two operators, so that a call's
        # inputs were not quite those that are read. What fails there is made again by itself.
        self._suspects: list[Call] | None = [] if device.is_lazy else None

    def judge_waiting(self) -> None:
        for call in self.bench.collect():
            try:
                judged = self.judge.in_step(call)
            except Exception as error:  # which must not end the user's step
                self._leave_out(call, error)
                continue
            for subject, readings in judged:
                if self._suspects is not None and worst(readings).share > 1 and subject is call:
                    self._suspects.append(call)
                else:
                    self._keep(subject, readings, is_new=subject is call)

    def finish(self) -> Survey:
        with unobserved():
            self.judge_waiting()
        suspects, self._suspects = self._suspects or [], None
        for call in suspects:
            self._repeat(call, "")
        with unobserved():
            self.judge_waiting()
        failing = {fault.operator for fault in self.survey.faults.values()}
        for call in list(self._distinct.values()):
            for layout in layouts_for(call) if call.operator not in failing else ():
                self._repeat(call, layout)
        with unobserved():
            self.judge_waiting()
        self._distinct.clear()
        for place, call in list(self.examples.items()):
            if call.layout and place in self.survey.faults:
                self._acquit_layout(place, call)
        return self.survey

    def _leave_out(self, call: Call, error: Exception) -> None:
        if not isinstance(error, NotComparedError):
            self.survey.unjudged[call.operator, headline(error)] += 1
        elif call.layout:
            pass  # the kit cut its inputs, and the call that it repeats was counted
        elif isinstance(error, BrokenReferenceError):
            self.survey.unjudged[call.operator, str(error)] += 1
        else:
            self.survey.not_compared[call.operator, str(error)] += 1

    def _acquit_layout(self, place: str, call: Call) -> None:
        """A repeat may have failed for another reason, such as its smaller shapes."""
        with unobserved():
            plain = replace(call.with_tensors(Tensor.contiguous), layout="")
        try:
            made = self.bench.once(plain)
        except RuntimeError:
            return
        with unobserved():
            if worst(readings := self.judge.alone(made)).share > 1:
                del self.survey.faults[place], self.examples[place]
                self._keep(made, readings, is_new=False)

    def _repeat(self, call: Call, layout: str) -> None:
        try:
            self.bench.repeat(call, layout)
        except RuntimeError:
            if layout:  # a refusal is loud, so it mis-trains nothing
                self.survey.refused[call.operator] += 1
            else:
                self._keep(call, self.judge.alone(call), is_new=True)
        if self.bench.is_due:
            with unobserved():
                self.judge_waiting()

    def _keep(self, call: Call, readings: list[Reading], is_new: bool) -> None:
        self.survey.add(call, worst(readings), is_new)
        if stated := self.judge.stated(call):
            self.survey.notes.add(stated.reason)
        for reading in (reading for reading in readings if reading.share > 1):
            evidence = self.explain(self.judge, call, reading) if self.explain else {}
            place = self.survey.add_fault(call, reading, evidence)
            if self.survey.faults[place].reading is reading:
                self.examples[place] = call
        if not call.layout and layouts_for(call):
            key = self._distinguishing(call)
            earlier = self._distinct.get(key)
            if earlier is None or len(layouts_for(earlier)) < len(layouts_for(call)):
                inputs = call.with_tensors(lambda tensor: tensor)
                small = shrunk(inputs, lambda _: True, _MOST_REPEATED)
                if small.elements <= _LARGEST_KEPT:
                    self._distinct[key] = small

    def _distinguishing(self, call: Call) -> str:
        """A lazy device compiles each shape anew, and has no strides for a shape to bear on."""
        if self.bench.device.is_lazy:
            return f"{call.op} {call.dtype}"
        if kind_of(call) in (Kind.ELEMENTWISE, Kind.EXACT):
            return call.signature(lambda tensor: [side > 1 for side in tensor.shape])
        return call.signature()
