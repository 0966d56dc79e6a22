"""Keeps a float64 step in float64, where its code asks for less or a kernel has no such form."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kit.private.torch import tree_map_only
from kit.replay import threads
from kit.replay.choices import BACKWARDS, backward_under
from kit.replay.operation import Operation
from kit.tensors import is_dense

_CASTS = {Tensor.float: torch.float32, Tensor.bfloat16: torch.bfloat16, Tensor.half: torch.float16}
_GROUPED_PRODUCTS = {getattr(F, "grouped_mm", None), getattr(torch, "_grouped_mm", None)}
_RMS_NORMS = (F.rms_norm, torch.rms_norm)


class Widening(TorchFunctionMode):
    """Take a request for any of `dtypes` as one for float64, also in a checkpointed layer.

    Otherwise the truth shares the CPU's rounding, and a device that rounds less is blamed.
    Constants that follow a type, such as its epsilon, stay those of the model's type `own`.
    """

    def __init__(self, dtypes: Collection[torch.dtype], own: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtypes = dtypes
        self.own = own
        self.narrowed: set[str] = set()  # the operators that had to run in float32

    @contextmanager
    def running(self) -> Iterator[None]:
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self.dtypes else usual)
        try:
            with self, own_limits(self.own, torch.float64) if self.dtypes else nullcontext():
                yield
        finally:
            torch.set_default_dtype(usual)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARDS:
            return backward_under(self, Operation(func, args, kwargs))
        if not self.dtypes or func is Tensor.view:  # a view's type says how to read the bits
            return func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default:  # autograd's own, seen through a dispatch mode
            return func(*args, **kwargs)
        if _CASTS.get(func) in self.dtypes:
            return Tensor.double(*args, **kwargs)
        wide = {name: self._widen(value) for name, value in kwargs.items()}
        call = Operation(func, tuple(map(self._widen, args)), wide)
        if func in _RMS_NORMS and call.argument(3, "eps") is None:
            call = Operation(func, call.args[:3], wide | {"eps": torch.finfo(torch.float32).eps})
        if func in _GROUPED_PRODUCTS and (product := _grouped_product(call)) is not None:
            return product
        try:
            return call.run()
        except RuntimeError:
            # First for a float32 constant that is no buffer, and then for a missing kernel.
            with suppress(RuntimeError):
                return _in_type(call, torch.float64)
            result = _in_type(call, torch.float32)
            self.narrowed.add(getattr(func, "__name__", str(func)))
            return result

    def _widen(self, value: Any) -> Any:
        if value is torch.complex64:
            return torch.complex128
        return torch.float64 if isinstance(value, torch.dtype) and value in self.dtypes else value


def _in_type(call: Operation, dtype: torch.dtype) -> Any:
    """Run with every real number in this type. Results come back in float64."""
    copies: dict[int, Tensor] = {}
    tensors: list[Tensor] = []

    def cast(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return dtype if value.is_floating_point else value
        cast = value.to(dtype) if value.is_floating_point() else value
        cast = value.to(dtype.to_complex()) if value.is_complex() else cast
        copies[id(cast)] = value
        tensors.append(cast)
        return cast

    def restore(result: Tensor) -> Tensor:
        if (original := copies.get(id(result))) is not None:  # it worked in place
            return original if original is result else original.copy_(result)
        if result.is_complex():
            return result.to(torch.complex128)
        return result.double() if result.is_floating_point() else result

    args, kwargs = tree_map_only((Tensor, torch.dtype), cast, (call.args, call.kwargs))
    result = tree_map_only(Tensor, restore, call.func(*args, **kwargs))
    for copy in tensors:  # it may have written to others, as to running statistics
        original = copies[id(copy)]
        is_state = copy is not original and is_dense(copy) and not copy.requires_grad
        if is_state and copy.shape != original.shape:
            original.data = copy.double()
        elif is_state and not torch.equal(copy.nan_to_num(), original.to(copy.dtype).nan_to_num()):
            original.copy_(copy)
    return result


def _grouped_product(call: Operation) -> Tensor | None:
    """Multiply each run of rows by its own matrix, as experts do. Return None for other forms."""
    if len(call.args) != 2 or call.kwargs.get("bias") is not None:
        return None
    rows, matrices = call.args
    if (rows.dim(), matrices.dim()) != (2, 3):
        return None
    ends = [0, *call.kwargs["offs"].tolist()]
    parts = [rows[a:b] @ matrix for (a, b), matrix in zip(pairwise(ends), matrices, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(rows) - ends[-1]))


def own_limits(own: torch.dtype, default: torch.dtype) -> AbstractContextManager[Any]:
    """Have `torch.finfo` give the limits of the model's `own` type for float64."""
    finfo = (module := threads.own(torch)).finfo

    def own_finfo(type: torch.dtype = default) -> torch.finfo:
        return finfo(own if type is torch.float64 else type)

    return mock.patch.object(module, "finfo", own_finfo)
