"""Judges a compiled graph that draws random numbers, which no float64 twin can follow."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from kit.replay.derivatives.calls import Call, Kept
from kit.replay.derivatives.containing import COMMUNICATES, communicates
from kit.replay.derivatives.functions import coarsest, measured, type_name
from kit.replay.derivatives.slopes import Inputs, Point, flat, worst_slope
from kit.replay.derivatives.verdict import Kind, Slope, UnrepeatableError, Verdict
from kit.replay.limits import LIMITS

_MOST_INPUTS = 12  # that are judged, of one graph
_PATIENCE = 20  # seconds, after which no further one is


def judge_graph(call: Call, graph: torch.fx.GraphModule, dtypes: set[torch.dtype]) -> list[Verdict]:
    """Hold its gradients against the slope of its results, under one state of the generators.

    The code may stop a gradient on purpose. So the compiler is at fault only where the same graph,
    run eagerly, gives the slope of its own results.
    """
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    if any(communicates(node.target) for part in parts for node in part.graph.nodes):
        raise UnrepeatableError(COMMUNICATES)
    dtypes = dtypes | {leaf.values.dtype for leaf in call.leaves if isinstance(leaf, Kept)}
    code = graph.print_readable(False).lower()
    dtypes |= {
        LIMITS[p].dtype for kind, p in call.products.items() if kind == "matmul" or kind in code
    }
    dtype = coarsest(dtypes | {call.autocast or torch.float64})
    compiled, eager = _Pass(call, dtype), _Pass(replace(call, func=graph.forward), dtype)
    names = [node.name for node in graph.graph.nodes if node.op == "placeholder"]
    verdicts, deadline = [], time.monotonic() + _PATIENCE
    with call.apart():
        if not compiled.point.incoming.isfinite().all():
            raise UnrepeatableError("a gradient is not finite")
        if not torch.allclose(compiled.point.result, compiled.forward({}), 1e-3, 1e-5, True):
            raise UnrepeatableError("it gives another result under the same seed")
        places = [place for place, gradient in compiled.gradients.items() if gradient.any()]
        for place in places[:: -(-len(places) // _MOST_INPUTS) or 1]:
            verdict = measured(slope := compiled.slope(place))
            if slope.is_wrong and (control := eager.slope(place)).error > slope.error / 4:
                verdict = Verdict(Kind.UNJUDGED, "its own code stops or alters a gradient")
            elif slope.is_wrong and control.is_blind:
                verdict = measured(control)
            verdict.argument, verdict.precision = _plain(names[place]), type_name(dtype)
            verdicts.append(verdict)
            if (verdict.slope and verdict.slope.is_wrong) or time.monotonic() > deadline:
                break
    return verdicts


class _Pass:
    def __init__(self, call: Call, dtype: torch.dtype) -> None:
        self.call = call
        incoming = flat(list(call.incoming.values()))
        self.point = Point(self.forward, call.inputs(False), incoming, dtype, dtype)

    def forward(self, changed: Inputs) -> Tensor:
        return flat(self.call.run(self.call.arguments(changed)))

    @cached_property
    def gradients(self) -> Inputs:
        found = self.call.gradients(self.call.arguments({}))
        return {place: gradient for place, gradient in found.items() if gradient.isfinite().all()}

    def slope(self, place: int) -> Slope:
        gradient = self.gradients.get(place, torch.zeros_like(self.point.inputs[place]))
        return worst_slope(self.point, place, gradient.double())


def _plain(placeholder: str) -> str:
    """Return `0.weight` for dynamo's `l_self_modules_0_parameters_weight_`."""
    name = placeholder.lower().removeprefix("l_").removesuffix("_")
    parts = name.replace("_parameters_", "_modules_").split("_modules_")
    return ".".join(parts[1:] or parts)
