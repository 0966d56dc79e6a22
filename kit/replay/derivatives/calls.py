"""A call that a step made, kept so that its forward pass can run again with other inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from kit.private.torch import reparametrize_module, tree_flatten, tree_unflatten
from kit.replay import draws
from kit.replay.derivatives.slopes import Inputs, real
from kit.replay.derivatives.verdict import UnrepeatableError
from kit.replay.operation import Operation
from kit.tensors import is_dense, is_wrapper

_HOST = torch.device("cpu")
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
NOT_PLAIN = "it works on sharded, sparse or packed tensors"


@dataclass
class Generators:
    """The states of the global generators."""

    place: torch.device
    torchs: list[Tensor]  # the host's, and the device's
    others: Any

    @classmethod
    def now(cls, place: torch.device) -> Generators:
        states = [torch.get_rng_state()]
        module: Any = getattr(torch, place.type, None)
        if hasattr(module, "get_rng_state"):
            states.append(module.get_rng_state(place))
        return cls(place, states, draws.host_random_state())

    def restore(self) -> None:
        torch.set_rng_state(self.torchs[0])
        for state in self.torchs[1:]:
            getattr(torch, self.place.type).set_rng_state(state, self.place)
        draws.set_host_random_state(self.others)

    def have_moved(self) -> bool:
        return not all(map(torch.equal, self.torchs, self.now(self.place).torchs))


@dataclass
class Kept:
    """A copy of a tensor argument."""

    values: Tensor
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    attributes: dict[str, Any]

    def made(self, values: Tensor | None, is_wide: bool) -> Tensor:
        """Return a new tensor that a kernel may overwrite. `values` replace its own, as `real`."""
        if values is not None and self.values.is_complex():
            values = torch.view_as_complex(values.contiguous())
        values = self.values if values is None else values
        values = widened(values) if is_wide else values
        tensor = values.detach().requires_grad_(self.requires_grad).to(self.device, copy=True)
        vars(tensor).update(self.attributes)
        return tensor


def widened(values: Tensor) -> Tensor:
    if values.is_complex():
        return values.to(torch.complex128)
    return values.double() if values.is_floating_point() and values.itemsize > 1 else values


def is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and not is_wrapper(tensor)


@dataclass
class Call:
    """A call's arguments, generators and autocast as it found them, and what came of it.

    On a lazy device the copies stay in its graph, and the CPU repeats the call.
    """

    func: Callable[..., Any]
    leaves: list[Any]
    layout: Any
    generators: Generators
    autocast: torch.dtype | None
    is_lazy: bool
    backward_autocast: torch.dtype | None = None
    products: dict[str, str] = field(default_factory=dict)  # as `Device.short_products`
    # The modules among its arguments, with the places of their tensors among the leaves.
    models: dict[nn.Module, dict[str, int]] = field(default_factory=dict)
    modes: dict[nn.Module, bool] = field(default_factory=dict)  # whether each part was training
    # By the place of the result.
    results: dict[int, Tensor] = field(default_factory=dict)
    incoming: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, call: Operation, is_lazy: bool = False) -> Call:
        leaves, layout = tree_flatten((call.args, call.kwargs))
        place = device_of(leaves)
        autocast = autocast_on(place)
        generators = Generators.now(_HOST if is_lazy else place)
        kept = cls(call.func, [], layout, generators, autocast, is_lazy)
        kept.leaves = [kept._keep(leaf) for leaf in leaves]
        places = {id(leaf): place for place, leaf in enumerate(leaves)}
        for model in dict.fromkeys(models_among(leaves)):
            named = dict([*model.named_parameters(), *model.named_buffers()])
            for tensor in named.values():
                if places.setdefault(id(tensor), len(kept.leaves)) == len(kept.leaves):
                    kept.leaves.append(kept._keep(tensor.detach()))
            kept.models[model] = {name: places[id(tensor)] for name, tensor in named.items()}
            kept.modes |= {part: part.training for part in model.modules()}
        return kept

    def copy(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            raise UnrepeatableError(NOT_PLAIN)
        plain = tensor.detach().as_subclass(Tensor)
        return plain.clone() if self.is_lazy else plain.to(_HOST, copy=True)

    def inputs(self, is_wide: bool) -> Inputs:
        """Return those that need a gradient."""
        return {
            place: real(widened(leaf.values) if is_wide else leaf.values).cpu()
            for place, leaf in enumerate(self.leaves)
            if isinstance(leaf, Kept) and leaf.requires_grad
        }

    def arguments(self, changed: Inputs, is_wide: bool = False) -> list[Any]:
        return [
            leaf.made(changed.get(place), is_wide) if isinstance(leaf, Kept) else _copied(leaf)
            for place, leaf in enumerate(self.leaves)
        ]

    def run(self, arguments: list[Any], is_wide: bool = False) -> list[Tensor]:
        """Return the results that got a gradient. Call it in `apart`."""
        args, kwargs = tree_unflatten(arguments[: self.layout.num_leaves], self.layout)
        self.generators.restore()
        with ExitStack() as context:
            for model, places in self.models.items():
                tensors = {name: arguments[place] for name, place in places.items()}
                context.enter_context(reparametrize_module(model, tensors, tie_weights=True))
            if self.autocast and not is_wide:
                context.enter_context(torch.autocast(self.generators.place.type, self.autocast))
            results = as_tuple(self.func(*args, **kwargs))
        return [results[place] for place in self.incoming]

    def gradients(self, arguments: list[Any], is_wide: bool = False) -> Inputs:
        """Run both passes. Edges in place of tensors keep a function mode on in the second."""
        kept = enumerate(self.leaves)
        places = [place for place, leaf in kept if isinstance(leaf, Kept) and leaf.requires_grad]
        inputs: Any = [get_gradient_edge(arguments[place]) for place in places]
        results = self.run(arguments, is_wide)
        pairs = zip(self.incoming.values(), results, strict=True)
        incoming = [given.to(result.device, result.dtype, copy=True) for given, result in pairs]
        roots: Any = list(map(get_gradient_edge, results))
        found = zip(
            places, torch.autograd.grad(roots, inputs, incoming, allow_unused=True), strict=True
        )
        return {place: real(g.to_dense()).cpu() for place, g in found if g is not None}

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Set the stage for `run`, and put the generators back afterwards."""
        place = self.generators.place
        with ExitStack() as undo, torch.enable_grad():
            undo.callback(Generators.now(place).restore)
            for part, is_training in self.modes.items():
                undo.callback(setattr, part, "training", part.training)
                part.training = is_training
            if place.type == "cuda":  # Triton launches on the thread's current card
                undo.enter_context(torch.cuda.device(place))
            yield

    def _keep(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return _copied(leaf)
        if leaf.layout in _SPARSE and not leaf.requires_grad:  # as a graph's edges
            return leaf.clone()
        place = _HOST if self.is_lazy else leaf.device
        return Kept(self.copy(leaf), place, leaf.requires_grad, leaf.is_leaf, dict(vars(leaf)))


def autocast_on(place: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(place.type) and torch.is_autocast_enabled(place.type)
    return torch.get_autocast_dtype(place.type) if is_on else None


def device_of(leaves: Any) -> torch.device:
    places = (leaf.device for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad)
    return next(places, _HOST)


def models_among(leaves: list[Any]) -> list[nn.Module]:
    """Return the modules that are given: themselves, by a method, or in a closure."""
    found = []
    for leaf in leaves:
        leaf = leaf.func if isinstance(leaf, partial) else leaf
        found.append(leaf.__self__ if isinstance(leaf, MethodType) else leaf)
        for cell in (leaf.__closure__ or ()) if isinstance(leaf, FunctionType) else ():
            with suppress(ValueError):  # an empty one
                found.append(cell.cell_contents)
    return [model for model in found if isinstance(model, nn.Module)]


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _copied(value: Any) -> Any:
    """Return a copy of an object in which a forward pass may keep state."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    is_native = hasattr(type(value), "__del__")  # its copy would free what the original holds
    if hasattr(value, "__dict__") and not (callable(value) or is_native or torch.is_tensor(value)):
        with suppress(Exception):  # as a process group's
            return copy.copy(value)
    return value
