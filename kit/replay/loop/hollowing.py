"""Copies of a loop's modules whose weights take no memory, and that belong to no rank."""

from __future__ import annotations

import copy
import io
import threading
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kit.private.torch import DisableTorchFunction
from kit.replay import compiled
from kit.replay.compiling.regions import region_of
from kit.replay.loop import quantized
from kit.replay.loop.sharding import Sharding
from kit.replay.loop.tape import UnreplayableError
from kit.tensors import host_copy

# They hold nothing that a result depends on.
_SHARED = (ModuleType, type(threading.Lock()), type(threading.RLock()), io.TextIOWrapper)


def hollow(weight: Tensor, shape: torch.Size | None = None) -> Tensor:
    return torch.zeros((), dtype=weight.dtype, device="cpu").expand(shape or weight.shape)


def copy_hollow(
    thing: nn.Module | Tensor,
    copies: dict[int, Any],
    sharding: Sharding,
    values: Callable[[Tensor], Tensor],
) -> list[Any]:
    """Copy it without values into `copies`, and return the originals, children first."""
    originals: list[Any] = copies.setdefault(id(copies), [])
    known = len(originals)
    given = [thing] if isinstance(thing, Tensor) else list(thing.parameters())
    for shown, weight in zip(given, sharding.weights(given), strict=True):
        if id(weight) not in copies and quantized.is_quantized(weight):
            copies[id(weight)] = nn.Parameter(hollow(values(weight)), weight.requires_grad)
            originals.append(weight)
        elif id(weight) not in copies and (
            weight is thing or sharding.is_sharded(weight) or type(weight) is not nn.Parameter
        ):
            copies[id(weight)] = nn.Parameter(
                hollow(weight, sharding.shape(weight)), weight.requires_grad
            )
            originals.append(weight)
        if shown is not weight:
            copies[id(shown)] = copies[id(weight)]
    with torch.inference_mode(False), _Hollowing():
        if isinstance(thing, nn.Module):
            copy_scripted(thing.modules(), copies)
            _copy_stripped(thing, copies, sharding)
        copy_around(thing, copies)
    return originals[known:]


def copy_around(thing: Any, copies: dict[int, Any]) -> Any:
    """Deep-copy it, but for the parts that refuse. `copies` is deepcopy's memo."""
    originals = copies.setdefault(id(copies), [])
    while True:
        before, known = dict(copies), len(originals)
        try:
            return copy.deepcopy(thing, copies)
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            part = [f for f in frames if f.f_code is copy.deepcopy.__code__][-1].f_locals["x"]
            if part is thing or isinstance(part, nn.Module | Tensor) or id(part) in before:
                raise
        copies.clear()  # of half-made copies
        copies |= before | {id(part): part if isinstance(part, _SHARED) else _Absent(repr(part))}
        del originals[known:]


class _Absent:
    """Stands for what has no copy. Its state has moved on, so no twin may use the original."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __deepcopy__(self, _copies: dict[int, Any]) -> _Absent:
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnreplayableError(f"The model uses {self._name}, which cannot be copied.")

    __call__ = __next__ = __iter__ = __getitem__ = __enter__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # the kit's and torch's probes
            raise AttributeError(name)
        self._refuse()


def copy_scripted(modules: Iterable[nn.Module], copies: dict[int, Any]) -> None:
    """Add the TorchScript modules to deepcopy's memo, which their own way of copying ignores."""
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule) or id(module) in copies:
            continue
        with DisableTorchFunction(), torch.no_grad():
            twins = list(copy.deepcopy(module).modules())
        for part, twin in reversed(list(zip(module.modules(), twins, strict=True))):
            for key, tensor in (*part._parameters.items(), *part._buffers.items()):
                setattr(twin, key, copy.deepcopy(tensor, copies))
            copies[id(part)] = twin
            copies.setdefault(id(copies), []).append(part)


def _copy_stripped(model: nn.Module, copies: dict[int, Any], sharding: Sharding) -> None:
    """Copy the modules that a library has changed, as they were before."""
    changed, sharded_wrappers = {}, []
    for module in model.modules():
        if compiled.is_wrapper(module):
            sharded_wrappers += [module] if hasattr(type(module), "_get_fsdp_state") else []
        elif id(module) not in copies:
            kind = type(module)
            if hasattr(kind, "_get_fsdp_state"):  # a class that FSDP2 makes, and cannot copy
                kind = kind.__bases__[-1]
            if plain := quantized.plain_layer(module):
                kind = quantized.Dequantized
            attributes, has_lost = _stripped(plain or vars(module), sharding)
            if has_lost or kind is not type(module):
                copies[id(module)], changed[module] = object.__new__(kind), attributes
    for wrapper in sharded_wrappers:  # a twin does without them
        copies[id(wrapper)] = copy.deepcopy(sharding.inner(wrapper), copies)
    for module, attributes in reversed(changed.items()):
        vars(copies[id(module)]).update(copy_around(attributes, copies))
        copies[id(copies)].append(module)


def _stripped(attributes: dict[str, Any], sharding: Sharding) -> tuple[dict[str, Any], bool]:
    kept: dict[str, Any] = {}
    has_lost = False
    for key, value in attributes.items():
        if key == "_parameters":
            kept[key] = dict(value.items())
        elif key == "_compiled_call_impl":
            has_lost |= value is not None
        elif region := region_of(value):
            kept[key], has_lost = region, True
        elif key.endswith("_hooks") and isinstance(value, dict):
            kept[key] = type(value)(item for item in value.items() if not sharding.belongs(item[1]))
            has_lost |= len(kept[key]) < len(value)
        elif key.startswith("__composable_api") or (
            sharding.belongs(value) and not isinstance(value, Tensor)
        ):
            has_lost = True
        else:
            kept[key] = value
    return kept, has_lost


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
