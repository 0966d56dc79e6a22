"""One step of a loop's own optimizer, replayed by a copy of it."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kit.replay import optimizers, state, update_limits
from kit.replay.loop.hollowing import hollow
from kit.replay.loop.names import Names
from kit.replay.loop.stage import Cast
from kit.replay.loop.tape import Constant, Named, Packed, UnreplayableError
from kit.replay.parity import Parity
from kit.replay.recording import Recording, Seen
from kit.replay.state import State, Tensors
from kit.replay.twin import Twin
from kit.replay.updates import compare_update, resolvable_rate
from kit.tensors import host_copy, is_distributed, map_tensors

# A schedule wraps `step`, and a loss scaler lends the other two to a fused optimizer.
_NOT_ITS_OWN = ("state", "step", "grad_scale", "found_inf")


@dataclass
class Gathered:
    """An optimizer that steps on shards, as a plain one on the host with whole tensors."""

    optimizer: Optimizer  # as it was about to step
    stands_for: dict[Tensor, Tensor]  # the model's weight, for each of its own
    advance: Callable[[], None]  # gives it the weights and state that the real one arrived at


class Update:
    """Made as the optimizer is about to step, once the device has finished."""

    def __init__(
        self, optimizer: Optimizer, names: Names, gathered: Gathered | None = None
    ) -> None:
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
        found = {name: weight.grad for name, weight in self._own.items()}
        self.gradients = {name: host_copy(g) for name, g in found.items() if g is not None}
        self.problem = ""
        self.had_state = any(source.state.values())
        self._names = {id(weight): name for name, weight in self._own.items()}
        self.loss_scale = float(getattr(optimizer, "grad_scale", None) or 1)

    @property
    def moves_nothing(self) -> bool:
        return all(group.get("lr") == 0 for group in self.groups)

    def keep_state(self, known: Tensors) -> None:
        """`known` has copies of weights, which are shared if they still hold."""
        own = {key: v for key, v in vars(self._source).items() if key not in _NOT_ITS_OWN}
        if any(own.get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")):
            raise UnreplayableError("The optimizer has step hooks, which may change anything.")
        own |= {key: OrderedDict() for key in own if key.endswith("_hooks")}
        self._attributes = Packed(own, self._refer)
        self.before = State({}, {}, self.state_on_host())
        for name, weight in self._own.items():
            is_known = name in known and not self.is_sharded
            same = is_known and torch.equal(known[name], weight.detach().cpu())
            self.before.weights[name] = known[name] if same else host_copy(weight)

    def state_on_host(self) -> dict[str, dict[str, Any]]:
        return State({}, {}, self._state(self._own, self._source).optimizer).copied().optimizer

    def twin(self) -> Twin:
        weights = {n: nn.Parameter(hollow(w), w.requires_grad) for n, w in self._own.items()}
        cast = Cast({}, dict(weights))
        return Twin(cast, lambda: copy.deepcopy(cast), self._copy_for, "float32")

    def compare(self, step: int) -> Parity:
        """Once the device has finished the step. It uses up `before`."""
        parity = self._compare(step, self.before, self._own, self._source, self.groups)
        for name, master in self._own.items() if self._has_masters else ():
            parity.state.append(
                update_limits.copy_error(name, self._whole(self.weights[name]), master)
            )
        return parity.at(step)

    def compare_larger(self, step: int, finish: Callable[[], None]) -> Parity | None:
        """If its rate is too small to judge: one more step, on the device, by copies of all."""
        rate = resolvable_rate({self.weights[name].dtype for name in self.gradients})
        is_large = all(group.get("lr") is None or group["lr"] >= rate for group in self.groups)
        if is_large or self.is_sharded:
            return None
        live = self._state(self.weights, self.optimizer)
        weights: Tensors = {
            name: nn.Parameter(w.detach().clone(), w.requires_grad)
            for name, w in self.weights.items()
        }
        optimizer = self._copy_for(Cast({}, weights))
        for name, gradient in self._unscaled().items():
            weights[name].grad = gradient.to(weights[name].device, copy=True)
            optimizer.state[weights[name]] = map_tensors(live.optimizer[name], Tensor.clone)
        for group in optimizer.param_groups:
            group["lr"] = rate
        groups = optimizers.settings(optimizer)
        optimizer.step()
        finish()
        return self._compare(step, live, weights, optimizer, groups)

    def _compare(
        self, step: int, before: State, weights: Tensors, optimizer: Optimizer, groups: Any
    ) -> Parity:
        before = State(map_tensors(before.weights, _on_host), {}, before.optimizer)
        before.optimizer |= map_tensors(before.optimizer, _on_host)
        after, seen = self._state(weights, optimizer), Seen(gradients=self._unscaled())
        after, random = after.copied() if self.is_sharded else after, torch.get_rng_state()
        parity = compare_update(self.twin(), Recording(step, before, seen, after, groups))
        if not torch.equal(random, torch.get_rng_state()):
            raise UnreplayableError("The optimizer draws random numbers.")
        return parity

    def _unscaled(self) -> Tensors:
        scale = self.loss_scale
        return {name: g if scale == 1 else g / scale for name, g in self.gradients.items()}

    def _state(self, weights: Tensors, optimizer: Optimizer) -> State:
        return state.live_state(Cast({}, weights), weights, optimizer)

    def _refer(self, item: Any) -> Named | Constant:
        if isinstance(item, nn.Module):
            raise UnreplayableError("The optimizer holds a model, and not only its weights.")
        name = self._names.get(id(item))
        return Named("weight", name) if name else Constant(host_copy(item))

    def _copy_for(self, model: nn.Module) -> Optimizer:
        weights = state.weights(model)

        def resolve(item: Named | Constant) -> Tensor:
            return weights[item.name] if isinstance(item, Named) else item.tensor.clone()

        optimizer = object.__new__(type(self._source))
        vars(optimizer).update(self._attributes.unpack(resolve), state=defaultdict(dict))
        return optimizer


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()
