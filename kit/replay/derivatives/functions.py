"""Judges the gradients that an autograd.Function gave in a step, by its forward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kit.replay.derivatives import intents
from kit.replay.derivatives.calls import Call, Kept
from kit.replay.derivatives.containing import Containing, is_in_bytes
from kit.replay.derivatives.slopes import Inputs, Point, flat, worst_slope
from kit.replay.derivatives.verdict import Kind, Slope, UnrepeatableError, Verdict
from kit.replay.float64 import Widening
from kit.replay.loop.variables import reachable_kept

_SHORT = (torch.bfloat16, torch.float16, torch.float32)  # coarsest first
_ALIKE = 0.05  # further apart, two results are not one function's in two precisions
_DRAWS_ANEW = (
    "It runs a part of the model that draws random numbers, and seems to draw them anew.",
    "Restore the generators before recomputing, as torch's checkpoint does with "
    "preserve_rng_state=True.",
)
_JUMPS = "Its forward pass jumps, so that may be a surrogate gradient."
_STRAIGHT_THROUGH = "a straight-through estimator"


def judge_function(
    call: Call, gradients: dict[int, Tensor | None], names: dict[int, str], owners: list[Any]
) -> list[Verdict]:
    """Return a verdict for each gradient. What the code of `owners` changes is put back."""
    with call.apart(), reachable_kept([*owners, *call.leaves]):
        verdicts = _judge_call(call, gradients, names)
        if all(v.kind is Kind.MEASURED and not _fails(v) for v in verdicts):
            with suppress(Exception):  # it may insist on those weights
                return _away_from_ones(call, gradients, names) or verdicts
    return verdicts


def _away_from_ones(
    call: Call, gradients: dict[int, Tensor | None], names: dict[int, str]
) -> list[Verdict]:
    """Return what fails once fresh scales have other values: a factor of 1 hides its absence."""
    leaves, generator = list(call.leaves), torch.Generator().manual_seed(0)
    scales = [
        at for at in gradients if leaves[at].is_leaf and leaves[at].values.sub(1).abs().max() < 0.02
    ]
    if not scales or call.models or gradients.keys() != names.keys():
        return []
    for place in scales:
        values = leaves[place].values.cpu()
        drawn = 0.5 + torch.rand(values.shape, generator=generator) / 4
        leaves[place] = replace(leaves[place], values=drawn.to(values.dtype))
    moved = replace(call, leaves=leaves)
    repeating = _Repeating(moved)
    moved.results = dict(zip(call.incoming, repeating.results(False, {}), strict=True))
    found = repeating.gradients(False)
    failing = list(filter(_fails, _judge_call(moved, {at: found.get(at) for at in names}, names)))
    for verdict in failing:
        verdict.note = f"That is with {names[scales[0]]} moved away from 1, as training will do."
    return failing


def _judge_call(
    call: Call, gradients: dict[int, Tensor | None], names: dict[int, str]
) -> list[Verdict]:
    results = [flat([call.results[place]]) for place in call.incoming]
    both = [*call.incoming.values(), *gradients.values()]
    if not all(gradient is None or gradient.isfinite().all() for gradient in both):
        raise UnrepeatableError("a gradient is not finite")
    repeating, seen, verdicts = _Repeating(call), torch.cat(results), []
    own = _own_point(repeating, seen)
    is_compressed, wide = (
        repeating.containing.rounds_to_bytes,
        _wide_point(repeating, own, seen),
    )
    for place, given in gradients.items():
        point, shape = wide or own, own.inputs[place].shape
        gradient = torch.zeros(shape).double() if given is None else flat([given]).view(shape)
        verdict = _judge(point, place, gradient, list(map(len, results)), is_compressed)
        if _fails(verdict) and call.models:
            verdict.note, verdict.cure = _DRAWS_ANEW
        elif _fails(verdict) and given is None:
            verdict.note = "It returns None for it, though the result depends on it."
        elif _fails(verdict) and wide and _is_only_rounding(repeating, wide, place, gradient):
            verdict = Verdict(Kind.UNJUDGED, "it is right in float64 only")
        verdict.argument, verdict.precision = names[place], type_name(point.dtype)
        verdicts.append(verdict)
    _excuse_quantizers(verdicts, is_compressed)
    return verdicts


def _excuse_quantizers(verdicts: list[Verdict], is_compressed: bool) -> None:
    """Soften the verdicts beside a surrogate, which often pretend that nothing was rounded."""
    surrogates = [v for v in verdicts if v.kind in (Kind.INTENDED, Kind.DOUBTFUL) and v.slope]
    has_estimator = any(verdict.note == _STRAIGHT_THROUGH for verdict in verdicts)
    for verdict in verdicts:
        if verdict.note == _JUMPS and has_estimator:  # as a learnt step size's
            verdict.kind, verdict.note = Kind.INTENDED, _STRAIGHT_THROUGH
        elif _fails(verdict) and is_compressed:
            verdict.kind, verdict.note = Kind.UNJUDGED, "it rounds to 8 bits for its backward pass"
        elif _fails(verdict) and surrogates:
            verdict.kind = Kind.DOUBTFUL
            verdict.note = (
                f"That may belong to its surrogate gradient for {surrogates[0].argument}."
            )


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    found = {dtype.to_real() if dtype.is_complex else dtype for dtype in dtypes}
    return next((dtype for dtype in _SHORT if dtype in found), torch.float64)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def measured(slope: Slope) -> Verdict:
    if slope.is_blind:
        return Verdict(Kind.UNJUDGED, "its slope is lost in rounding or among kinks")
    return Verdict(Kind.MEASURED, slope=slope)


def _fails(verdict: Verdict) -> bool:
    return verdict.kind is Kind.MEASURED and bool(verdict.slope and verdict.slope.is_wrong)


class _Repeating:
    """Run a call again, in its own types or in float64, with no effect outside."""

    def __init__(self, call: Call) -> None:
        self.call, self.containing = call, Containing(call.products)

    def forward(self, is_wide: bool, changed: Inputs) -> Tensor:
        return flat(self.results(is_wide, changed))

    def results(self, is_wide: bool, changed: Inputs) -> list[Tensor]:
        with self._given(changed, is_wide) as arguments:  # copied before a buffer is put back
            return [result.detach().clone() for result in self.call.run(arguments, is_wide)]

    def gradients(self, is_wide: bool) -> Inputs:
        with self._given({}, is_wide) as arguments:
            return self.call.gradients(arguments, is_wide)

    @contextmanager
    def _given(self, changed: Inputs, is_wide: bool) -> Iterator[list[Any]]:
        arguments = self.call.arguments(changed, is_wide)
        widening = Widening(_SHORT).running() if is_wide else nullcontext()
        with self.containing.around(arguments), widening:
            yield arguments


def _own_point(repeating: _Repeating, seen: Tensor) -> Point:
    """Return the forward pass in its own types, if it gives again what the step saw."""
    call, containing, again = repeating.call, repeating.containing, repeating.forward(False, {})
    tensors = [leaf.values for leaf in call.leaves if isinstance(leaf, Kept)]
    dtypes = containing.dtypes | {tensor.dtype for tensor in tensors}
    dtypes |= {call.autocast} if call.autocast and containing.is_opaque else set()
    if containing.is_opaque and any(map(is_in_bytes, tensors)):
        dtypes.add(torch.bfloat16)  # to which kernels decode packed weights
    dtype = coarsest(dtypes)
    backward_dtype = coarsest({dtype, call.backward_autocast or dtype})
    if containing.is_opaque and call.generators.place.type != "cpu":
        backward_dtype = coarsest({backward_dtype, torch.float16})  # Triton's products are TF32
    forward, incoming = partial(repeating.forward, False), flat(list(call.incoming.values()))
    point = Point(forward, call.inputs(False), incoming, dtype, backward_dtype)
    share = min(16 * torch.finfo(backward_dtype).eps, _ALIKE)
    if not (_agree(point, again, seen, share) and _agree(point, point.result, again, share)):
        raise UnrepeatableError("its forward pass gives another result when it is run again")
    return point


def _wide_point(repeating: _Repeating, own: Point, seen: Tensor) -> Point | None:
    """Return the forward pass in float64, or in the coarsest type that it then still casts to."""
    if own.dtype is torch.float64 or repeating.containing.is_opaque:
        return None
    repeating.containing.dtypes = set()
    wide = replace(own, forward=partial(repeating.forward, True))
    with suppress(Exception):  # it has no such form
        if _agree(own, wide.result, seen, _ALIKE):
            wide.inputs, wide.dtype = (
                repeating.call.inputs(True),
                coarsest(repeating.containing.dtypes),
            )
            wide.noise = float(own.weighted(wide.result - seen).norm())
            return wide
    return None


def _agree(point: Point, one: Tensor, other: Tensor, share: float) -> bool:
    distance = float(point.weighted(one - other).norm()) if one.shape == other.shape else math.inf
    return distance <= share * point.size


def _is_only_rounding(repeating: _Repeating, wide: Point, place: int, gradient: Tensor) -> bool:
    """Return whether the code that gave this gradient gives the derivative in float64."""
    with suppress(Exception):  # it has no such form
        if (repeating.gradients(False)[place] - gradient).norm() <= 1e-4 * gradient.norm():
            return not worst_slope(wide, place, repeating.gradients(True)[place]).is_wrong
    return False


def _judge(
    point: Point, place: int, gradient: Tensor, sizes: list[int], is_compressed: bool
) -> Verdict:
    slope = worst_slope(point, place, gradient)
    if not (slope.is_wrong or slope.is_blind):
        return measured(slope)
    if part := intents.passes_on_unchanged(point, place, sizes):
        return _of_identity(point, gradient, part, slope)
    is_through = intents.is_straight_through(gradient, point.incoming)
    is_flat = slope.is_wrong and not slope.true
    if is_flat or intents.jumps(point, place):
        if is_through or is_flat or not gradient.any():
            what = _STRAIGHT_THROUGH if is_through else "a surrogate or auxiliary gradient"
            return Verdict(Kind.INTENDED, what, slope=slope)
        if is_compressed:
            return Verdict(Kind.INTENDED, "a surrogate for a rounding to 8 bits", slope=slope)
        if slope.is_wrong:
            return Verdict(Kind.DOUBTFUL, _JUMPS, slope=slope)
    if slope.is_wrong and intents.passes_through_a_clamp(point, place, gradient):
        note = "It passes a gradient where it clamps or masks, as some estimators do on purpose."
        return Verdict(Kind.DOUBTFUL, note, slope=slope)
    verdict = measured(slope)
    if slope.is_wrong:
        verdict.note = _likely_cause(point, place, gradient, slope)
    return verdict


def _of_identity(point: Point, gradient: Tensor, part: slice, slope: Slope) -> Verdict:
    """Name what it does to the gradient, which is all that such a Function is for."""
    factor = intents.factor_between(gradient, point.incoming[part], point.backward_dtype)
    if factor is None:
        size = gradient.numel()
        others = point.incoming.split(size) if len(point.incoming) % size == 0 else ()
        if any(torch.equal(gradient.flatten(), other) for other in others):
            return Verdict(Kind.MEASURED, "It is another result's gradient.", slope=slope)
        return Verdict(Kind.INTENDED, "an identity that alters the gradient")
    what = "a gradient reversal" if factor < 0 else "a gradient scaling"
    return Verdict(Kind.INTENDED, f"{what}, by {factor:.3g}")


def _likely_cause(point: Point, place: int, gradient: Tensor, slope: Slope) -> str:
    factor = slope.claimed / slope.true if slope.true else 0
    if factor and not worst_slope(point, place, gradient / factor).is_wrong:
        return f"It is {factor:.4g} times the derivative."
    for unweighted in (
        torch.ones_like(point.incoming),
        point.incoming[:1].expand_as(point.incoming),
    ):
        found = worst_slope(replace(point, incoming=unweighted), place, gradient)
        if not (found.is_wrong or found.is_blind):
            return "It would be right if the incoming gradient were the same everywhere."
    return ""
