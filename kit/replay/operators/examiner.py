"""Judges calls as they reach the host, repeats the distinct ones, and keeps the survey."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from kit.devices import Device
from kit.errors import headline
from kit.replay.operators import calls
from kit.replay.operators.bench import CallRunner, unobserved
from kit.replay.operators.calls import BrokenReferenceError, Call, NotComparedError
from kit.replay.operators.judging import Judge, worst
from kit.replay.operators.kinds import OpKind, kind_of
from kit.replay.operators.layouts import layouts_for
from kit.replay.operators.measures import Reading
from kit.replay.operators.sampler import Sampler
from kit.replay.operators.shrinking import shrunk
from kit.replay.operators.survey import UNREPEATABLE, Survey

# Further measurements of a failing result, which tell a documented fault from another.
Explain = Callable[[Judge, Call, Reading], dict[str, float]]

_MOST_REPEATED = 1 << 18  # elements of a call that waits to be repeated
_LARGEST_KEPT = 1 << 22  # where it cannot be cut
_GROSS = 4  # times its limit, which no order of a sum's terms explains
_TRIES = 3  # of a failing call by itself, since a race does not show each time


class Examiner:
    tries_layouts = True

    def __init__(
        self, device: Device, explain: Explain | None = None, sampler: Sampler | None = None
    ) -> None:
        self.sampler = sampler or Sampler()
        self.bench, self.judge, self.survey = CallRunner(device), Judge(device.coarseness), Survey()
        self.explain = explain
        self.seconds, self._depth = 0.0, 0  # of the kit's own work
        self.examples: dict[str, Call] = {}  # for each fault's place
        self._distinct: dict[str, Call] = {}
        self._suspects: list[tuple[Call, list[Reading]]] = []  # they failed in the step

    @contextmanager
    def containing(self, op: Any, layout: str = "") -> Iterator[None]:
        """Keep an exception of the kit's out of the user's step, and note it for the verdict."""
        began, self._depth = time.perf_counter(), self._depth + 1
        try:
            yield
        except NotComparedError as error:
            if not layout:  # else the kit cut its inputs, and the call that it repeats was counted
                is_broken = isinstance(error, BrokenReferenceError)
                counts = self.survey.unjudged if is_broken else self.survey.not_compared
                counts[_name(op), str(error)] += 1
        except Exception as error:
            self.survey.unjudged[_name(op), headline(error)] += 1
        finally:
            self._depth -= 1
            self.seconds += 0 if self._depth else time.perf_counter() - began

    def judge_waiting(self) -> None:
        """Judge the calls that were made so far. It never raises."""
        with self.containing("the device's results"), unobserved():
            for call in self.bench.collect():
                with self.containing(call.op, call.layout):
                    self._judge(call)
        if not self.bench.device.is_lazy:  # at once, under the settings that the call had
            self._try_suspects()

    def finish(self) -> Survey:
        self.judge_waiting()
        self._try_suspects()
        failing = {fault.operator for fault in self.survey.faults.values()}
        for call in list(self._distinct.values()):
            for layout in layouts_for(call) if call.operator not in failing else ():
                self._repeat(call, layout)
        self.judge_waiting()
        self._distinct.clear()
        for place, call in list(self.examples.items()):
            if call.layout and place in self.survey.faults:
                with self.containing(call.op, call.layout):
                    self._acquit_layout(place, call)
        return self.survey

    def _judge(self, call: Call) -> None:
        for subject, readings in self.judge.in_step(call, self.sampler.allowance > 0):
            # A draw cannot be made again without moving the user's generator.
            can_repeat = subject is call and not call.layout and kind_of(call) is not OpKind.RANDOM
            if can_repeat and worst(readings).share > 1:
                self._suspects.append((call, readings))
            else:
                self._keep(subject, readings, is_new=subject is call)

    def _try_suspects(self) -> None:
        """Make each failing call again by itself. Only one that fails again accuses its kernel."""
        suspects, self._suspects = self._suspects, []
        if self.bench.device.is_lazy and suspects:
            self._replace_by_repeats(suspects)
            return
        for call, readings in suspects:
            with self.containing(call.op):
                is_accused = any(f.operator == call.operator for f in self.survey.faults.values())
                if is_accused or any(self._fails_alone(call) for _ in range(_TRIES)):
                    with unobserved():
                        self._keep(call, readings, is_new=True)
                elif kind_of(call) is OpKind.VIEW:
                    raise NotComparedError("Something else wrote to the memory that it views.")
                elif _is_unrepeatable(call, readings):
                    self.survey.add(call, reading := worst(readings))
                    self.survey.add_fault(call, reading, {UNREPEATABLE: 1})
                else:
                    self.survey.unsteady[call.operator] += 1

    def _fails_alone(self, call: Call) -> bool:
        made = self.bench.once(call)
        with unobserved():
            return worst(self.judge.in_step(made)[0][1]).share > 1

    def _replace_by_repeats(self, suspects: list[tuple[Call, list[Reading]]]) -> None:
        """Judge a repeat of each failing call in its place.

        A compiler may skip a rounding between two operators, so that a call's inputs were not quite
        those that were read.
        """
        for call, readings in suspects:
            try:
                self.bench.repeat(call)
            except Exception:
                self._suspects.append((call, readings))
        self.judge_waiting()
        failing, self._suspects = self._suspects, []
        for call, readings in failing:
            with self.containing(call.op), unobserved():
                self._keep(call, readings, is_new=True)

    def _acquit_layout(self, place: str, call: Call) -> None:
        """Blame no layout for a repeat that fails when contiguous too, as for its shapes."""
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
        except Exception:  # a refusal is loud, so it mis-trains nothing
            self.survey.refused[call.operator] += 1
        if self.bench.is_due:
            self.judge_waiting()

    def _keep(self, call: Call, readings: list[Reading], is_new: bool) -> None:
        call.whole = None  # the device's own tensors
        self.survey.add(call, worst(readings), is_new)
        if call.products:
            self.survey.notes.add(f"Float32 products were held to {call.products}, as it was set.")
        if stated := self.judge.stated(call):
            self.survey.notes.add(stated.reason)
        for reading in (reading for reading in readings if reading.share > 1):
            evidence = self.explain(self.judge, call, reading) if self.explain else {}
            place = self.survey.add_fault(call, reading, evidence)
            if self.survey.faults[place].reading is reading:
                self.examples[place] = call
        if self.tries_layouts and not (call.layout or call.is_further) and layouts_for(call):
            key = self._distinguishing(call)
            earlier = self._distinct.get(key)
            if earlier is None or len(layouts_for(earlier)) < len(layouts_for(call)):
                inputs = call.with_tensors(lambda tensor: tensor)
                small = shrunk(inputs, lambda _: True, _MOST_REPEATED)
                if small.elements <= _LARGEST_KEPT:
                    self._distinct[key] = small

    def _distinguishing(self, call: Call) -> str:
        """Return the key under which one call is kept for repeats.

        A lazy device compiles each shape anew, and has no strides for a shape to bear on.
        """
        if self.bench.device.is_lazy:
            return f"{call.op} {call.dtype}"
        if kind_of(call) in (OpKind.ELEMENTWISE, OpKind.EXACT):
            return call.signature(lambda tensor: [side > 1 for side in tensor.shape])
        return call.signature()


def _name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op))


def _is_unrepeatable(call: Call, readings: list[Reading]) -> bool:
    """Return whether only the device can be why a wrong call was right when it was repeated.

    Another thread may have changed an input, or memory that the call wrote to. And a sample that
    is made by itself has other shapes than the whole call.
    """
    is_same_call = bool(call.whole) or not call.whole_shapes
    is_alone = not (calls.written(call.op) or any(r.measure == "touched" for r in readings))
    return is_same_call and is_alone and worst(readings).share > _GROSS
