"""One update of a loop's weights, repeated by a copy of its optimizer or operator by operator.

The copy comes first, since it shares nothing with the device's run.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kit.private.torch import pop_dispatch_mode, push_dispatch_mode
from kit.replay import compiled, optimizers, state, update_limits
from kit.replay.limits import distance
from kit.replay.loop.by_hand import ByHand
from kit.replay.loop.guard import guarded
from kit.replay.loop.hollowing import hollow
from kit.replay.loop.names import Names
from kit.replay.loop.optimizer_copy import OptimizerCopy
from kit.replay.loop.stage import Cast
from kit.replay.loop.tape import UnreplayableError
from kit.replay.loop.update_operators import UpdateOperators
from kit.replay.operators.recorder import active_modes
from kit.replay.parity import Parity
from kit.replay.recording import Recording, Seen
from kit.replay.state import State, Tensors
from kit.replay.twin import Twin
from kit.replay.updates import compare_update, resolvable_rate
from kit.tensors import host_copy, is_dense, is_distributed, map_tensors, thinned

_CLEAR = 1e4  # times its weight's rounding, an update shows a fault of 0.1%
_LARGEST_RATE = 1e12
_MOST_VALUES = 1 << 23
_BY_VALUE = (
    "SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD",
    "Rprop",
)  # fmt: skip


@dataclass
class Gathered:
    """An optimizer that steps on shards, as a plain one on the host with whole tensors."""

    optimizer: Optimizer  # as it was about to step
    stands_for: dict[Tensor, Tensor]  # the model's weight, for each of its own
    advance: Callable[[], None]  # gives it the weights and state that the real one arrived at


class Update:
    """Keep one update, from when the optimizer is about to step and the device has finished."""

    def __init__(
        self,
        optimizer: Optimizer,
        names: Names,
        gathered: Gathered | None = None,
        given: dict[Tensor, Tensor] | None = None,
        turn: int | None = None,
    ) -> None:
        """Copy the gradients. `given` has those that the loop holds itself, by weight.

        With a `turn` it is sampled, and each turn takes other weights.
        """
        self.optimizer = optimizer
        self._source = source = gathered.optimizer if gathered else optimizer
        held = [weight for group in source.param_groups for weight in group["params"]]
        live = gathered.stands_for if gathered else {weight: weight for weight in held}
        self._own: Tensors = {names.of(live[weight]): weight for weight in held}
        self.weights: Tensors = {name: live[weight] for name, weight in self._own.items()}
        self.members = [[names.of(live[w]) for w in g["params"]] for g in source.param_groups]
        self.groups = optimizers.settings(source)
        self.is_sharded = bool(gathered) or any(map(is_distributed, held))
        self._has_masters, self._whole = bool(gathered), names.sharding.whole
        every = {
            name: given.get(weight) if given else weight.grad for name, weight in self._own.items()
        }
        found = {name: gradient for name, gradient in every.items() if gradient is not None}
        self.is_sampled = turn is not None
        self.compared, self._whole_ones = set(self._own), set(self._own)
        if turn is not None:
            self.compared, self._whole_ones = _sample(source, self._own, found, turn)
        self.gradients = {name: host_copy(self._part(name, g)) for name, g in found.items()}
        self.problem = ""
        self.had_state = any(source.state.values())
        self.loss_scale = float(getattr(optimizer, "grad_scale", None) or 1)
        self.operators: UpdateOperators | None = None  # where a copy may not do
        self.obstacle = ""  # to a copy
        self._modes = active_modes()  # of the loop's thread, where a back end may live
        self.is_altered = False  # by an adapter, around the optimizer's own step
        self.is_plain = False  # a copy agreed, and no limit had to be measured

    @property
    def moves_nothing(self) -> bool:
        return all(group.get("lr") == 0 for group in self.groups)

    @property
    def written(self) -> list[Any]:
        """The weights and their state."""
        return [*self._own.values(), *self._source.state.values()]

    def keep_state(self, known: Tensors) -> None:
        """Copy the weights and state. `known` has copies of weights, shared if they still hold."""
        self.before = State({}, {}, self.state_on_host())
        for name, own in self._own.items():
            weight = self._part(name, own)
            is_known = name in known and not self.is_sharded and not optimizers.has_codes(weight)
            same = is_known and torch.equal(known[name], weight.detach().cpu())
            self.before.weights[name] = known[name] if same else optimizers.copied(weight)
        with guarded("copy the optimizer", self.cannot_copy):
            if isinstance(self._source, ByHand):
                raise UnreplayableError("The loop updates its weights by hand.")
            self._copy = OptimizerCopy(self._source, self._own)

    def cannot_copy(self, cause: str) -> None:
        self.obstacle = self.obstacle or cause

    def state_on_host(self) -> dict[str, dict[str, object]]:
        states = self._state(self._own, self._source).optimizer
        copies: dict[str, dict[str, object]] = map_tensors(states, optimizers.copied)
        return copies

    def twin(self) -> Twin:
        if self.obstacle:
            raise UnreplayableError(self.obstacle)
        weights = {
            name: nn.Parameter(hollow(w, self.before.weights[name].shape), w.requires_grad)
            for name, w in self._own.items()
        }
        cast, make = Cast({}, dict(weights)), self._copy.make
        return Twin(cast, lambda: copy.deepcopy(cast), lambda m: make(state.weights(m)), "float32")

    def compare(self, step: int) -> Parity:
        """Compare the finished update. This uses up the state in `before`."""
        parity = None
        with guarded("repeat the update", self.cannot_copy):
            parity = self._by_copy(step)
        is_partial = parity and self.is_sampled and not optimizers.is_per_tensor(self._source)
        if is_partial and not _agrees(parity):  # it may look at all weights together
            self.cannot_copy("A copy of the optimizer moves a part of the weights otherwise.")
            parity = None
        errors = [*parity.updates, *parity.state] if parity else []
        self.is_plain = bool(parity) and not any(error.evidence for error in errors)
        if self.operators and not (self.is_plain and _agrees(parity)):
            parity = self._by_operators(self.operators, parity)
        self.before.optimizer = {}
        if not parity:
            raise UnreplayableError(self.obstacle)
        for name, master in self._own.items() if self._has_masters else ():
            parity.state.append(
                update_limits.copy_error(name, self._whole(self.weights[name]), master)
            )
        return parity.at(step)

    def larger_rate(self, parity: Parity, is_first: bool) -> float | None:
        """Return a rate that lifts the update clear of the weights' rounding, if it needs one."""
        rates: list[Any] = [group.get("lr") for group in self.groups]
        if not all(isinstance(rate, int | float) for rate in rates):
            return None
        lost = [e.limit for e in parity.updates if e.blind and e.limit >= 1 and not e.evidence]
        if 2 * len(lost) > len(parity.updates):  # as where gradients vanish
            return float(min(max(rates) * max(lost) * _CLEAR, _LARGEST_RATE))
        trained = [self.weights[name] for name in self.gradients]
        least = resolvable_rate(
            {torch.bfloat16 if optimizers.has_codes(w) else w.dtype for w in trained}
        )
        return least if is_first and min(rates) < least else None

    def compare_larger(self, step: int, rate: float, finish: Callable[[], None]) -> Parity | None:
        """Take and compare one more step at this rate, on the device, with copies of all."""
        if self.is_sharded or self.obstacle:
            return None
        live = self._state(self.weights, self.optimizer)
        before = State(map_tensors(live.weights, _on_host), {}, self.state_on_host())
        groups = [group | {"lr": rate} for group in self.groups]
        after = self._on_device(before, rate)
        finish()
        return self._compare(step, before, after, groups)

    def _by_copy(self, step: int) -> Parity | None:
        if self.operators and self.operators.drew and not self.operators.ran_compiled:
            raise UnreplayableError("The optimizer draws random numbers.")
        if self.obstacle:
            return None
        self._copy.require_self_contained()
        before, after = copy.copy(self.before), self._state(self._own, self._source)
        if self.operators:  # the state may be needed again
            before.optimizer = dict(before.optimizer)
        after = after.copied() if self.is_sharded else after
        return self._compare(step, before, after, self.groups)

    def _by_operators(self, operators: UpdateOperators, by_copy: Parity | None) -> Parity:
        """Judge by operator, unless a copy objects that does just what the optimizer did."""
        if by_copy and not _agrees(by_copy):
            if operators.ran_compiled or self.is_altered or self._is_copy_faithful():
                return by_copy
            self.cannot_copy("A copy of the optimizer does not do what it does.")
            by_copy = None
        own = {name: self._part(name, weight) for name, weight in self._own.items()}
        now, then = (map_tensors(w, optimizers.values) for w in (own, self.before.weights))
        moved = {name: w for name, w in self._own.items() if distance(now[name], then[name]) != 0}
        try:
            return operators.compare(moved, self.gradients)
        except UnreplayableError as error:
            if by_copy:
                return by_copy
            raise UnreplayableError(f"{self.obstacle} {error}") from None

    def _is_copy_faithful(self) -> bool:
        real, made = optimizers.all_numbers(self._state(self._own, self._source)), {}
        with guarded("repeat the update", self.cannot_copy), ExitStack() as undo:
            for mode in self._modes:
                push_dispatch_mode(mode)
                undo.callback(pop_dispatch_mode)
            made = optimizers.all_numbers(self._on_device(self.before))
        return not any(distance(made.get(place), tensor) > 0 for place, tensor in real.items())

    def _on_device(self, before: State, rate: float | None = None) -> State:
        """Take a step with copies of everything, and return the state after it."""
        weights: Tensors = {
            name: nn.Parameter(_placed(before.weights[name], w.device), w.requires_grad)
            for name, w in self.weights.items()
        }
        optimizer = self._copy.make(weights, on_device=True)
        for name, weight in weights.items():
            if prior := before.optimizer.get(name):
                now = self.optimizer.state[self.weights[name]]
                optimizer.state[weight] = {
                    key: _placed(value, getattr(now.get(key), "device", weight.device))
                    for key, value in prior.items()
                }
        for name, gradient in self.unscaled().items():
            weights[name].grad = gradient.to(weights[name].device, copy=True)
        for group in optimizer.param_groups if rate else ():
            is_tensor = isinstance(group["lr"], Tensor)
            group["lr"] = group["lr"].fill_(rate) if is_tensor else rate
        with compiled.eagerly(), ExitStack() as undo:
            if self.operators and self.operators.ran_compiled:  # which may hide a draw
                for device in {w.device for w in weights.values() if not w.is_cpu}:
                    undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
            optimizer.step()
        return self._state(weights, optimizer)

    def _compare(self, step: int, before: State, after: State, groups: optimizers.Groups) -> Parity:
        seen = Seen(gradients=self.unscaled())
        parity = compare_update(self.twin(), Recording(step, before, seen, after, groups))
        others = self._own.keys() - self.compared
        parity.unsampled = others & self.gradients.keys()
        parity.state = [e for e in parity.state if e.where.partition(": ")[0] not in others]
        return parity

    def unscaled(self) -> Tensors:
        scale = self.loss_scale
        taken = {name: g for name, g in self.gradients.items() if name in self.compared}
        return {name: g if scale == 1 else g / scale for name, g in taken.items()}

    def _state(self, weights: Tensors, optimizer: Optimizer) -> State:
        whole = state.live_state(Cast({}, weights), weights, optimizer)
        if not self.is_sampled:
            return whole
        return State(
            {name: self._part(name, weight) for name, weight in whole.weights.items()},
            {},
            {
                name: map_tensors(own, partial(self._part, name))
                for name, own in whole.optimizer.items()
                if name in self.compared
            },
        )

    def _part(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if name in self._whole_ones else thinned(tensor)


def _sample(
    optimizer: Optimizer, weights: Tensors, gradients: Tensors, turn: int
) -> tuple[set[str], set[str]]:
    """Return the weights whose update is compared, and those of them that must be whole for it.

    Where each value is updated alone, a few values of every weight will do. Otherwise it takes one
    weight of each shape, the smallest first: the first of them, then the last, and on backwards.
    """
    is_plain = all(map(is_dense, [*weights.values(), *gradients.values()]))
    if is_plain and type(optimizer).__name__ in _BY_VALUE and optimizers.is_per_tensor(optimizer):
        return set(weights), set()
    alike = defaultdict(list)
    for name in gradients:
        alike[weights[name].shape].append(name)
    by_shape = {shape: names[-turn % len(names)] for shape, names in alike.items()}
    shapes = sorted(by_shape, key=torch.Size.numel)
    totals = accumulate(shape.numel() for shape in shapes)
    chosen = {by_shape[s] for s, total in zip(shapes, totals, strict=True) if total <= _MOST_VALUES}
    return chosen, chosen


def _agrees(parity: Parity | None) -> bool:
    return parity is not None and all(e.share <= 1 for e in (*parity.updates, *parity.state))


def _placed(value: Any, device: torch.device) -> Any:
    return map_tensors(value, lambda tensor: optimizers.copied(tensor).to(device))


def _on_host(tensor: Tensor) -> Tensor:
    return optimizers.copied(tensor, lambda plain: plain.detach().cpu())
