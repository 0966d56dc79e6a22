"""The modules and weights that one step uses: their values, and a hollow copy for the twin."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kit.replay import compiled
from kit.replay.loop.names import Names
from kit.replay.loop.tape import Load, UnreplayableError
from kit.replay.state import State, Tensors
from kit.tensors import host_copy


class Cast(nn.Module):
    """Modules and weights under given names, whichever of them hold the others."""

    def __init__(self, modules: dict[str, nn.Module], weights: Tensors) -> None:
        self.members, self.weights = modules, weights
        super().__init__()

    def named_modules(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Module]]:
        return iter(self.members.items())

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        return iter(self.weights.items())

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        for name, module in self.members.items():
            yield from module.named_buffers(name, recurse=False)


class Stage:
    """`finish` runs the device's pending work, which must precede any reading."""

    def __init__(self, names: Names, finish: Callable[[], None], frozen: Tensors) -> None:
        self.names, self.finish = names, finish
        self.live, self.hollow = Cast({}, {}), Cast({}, {})
        self.before = State({}, {})  # each tensor as it was at its first use
        self.trainable: dict[str, bool] = {}  # likewise
        self.hooks: dict[str, list[Any]] = {}  # that change a weight's gradient
        self._frozen = frozen  # earlier steps' copies, to share
        self._copies: dict[int, Any] = {}
        self._staged: dict[int, str] = {}  # weights and buffers, by id
        self._touched: set[str] = set()
        self._with_gradient: set[str] = set()

    def __contains__(self, thing: nn.Module | Tensor) -> bool:
        return id(thing) in self._copies

    def admit(self, thing: nn.Module | Tensor) -> str:
        if isinstance(thing, nn.Module) and compiled.is_wrapper(thing):
            return self.admit(thing._orig_mod)  # type: ignore[arg-type]
        name = self.names.of(thing)
        if thing not in self:
            self.finish()
            self._copy(thing, name)
        elif isinstance(thing, nn.Module) and any(w not in self for w in thing.parameters()):
            raise UnreplayableError(f"{name or 'The model'} gets new weights within a step.")
        return name

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._staged

    def touch(self, tensors: Iterable[Tensor]) -> None:
        """The loop may have changed them."""
        self._touched |= {self._staged[id(t)] for t in tensors if id(t) in self._staged}

    def changes(self, gradients: bool = False, weights: bool = True) -> Load | None:
        """What a twin lacks: touched tensors, and gradients that are left from before."""
        buffers = dict(self.live.named_buffers())
        self._staged |= {id(buffer): name for name, buffer in buffers.items()}
        live = (self.live.weights if weights else {}) | buffers
        values = {name: live[name] for name in self._touched if name in live}
        self._touched -= values.keys()
        new = self.live.weights.keys() - self._with_gradient if gradients else set()
        self._with_gradient |= new
        left = {name: g for name in new if (g := self.live.weights[name].grad) is not None}
        if not (values or left):
            return None
        self.finish()
        load = Load(values, left)
        for tensors in (load.values, load.gradients):
            tensors |= {name: host_copy(tensor) for name, tensor in tensors.items()}
        return load

    def follows_gradient(self, weight: Tensor) -> bool:
        return self._staged.get(id(weight)) in self._with_gradient

    def _copy(self, thing: nn.Module | Tensor, name: str) -> None:
        originals = self._copies.setdefault(id(self._copies), [])  # deepcopy's own list
        known = len(originals)
        try:
            with torch.inference_mode(False), _Hollowing():
                if isinstance(thing, Tensor):
                    self._copies[id(thing)] = nn.Parameter(thing.data, thing.requires_grad)
                    originals.append(thing)
                copy.deepcopy(thing, self._copies)
        except Exception as error:
            subject = f"{name or 'The model'} ({type(thing).__name__})"
            raise UnreplayableError(f"{subject} cannot be copied: {error!r}.") from None
        for original in (item for item in originals[known:] if isinstance(item, Tensor)):
            if isinstance(original, nn.Parameter) or original is thing:
                self._add_weight(original)
        # Parents first, as a model lists them.
        for original in reversed(originals[known:]):
            if isinstance(original, nn.Module) and not compiled.is_wrapper(original):
                self._add_module(original)

    def _add_module(self, module: nn.Module) -> None:
        name, twin = self.names.of(module), self._copies[id(module)]
        self.live.members[name], self.hollow.members[name] = module, twin
        for key, buffer in module.named_buffers(name, recurse=False):
            self.before.buffers[key], self._staged[id(buffer)] = host_copy(buffer), key

    def _add_weight(self, weight: Tensor) -> None:
        name = self.names.of(weight)
        if type(weight) not in (nn.Parameter, Tensor) or weight.is_meta:
            kind = "is not in memory" if weight.is_meta else f"is a {type(weight).__name__}"
            raise UnreplayableError(f"The weight {name} {kind}, which has no copy on the CPU.")
        self.live.weights[name], self.hollow.weights[name] = weight, self._copies[id(weight)]
        self._staged[id(weight)], self.trainable[name] = name, weight.requires_grad
        self.hooks[name] = list((weight._backward_hooks or {}).values())
        value = host_copy(weight)
        if not weight.requires_grad:
            earlier = self._frozen.get(name, value)
            same = earlier.dtype == value.dtype and torch.equal(earlier, value)
            value = self._frozen[name] = earlier if same else value
        self.before.weights[name] = value


def hollow(weight: Tensor) -> Tensor:
    return torch.zeros((), dtype=weight.dtype, device="cpu").expand(weight.shape)


class _Hollowing(TorchFunctionMode):
    """While it is on, a deep copy of a weight takes no memory, and any other is on the host."""

    _last: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return host_copy(args[0])
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__get__":
            self._last = hollow(args[0])
            return self._last
        if func is Tensor.clone and args[0] is self._last:
            return self._last
        return func(*args, **(kwargs or {}))
