"""Follow which weights each tensor of a checked step depends on, and where its gradient stops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from kit.private.torch import is_fwd_grad_enabled
from kit.replay.loop import operations
from kit.replay.operation import Operation
from kit.tensors import node_of
from kit.watcher.probes.probe import Probe
from kit.watcher.probes.sites import Site

NO_GRAD, CHECKPOINT, NUMBER = "no_grad", "checkpoint", "number"
_UNKNOWN = 1  # the bit of the weights behind code that was not heard
# Only their first argument's values count, or none.
_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_ADDING = {"add", "add_", "sub", "sub_", "rsub", "__rsub__", "stack"}
_SCALING = {"mul", "mul_", "div", "div_", "neg", "mean", "sum", "detach", "float", "to", "squeeze"}
_READS = {"item", "__float__", "tolist", "numpy"}


@dataclass(frozen=True)
class Cut:
    """A place where a value goes on, and its gradient does not."""

    how: str  # a function's name, NO_GRAD, CHECKPOINT or NUMBER
    site: Site
    is_input: bool = False  # to a layer that trains, where a mere target is not


@dataclass(frozen=True)
class _Origin:
    """The weights behind a tensor. Each has a bit, so no graph is walked or kept alive."""

    live: int = 0
    cuts: dict[Cut, int] = field(default_factory=dict)
    # Of a number: the terms that it adds up, and the cuts of those that have no gradient.
    terms: frozenset[object] = frozenset()
    dead: frozenset[tuple[Cut, Site]] = frozenset()


@dataclass
class Flows:
    cut_off: dict[Cut, set[Tensor]]  # weights that move the loss, behind each cut
    dead_terms: list[tuple[Cut, Site]]  # with where each is added to the loss
    last: set[Tensor]  # the weights that come after some that an optimizer holds, and before none


class Flow(Probe):
    part = "flows"

    def start(self) -> None:
        self._origins = WeakIdKeyDictionary()
        self._bits: dict[Tensor, int] = {}
        self._behind: dict[Tensor, int] = {}  # by weight: those behind what it is applied to
        self._cut_off: dict[Cut, int] = {}
        self._dead: dict[tuple[Cut, Site], None] = {}
        self._numbers: dict[Cut, set[float]] = {}  # that were added to a loss
        self._has_gradient = True  # outside any autograd.Function
        self._has_read = False  # a value that depends on weights, since the last backward pass

    def after_call(self, call: Operation, result: Any) -> None:
        unheard = [t for t in operations.tensors_in(result) if t not in self._origins]
        if unheard and self.is_checked:
            self._pass_on("", [*operations.tensors_of(call), *call.args[0].parameters()], unheard)

    def after_function(self, call: Operation, result: Any) -> None:
        name = operations.attribute(call.func) or getattr(call.func, "__name__", "")
        if is_fwd_grad_enabled():
            self._has_gradient = torch.is_grad_enabled()
        if name in ("grad", "requires_grad_") or name.endswith("_like") or name.startswith("new_"):
            return
        inputs = operations.tensors_of(call)[: 1 if name in _FIRST_ONLY else None]
        if name in _READS:
            self._has_read |= any(o.live or o.cuts for o in map(self._origin, inputs))
        outputs = [*operations.tensors_in(result), *operations.targets(call)]
        known = [self._origin(tensor) for tensor in inputs]
        if (origin := self._pass_on(name, inputs, outputs)) and _is_loss_like(
            name, inputs, outputs
        ):
            self._origins[outputs[0]] = self._as_sum(name, call, known, origin)
        elif name in ("tensor", "as_tensor") and (cut := self._number(call.args[:1])):
            self._origins[result] = _Origin(cuts={cut: _UNKNOWN})

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        self._has_read = False
        for origin in filter(None, map(self._origins.get, roots)) if self.is_checked else ():
            self._cut_off = _merged([self._cut_off, origin.cuts])
            self._dead |= dict.fromkeys(origin.dead)

    def after_update(self, optimizer: Optimizer) -> None:
        self._has_read = False

    def result(self) -> Flows:
        cut_off = {cut: set(self._weights(bits)) for cut, bits in self._cut_off.items()}
        # The same number at every step is a constant.
        dead = [(c, at) for c, at in self._dead if c.how != NUMBER or len(self._numbers[c]) > 1]
        held = self.loop.names.held() & self._bits.keys()
        own, feeding = sum(map(self._bits.__getitem__, held)), 0
        for weight in held:
            feeding |= self._behind.get(weight, 0)
        last = {w for w, bits in self._behind.items() if bits & own and not feeding & self._bits[w]}
        return Flows(cut_off, dead, last)

    def _origin(self, tensor: Tensor) -> _Origin:
        known: _Origin = self._origins.get(tensor) or _Origin()
        is_leaf = node_of(tensor) is None
        if tensor.requires_grad and is_leaf and self._is_weight(tensor):
            return _Origin(self._bits.setdefault(tensor, 2 << len(self._bits)))
        return known if known.live or is_leaf else replace(known, live=_UNKNOWN)

    def _is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self.loop.names.held()

    def _pass_on(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> _Origin | None:
        if not (outputs := [t for t in outputs if t not in self._bits]):
            return None
        origins, live = list(map(self._origin, inputs)), 0
        for origin in origins:
            live |= origin.live
        cuts = _merged([origin.cuts for origin in origins])
        if not (live or cuts):
            return None
        weights = [tensor for tensor in inputs if tensor in self._bits]
        self._behind |= {weight: self._behind.get(weight, 0) | live for weight in weights}
        has_weight = bool(weights)
        if live and not any(tensor.requires_grad for tensor in outputs):
            cuts, live = _merged([cuts, {self._cut(name, cuts, has_weight): live}]), 0
        elif has_weight and not all(cut.is_input for cut in cuts):
            cuts = _merged([{replace(cut, is_input=True): bits} for cut, bits in cuts.items()])
        self._origins.update(dict.fromkeys(outputs, found := _Origin(live, cuts)))
        return found

    def _cut(self, name: str, earlier: Iterable[Cut], is_of_weight: bool) -> Cut:
        if torch.is_grad_enabled():
            return Cut(name, Site.here(), is_of_weight)
        is_inside = self._has_gradient and not torch.is_inference_mode_enabled()
        how = CHECKPOINT if is_inside else NO_GRAD
        return next((cut for cut in earlier if cut.how == how), None) or Cut(how, Site.here())

    def _as_sum(self, name: str, call: Operation, known: list[_Origin], own: _Origin) -> _Origin:
        """Return the origin of a number, with the terms that it is a sum of."""
        is_product = (
            name.startswith(("mul", "div")) and sum(bool(o.live or o.cuts) for o in known) > 1
        )
        is_scaled = name in _SCALING and not is_product and any(o.terms for o in known)
        if not (is_scaled or name in _ADDING):
            return replace(own, terms=frozenset([object()]))
        dead = {term for origin in known for term in origin.dead}
        alive = {term for origin in known if origin.live for term in origin.terms}
        if name in _ADDING and own.live:
            # `loss + (other - loss).detach()` only changes the number that is logged.
            lifeless = (o for o in known if not o.live and alive.isdisjoint(o.terms))
            cuts = [c for o in lifeless for c, bits in o.cuts.items() if self._is_trained(bits)]
            cuts += filter(None, [self._number(call.args)])
            dead |= {(cut, Site.here()) for cut in cuts[-1:]}
        terms = frozenset(term for origin in known for term in origin.terms)
        return replace(own, terms=terms, dead=frozenset(dead))

    def _number(self, given: Iterable[Any]) -> Cut | None:
        """Return the cut of a Python number that may have been read from a tensor."""
        numbers = {float(value) for value in given if isinstance(value, float)}
        if not (numbers and self._has_read):
            return None
        self._numbers.setdefault(cut := Cut(NUMBER, Site.here()), set()).update(numbers)
        return cut

    def _is_trained(self, bits: int) -> bool:
        return bits == _UNKNOWN or not self.loop.names.held().isdisjoint(self._weights(bits))

    def _weights(self, bits: int) -> Iterator[Tensor]:
        return (weight for weight, bit in self._bits.items() if bits & bit)


def _is_loss_like(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    return all(tensor.numel() == 1 for tensor in (inputs if name == "stack" else outputs))


def _merged(parts: Sequence[dict[Cut, int]]) -> dict[Cut, int]:
    """Return their union. None is ever changed, so one alone is shared."""
    if len(parts := list({id(part): part for part in parts if part}.values())) == 1:
        return parts[0]
    whole: dict[Cut, int] = {}
    for cut, bits in (item for part in parts for item in part.items()):
        whole[cut] = whole.get(cut, 0) | bits
    return whole
