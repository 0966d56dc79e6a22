"""The modules and weights that one step uses: their values, and a hollow copy for the twin."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kit.replay import compiled
from kit.replay.budget import Budget
from kit.replay.loop import quantized
from kit.replay.loop.hollowing import copy_hollow, copy_scripted
from kit.replay.loop.names import Names
from kit.replay.loop.tape import Load, UnreplayableError
from kit.replay.state import State, Tensors
from kit.tensors import host_copy, is_dense, is_distributed, thinned


class Cast(nn.Module):
    """Modules and weights under given names, whichever of them hold the others."""

    def __init__(self, modules: dict[str, nn.Module], weights: Tensors) -> None:
        self.members, self.weights = modules, weights
        super().__init__()

    def __deepcopy__(self, copies: dict[int, Any]) -> Cast:
        for module in self.members.values():  # deepcopy refuses some sparse tensors
            kept = (*vars(module).values(), *module._buffers.values())
            copies |= {id(t): t.clone() for t in kept if isinstance(t, Tensor) and not is_dense(t)}
        copy_scripted(self.members.values(), copies)
        return Cast(*copy.deepcopy((self.members, self.weights), copies))

    def named_modules(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Module]]:
        return iter(self.members.items())

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        return iter(self.weights.items())

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        for name, module in self.members.items():
            yield from module.named_buffers(name, recurse=False)


class Stage:
    """Keep what one step uses. `finish` runs the device's pending work, before any reading."""

    def __init__(
        self,
        names: Names,
        finish: Callable[[], None],
        frozen: Tensors,
        budget: Budget | None = None,
    ) -> None:
        self.budget = budget
        self.is_outline = bool(budget and budget.is_over)  # it keeps only a few of each's values
        self.names, self.finish, self.sharding = names, finish, names.sharding
        self.live, self.hollow = Cast({}, {}), Cast({}, {})
        self.before = State({}, {})  # each tensor as it was at its first use
        self.trainable: dict[str, bool] = {}  # likewise
        self.hooks: dict[str, list[Any]] = {}  # that change a weight's gradient
        self.later_hooks: dict[str, list[Any]] = {}  # that run once it is in `.grad`
        self.swaps_weights = False  # for gathered ones, while a module computes
        self.hides_float64 = False  # from a model's code, which refuses it
        # The gradients that an adapter promised to clear and left, each with its version then.
        self.stale: list[tuple[Tensor, int]] = []
        # First met inside a model's call, which may have made them. A twin then makes its own.
        self.passing: set[str] = set()
        self._layers: dict[int, nn.Module] = {}  # that hold the weights, by id
        self._frozen = frozen  # earlier steps' copies, to share
        self._copies: dict[int, Any] = {}
        self._staged: dict[int, str] = {}  # weights and buffers, by id
        self._touched: set[str] = set()
        self._with_gradient: set[str] = set()

    def __contains__(self, thing: nn.Module | Tensor) -> bool:
        return id(thing) in self._copies

    def admit(self, thing: nn.Module | Tensor) -> str:
        if isinstance(thing, nn.Module):
            thing = self.sharding.inner(thing)
        elif not self.holds(thing):
            (thing,) = self.sharding.weights([thing])
        name = self.names.of(thing)
        if thing not in self:
            self.finish()
            self._copy(thing, name)
        elif isinstance(thing, nn.Module) and any(
            weight not in self for weight in self.sharding.weights(thing.parameters())
        ):
            raise UnreplayableError(f"{name or 'The model'} gets new weights within a step.")
        return name

    def become_outline(self) -> None:
        self.is_outline = True
        self.before.weights = {n: thinned(w).clone() for n, w in self.before.weights.items()}
        self._frozen.clear()

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._staged

    def touch(self, tensors: Iterable[Tensor], on_all_ranks: bool = False) -> None:
        """Note that the loop may have changed them. One rank alone cannot gather a sharded one."""
        self._touched |= {
            self._staged[id(tensor)]
            for tensor in tensors
            if id(tensor) in self._staged and (on_all_ranks or not self.sharding.is_sharded(tensor))
        }

    def changes(self, gradients: bool = False, weights: bool = True) -> Load | None:
        """Return what a twin lacks: touched tensors, and gradients that are left from before."""
        buffers = dict(self.live.named_buffers())
        self._staged |= {id(buffer): name for name, buffer in buffers.items()}
        live = (self.live.weights if weights else {}) | buffers
        values = {name: live[name] for name in sorted(self._touched) if name in live}
        self._touched -= values.keys()
        new = self.live.weights.keys() - self._with_gradient if gradients else set()
        new = {n for n in new if not self.sharding.manages_gradient(self.live.weights[n])}
        self._with_gradient |= new
        left = {name: g for name in sorted(new) if (g := self.live.weights[name].grad) is not None}
        unchanged = self.stale_gradients()
        stale = {name for name, gradient in left.items() if id(gradient) in unchanged}
        if self.is_outline or not (values or left):
            return None
        self.finish()
        load = Load(values, left)
        for tensors in (load.values, load.gradients):
            tensors |= {name: self.values(tensor) for name, tensor in tensors.items()}
        load.gradients = {n: g for n, g in load.gradients.items() if not (n in stale and g.any())}
        return load

    def stale_gradients(self) -> set[int]:
        """Return the ids of the gradients that an adapter left, and nothing has changed since."""
        return {id(gradient) for gradient, version in self.stale if gradient._version == version}

    def values(self, tensor: Tensor) -> Tensor:
        """Return a plain copy on the host. For a sharded weight, every rank must ask."""
        if quantized.is_quantized(tensor):
            return quantized.dequantized(tensor, self._layers.get(id(tensor)))
        return self.sharding.whole(tensor)

    def follows_gradient(self, weight: Tensor) -> bool:
        return self._staged.get(id(weight)) in self._with_gradient

    def _copy(self, thing: nn.Module | Tensor, name: str) -> None:
        if self.budget:
            given = (
                [thing] if isinstance(thing, Tensor) else self.sharding.weights(thing.parameters())
            )
            self.budget.add_weights((w, self.sharding.shape(w).numel()) for w in given)
            if self.budget.is_over and not self.is_outline:
                self.become_outline()
        for layer in thing.modules() if isinstance(thing, nn.Module) else ():
            self._layers |= {id(weight): layer for weight in layer.parameters(recurse=False)}
        try:
            with self.names.adapted.undone():
                originals = copy_hollow(thing, self._copies, self.sharding, self.values)
        except UnreplayableError:
            raise
        except Exception as error:
            subject = f"{name or 'The model'} ({type(thing).__name__})"
            raise UnreplayableError(f"{subject} cannot be copied: {error!r}.") from None
        held = self.names.held()  # a plain tensor may be trained too
        for original in (item for item in originals if isinstance(item, Tensor)):
            if (
                isinstance(original, nn.Parameter)
                or original is thing
                or original in held
                or id(original) in self._layers
            ):
                self._add_weight(original)
        # Parents first, as a model lists them.
        for original in reversed(originals):
            if isinstance(original, nn.Module) and not compiled.is_wrapper(original):
                self._add_module(original)

    def _add_module(self, module: nn.Module) -> None:
        name, twin = self.names.of(module), self._copies[id(module)]
        self.live.members[name], self.hollow.members[name] = module, twin
        for key, buffer in module.named_buffers(name, recurse=False):
            self.before.buffers[key], self._staged[id(buffer)] = host_copy(buffer), key

    def _add_weight(self, weight: Tensor) -> None:
        name = self.names.of(weight)
        if weight.is_meta:
            raise UnreplayableError(f"The weight {name} is not in memory, so it has no copy.")
        self.live.weights[name], self.hollow.weights[name] = weight, self._copies[id(weight)]
        self.swaps_weights |= is_distributed(weight)
        self._staged[id(weight)], self.trainable[name] = name, weight.requires_grad
        hooks = (weight._backward_hooks or {}).values()
        self.hooks[name] = [hook for hook in hooks if not self.sharding.belongs(hook)]
        if weight.requires_grad and self.sharding.team.size == 1:  # with ranks, they communicate
            hooks = (weight._post_accumulate_grad_hooks or {}).values()
            self.later_hooks[name] = [hook for hook in hooks if not self.sharding.belongs(hook)]
        if self.is_outline:
            is_plain = not (self.sharding.is_sharded(weight) or quantized.is_quantized(weight))
            self.before.weights[name] = host_copy(
                thinned(weight if is_plain else self.values(weight))
            )
            return
        value = self.values(weight)
        if not weight.requires_grad:
            earlier = self._frozen.get(name, value)
            same = earlier.dtype == value.dtype and torch.equal(earlier, value)
            value = self._frozen[name] = earlier if same else value
        self.before.weights[name] = value
