"""One call's readings, by the rule of its kind."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kit.devices.base import Coarseness
from kit.replay.limits import distance, norm
from kit.replay.operators import (
    allowance,
    calls,
    factorizations,
    foreign,
    leaning,
    measures,
    memory,
    numbers,
    saved,
    ties,
)
from kit.replay.operators.arrays import np, quietly
from kit.replay.operators.calls import Call, NotComparedError, Operand
from kit.replay.operators.distributions import judge_draws
from kit.replay.operators.kinds import OpKind, is_attention, kind_of, plain_name
from kit.replay.operators.measures import RIGHT, Reading, Rule
from kit.replay.operators.reference import Results, true_results

RULES = {
    OpKind.ELEMENTWISE: Rule(size=1.5, wild=4, bias=1.25, keeps_nan=True),
    OpKind.SUM: Rule(size=1.25, wild=10, bias=1, keeps_nan=True),
    OpKind.SCATTER: Rule(size=1.25, wild=10, bias=1),
    OpKind.COMPOUND: Rule(size=2, wild=10, bias=1.5),
}
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_PLAINLY_RIGHT = 0.5  # of the limit for a single rounding, which spares working out the spread
_CLEARLY_RIGHT = 0.7  # of the limit, so that chance alone does not put another device over it
_ANOTHER_FORM = 0.1  # of a result: fewer bits or another epsilon explain no more
_LIKE_THE_CPU = 10  # times its error


def worst(readings: Sequence[Reading]) -> Reading:
    return max(readings, key=lambda reading: reading.share, default=RIGHT)


class Judge:
    """Judge a call: give the worst reading of each result, or raise NotComparedError."""

    def __init__(self, coarseness: Sequence[Coarseness] = ()) -> None:
        self.coarseness = coarseness
        self._saved = saved.Saved()

    def stated(self, call: Call) -> Coarseness | None:
        dtype = str(call.dtype).removeprefix("torch.")
        if kind_of(call) not in RULES:
            return None
        return next((c for c in self.coarseness if c.covers(call.operator, dtype)), None)

    def rule(self, call: Call, result: str) -> Rule:
        rule, stated = RULES[kind_of(call)], self.stated(call)
        short = allowance.unit_of_factors(call) / 4 / allowance.FINE_UNIT
        bias = max(rule.bias, allowance.stated_bias(call, result, stated), short)
        return replace(rule, bias=bias)

    def in_step(self, call: Call, has_seen_all: bool = True) -> list[tuple[Call, list[Reading]]]:
        """Judge a call of the step.

        A backward call may also show that its forward call saved something wrong.
        """
        readings, unusual = self.alone(call), self._saved.behind(call)
        if unusual is None:
            if not has_seen_all and worst(readings).share > 1 and self._saved.may_be_unusual(call):
                raise NotComparedError(
                    "Its forward kernel saves results in a form of its own, so a sample of it "
                    "cannot be judged."
                )
            return [(call, readings)]
        again = self.alone(saved.with_true_inputs(call, unusual))
        if worst(again).share <= 1:
            return [(call, again)]
        is_faithful = worst(readings).share <= 1
        return [(call, readings), *([(unusual.call, unusual.readings)] if is_faithful else [])]

    def alone(self, call: Call, with_saved: bool = False) -> list[Reading]:
        kind = kind_of(call)
        with quietly():
            if kind is OpKind.UNSET:
                return [_allocation(call)]
            if kind is OpKind.RANDOM:
                drawn = replace(worst(judge_draws(call)), result=next(iter(call.results)))
                return [drawn, *memory.trespasses(call)]
            if not call.elements and "batch_norm" in plain_name(call.op):
                return [RIGHT]  # with no channels, the CPU's kernel kills the process
            if factorizations.has_equation(call):
                return [factorizations.residual(call), *memory.trespasses(call)]
            true = true_results(call)
            readings = self.against(call, true)
            if worst(readings).share > _PLAINLY_RIGHT and (short := _with_short_numbers(call)):
                other = self.against(call, true_results(short))
                readings = min(readings, other, key=lambda found: worst(found).share)
            if call.op.namespace != "aten" and worst(readings).share > 1:
                self._require_reference(call, true, worst(readings).share)
            private = [r for r in readings if r.result in saved.saved_results(call)]
            if with_saved:
                private = []
            elif worst(private).share > 1:
                self._saved.note(call, private, true)
            return [r for r in readings if r not in private] + memory.trespasses(call)

    def _require_reference(self, call: Call, true: Results, share: float) -> None:
        """Raise NotComparedError if another library's operator misses float64 on the CPU too.

        Its float64 call may compute something else, or in fewer bits. That excuses a device only if
        its `share` of the limit is like the CPU's.
        """
        repeated = foreign.on_cpu(call)
        on_cpu = worst(self.against(repeated, true)).share
        is_near = all(
            distance(repeated.results.get(name), wanted) <= _ANOTHER_FORM * norm(wanted)
            for name, wanted in true.items()
        )
        if is_near and on_cpu > _CLEARLY_RIGHT and share <= _LIKE_THE_CPU * on_cpu:
            raise NotComparedError(
                "On the CPU too it gives another result in float64, so the kit has no reference "
                "for it."
            )

    def against(self, call: Call, true: Results) -> list[Reading]:
        kind, stated = kind_of(call), self.stated(call)
        rule, readings, spreads = RULES.get(kind), [], None
        for name, wanted in true.items():
            if (got := call.results.get(name)) is None:
                if _is_asked_for(call, name) and wanted.numel():
                    readings.append(Reading("missing", 1, 0, "It is missing.", name))
                continue
            if problem := _wrong_form(call, name, got, wanted):
                readings.append(problem)
                continue
            if kind is OpKind.EXACT:
                wanted = ties.as_chosen(call, got, wanted)
            if kind is OpKind.EXACT or not numbers.is_real(got):
                got, wanted = ties.picked(call, got), ties.picked(call, wanted)
            pair = numbers.flat(got), numbers.flat(wanted)
            if rule is None or not numbers.is_real(call.results[name]):
                readings.append(replace(measures.exactness(*pair, got.dtype), result=name))
                continue
            unit = allowance.unit_of(got.dtype)
            reading = worst(
                measures.closeness(*pair, None, got.dtype, unit, rule, enough=_PLAINLY_RIGHT)
            )
            if reading.share > _PLAINLY_RIGHT:
                spreads = spreads or allowance.spreads(call, true, stated)
                room = _for_each_part(spreads[name], got)
                drift = leaning.drift(call, name, true, stated)
                leans = None if drift is None else _for_each_part(drift.nan_to_num(0, 0), got)
                own = self.rule(call, name)
                reading = worst(measures.closeness(*pair, room, got.dtype, unit, own, leans))
            if plain_name(call.op) in _PRODUCTS and got.element_size() == 2 and reading.share <= 1:
                slope = measures.slope(*pair, got.dtype, call.tensors[-1].shape[-2])
                is_plain = not (stated and stated.accumulates) and call.argument("alpha") in (
                    None,
                    1,
                )
                reading = worst([reading, *slope * is_plain])
            readings.append(replace(reading, result=name))
        return readings


def _for_each_part(values: Tensor, result: Tensor) -> numbers.Array:
    """Flatten the values, each twice for a complex result, which is judged as two real ones."""
    return numbers.flat(values).repeat(2) if result.is_complex() else numbers.flat(values)


def _is_asked_for(call: Call, name: str) -> bool:
    """Return whether the call's mask asks for this gradient.

    Autograd takes a missing one for zero.
    """
    mask = call.argument("output_mask") or call.argument("grad_input_mask") or ()
    return any(asked and name == f"result {number}" for number, asked in enumerate(mask))


def _allocation(call: Call) -> Reading:
    result, size = next(iter(call.results.values())), calls.asked_shape(call.arguments)
    right = size is None or list(result.shape) == list(size)
    right &= call.argument("dtype") in (None, result.dtype)
    return RIGHT if right else Reading("form", 1, 0, "It has the wrong shape or type.", "result")


def _wrong_form(call: Call, name: str, got: Tensor, true: Tensor) -> Reading | None:
    """Return a reading if the shape or type is wrong.

    A result in a shorter type would otherwise get that type's limits.
    """
    sentence = ""
    if got.shape != true.shape:
        sentence = f"It has the shape {list(got.shape)}, and not {list(true.shape)}."
    elif numbers.is_real(got) != numbers.is_real(true):
        sentence = f"It has the type {got.dtype}."
    elif got.is_floating_point() and name not in call.operands and call.op.namespace == "aten":
        asked = [value for value in call.arguments.values() if isinstance(value, torch.dtype)]
        types = asked or [tensor.dtype for tensor in call.tensors]
        units = [numbers.unit(dtype) for dtype in types if dtype.is_floating_point]
        if units and numbers.unit(got.dtype) > max(*units, allowance.FINE_UNIT):
            sentence = f"It has the type {got.dtype}, which is shorter than was asked for."
    return Reading("form", 1, 0, sentence, name) if sentence else None


def _with_short_numbers(call: Call) -> Call | None:
    """Round the call's numbers to its tensors' type, as a kernel may.

    Return None if that changes nothing.
    """
    dtype, changed, is_elementwise = call.dtype, [], kind_of(call) is OpKind.ELEMENTWISE
    if not dtype.is_floating_point or is_attention(call.op):
        return None

    def short(value: Any) -> Any:
        lone = value.before if isinstance(value, Operand) and not value.before.dim() else None
        number = float(lone) if lone is not None and lone.is_floating_point() else value
        is_number = isinstance(number, float) or (type(number) is int and is_elementwise)
        if not is_number or number != number:
            return value
        near = float(numbers.rounded(np.array(number), dtype))
        if near == number or abs(near - number) > abs(number) * numbers.unit(dtype):
            return value
        changed.append(value)
        return near if lone is None else Operand(torch.tensor(near, dtype=lone.dtype))

    arguments = calls.each(call.arguments, short)
    return replace(call, arguments=arguments) if changed else None
