"""Plain data: what a loop did with its models between two optimizer steps, in order."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kit.replay.state import Tensors

_NEVER_COPIED = (
    type, FunctionType, BuiltinFunctionType, ModuleType, torch.dtype, torch.layout,
    torch.memory_format, torch.Generator, torch.optim.Optimizer, torch.ScriptFunction,
)  # fmt: skip

Namespace = MutableMapping[str, Any]


class UnreplayableError(Exception):
    """The step cannot be repeated on the CPU. The message is the cause, as a sentence."""


@dataclass(frozen=True)
class Named:
    kind: Literal["value", "weight", "module"]
    name: str


@dataclass
class Constant:
    """Data, or a value that carries no gradient. A replay takes it as the device had it."""

    tensor: Tensor
    label: str | None = None  # if the loop asks for a gradient with respect to it
    is_leaf: bool = True
    kept_as: str | None = None  # the name under which that gradient is compared


class Packed:
    """Any arguments as they were, with what `refer` gives in place of each tensor and module."""

    def __init__(self, value: Any, refer: Callable[[Any], Named | Constant]) -> None:
        self.references: list[Any] = []
        places: dict[int, int] = {}
        originals = []  # so that no id is used twice

        def place_of(item: Any) -> int | None:
            referred = isinstance(item, Tensor | nn.Module)
            if not referred and not isinstance(item, _NEVER_COPIED):
                return None
            if id(item) not in places:
                places[id(item)] = len(self.references)
                originals.append(item)
                self.references.append(refer(item) if referred else item)
            return places[id(item)]

        file = io.BytesIO()
        type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(place_of)})(file).dump(
            value
        )
        self._content = file.getvalue()

    @property
    def values(self) -> list[str]:
        """The labels of the earlier results that it takes."""
        return [r.name for r in self.references if isinstance(r, Named) and r.kind == "value"]

    def unpack(self, resolve: Callable[[Named | Constant], Any]) -> Any:
        found = [resolve(r) if isinstance(r, Named | Constant) else r for r in self.references]
        reader = type("Unpickler", (pickle.Unpickler,), {"persistent_load": found.__getitem__})
        return reader(io.BytesIO(self._content)).load()


@dataclass
class LossTerm:
    """A cross-entropy that a module computed."""

    label: str
    summed: bool
    targets: Tensor  # how many of them counted


@dataclass
class Op:
    """A call of a function, or of an outermost module, which is then its first argument."""

    func: Callable[..., Any]
    arguments: Packed
    with_gradient: bool
    precision: str | None = None  # autocast's
    caller: str = ""  # the package whose code made the call
    line: tuple[str, int] = ("", 0)  # the user's file and line that led to it
    is_by_library: bool = False  # which that line called
    results: dict[str, str] = field(default_factory=dict)  # labels, by place in the result
    host_random: Any = None
    loss_terms: list[LossTerm] = field(default_factory=list)
    read: set[str] = field(default_factory=set)  # the keywords whose tensors it computed with
    numbers: set[tuple[str, float]] = field(default_factory=set)  # that the user's code gave torch
    is_compiled: bool = False  # in part or whole, so a twin finds `loss_terms` and `read`


@dataclass
class Load:
    """What the loop, or another optimizer, changed where no gradient flows."""

    values: Tensors = field(default_factory=dict)  # of weights and buffers
    gradients: Tensors = field(default_factory=dict)


@dataclass
class ModuleSettings:
    """Plain values that a module's code may read, such as `training`, as they were at its call."""

    of_modules: Packed  # attributes, by the module's name
    of_weights: dict[str, dict[str, Any]]  # likewise
    shared: list[tuple[Namespace, dict[str, Any]]]  # the user's variables, with their values

    @property
    def values(self) -> list[str]:
        """The labels of the earlier results that those variables hold."""
        return [v.name for _, values in self.shared for v in values.values() if type(v) is Named]


@dataclass
class Handover:
    """An optimizer takes the gradients."""

    names: dict[str, str]  # for each of its weights, the name that the gradient is kept under


Event = Op | Load | ModuleSettings | Handover


def packed_in(event: Event) -> Packed | None:
    return getattr(event, "arguments", None) or getattr(event, "of_modules", None)


def move_to_host(event: Event) -> None:
    packed = packed_in(event)
    for item in packed.references if packed else ():
        if isinstance(item, Constant):
            item.tensor = item.tensor.cpu()
    for term in event.loss_terms if isinstance(event, Op) else ():
        term.targets = term.targets.cpu()


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def backward_from(outputs: list[Tensor], gradients: list[Tensor]) -> None:
    pairs = [(t, g.to(t.dtype)) for t, g in zip(outputs, gradients, strict=True) if t.requires_grad]
    torch.autograd.backward([t for t, _ in pairs], grad_tensors=[g for _, g in pairs])


def multiply_gradients(weights: Tensors, factor: float) -> None:
    for weight in weights.values():
        if weight.grad is not None:
            weight.grad.mul_(factor)


def drop_gradients(weights: Tensors) -> None:
    for weight in weights.values():
        weight.grad = None


def clip_gradients(weights: Tensors, max_norm: float) -> None:
    nn.utils.clip_grad.clip_grad_norm_(weights.values(), max_norm)


def gradients_of(weights: list[Tensor]) -> list[Tensor | None]:
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return [weight.grad for weight in weights]
