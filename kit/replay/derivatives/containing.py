"""Keeps a repeated forward pass from acting on the loop or on other ranks, and notes its types."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kit.private.torch import DisableTorchFunction, TorchDispatchMode, tree_leaves
from kit.replay.derivatives.calls import is_plain
from kit.replay.derivatives.verdict import UnrepeatableError
from kit.replay.limits import LIMITS
from kit.replay.operators import products

COMMUNICATES = "it communicates between ranks"
RUNS_MODEL = "it runs a part of the model, as checkpointing does"


def communicates(operator: Any) -> bool:
    return "c10d" in str(operator)


class Containing(TorchDispatchMode):
    """Refuse collectives, and undo what is written to tensors and generators from outside."""

    def __init__(self, short_products: dict[str, str]) -> None:
        super().__init__()
        self.short_products = short_products
        self.dtypes: set[torch.dtype] = set()  # of all that it computed
        self.is_opaque = False  # a kernel ran that is not torch's own
        self.rounds_to_bytes = False
        self._own: set[int] = set()  # storages
        self._undo = ExitStack()

    @contextmanager
    def around(self, arguments: list[Any]) -> Iterator[None]:
        self._own = set(map(_storage, _tensors(arguments)))
        with self._undo, _Pointers(self), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if communicates(func.namespace):
            raise UnrepeatableError(COMMUNICATES)
        with DisableTorchFunction():
            given = _tensors((args, kwargs))
            if any(isinstance(tensor, nn.Parameter) and tensor.requires_grad for tensor in given):
                raise UnrepeatableError(RUNS_MODEL)
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            for argument in func._schema.arguments:
                is_written = argument.alias_info and argument.alias_info.is_write
                # Batch norm's schema does not admit that it writes its statistics.
                self._keep(named.get(argument.name), is_written or "running_" in argument.name)
            result = func(*args, **kwargs)
            made = _tensors(result)
            self._own |= set(map(_storage, made)) - set(map(_storage, given))
            self.dtypes |= {tensor.dtype for tensor in made}
            if short := products.precision_of(func, named, self.short_products):
                self.dtypes.add(LIMITS[short].dtype)
            self.is_opaque |= func.namespace not in ("aten", "prim", "prims")
            if any(tensor.is_floating_point() for tensor in given):
                self.rounds_to_bytes |= any(map(is_in_bytes, made))
        return result

    def _keep(self, value: Any, is_written: bool) -> None:
        if isinstance(value, torch.Generator):
            self._undo.callback(value.set_state, value.get_state())
        for tensor in _tensors(value) if is_written else ():
            if _storage(tensor) not in self._own and tensor.numel():
                self._undo.callback(_write_back, tensor, tensor.clone())


class _Pointers(TorchFunctionMode):
    """Notice a kernel that is handed raw memory, as Triton's are."""

    def __init__(self, containing: Containing) -> None:
        super().__init__()
        self.containing = containing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.containing.is_opaque |= func is Tensor.data_ptr
        return func(*args, **(kwargs or {}))


def is_in_bytes(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 and tensor.dtype is not torch.bool


def _write_back(tensor: Tensor, values: Tensor) -> None:
    tensor.data.copy_(values)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and is_plain(leaf)]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
