"""Runs an update in its own types, with each result rounded correctly or moved at random.

Two such runs differ by what rounding can do to each tensor: through cancellation, a short type, a
sign near a tie, or a quantizer's nearest code.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kit.private.torch import DispatchKey, DispatchKeySet, TorchDispatchMode
from kit.replay.operators import calls, norms
from kit.tensors import is_ordinary

# In units of a type's epsilon. About five times a true rounding, so that a tie is rarely missed.
_MOST_MOVED = 2
_CPU = DispatchKeySet(DispatchKey.CPU)
_NORMS = (torch.ops.aten.linalg_vector_norm.default, torch.ops.aten.norm.Scalar)


class Dithering(TorchDispatchMode):
    """Run each operator in float64, and move its result as rounding might.

    `sign` 0 moves nothing. With one seed, 1 and -1 move each value in opposite directions.
    """

    def __init__(self, seed: int = 0, sign: int = 0) -> None:
        super().__init__()
        self.sign, self._generator = sign, torch.Generator().manual_seed(seed)
        self.draws = 3 * seed + sign + 1  # the seed for an optimizer that rounds at random
        # It reads bits, has kernels or tensors of its own, or casts: a cast to the type that a
        # tensor has already makes no copy, so the same code does something else in float64.
        self.needs_its_types = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        arguments = calls.by_name(func, args, kwargs or {})
        tensors = [tensor for _, tensor in calls.named(arguments, Tensor)]
        is_own_kernel = bool(tensors) and func.namespace != "aten"
        is_subclass = any(t.__torch_dispatch__ is not Tensor.__torch_dispatch__ for t in types)
        self.needs_its_types |= is_own_kernel or is_subclass or _changes_type(func, arguments)
        if is_subclass:
            return NotImplemented  # it turns the call into some on plain tensors
        if is_own_kernel:
            with self:  # one that is written in Python is made of operators in turn
                return func.redispatch(_CPU, *args, **(kwargs or {}))
        is_dense = all(tensor.layout is torch.strided for tensor in tensors)
        if func.is_view or not is_dense or torch.Tag.nondeterministic_seeded in func.tags:
            return func(*args, **(kwargs or {}))
        wide = calls.each(arguments, _widened)
        returned = func(*args, **(kwargs or {}))
        results = truths = calls.outcome(func, arguments, returned)
        with suppress(RuntimeError):  # it has no float64 form
            truths = calls.outcome(func, wide, calls.invoke(func, wide))
        for name, result in results.items():
            if _is_real(result):
                lost = _lost_by_norm(wide) if self.sign and func in _NORMS else 0
                result.copy_(self.moved(truths[name], result.dtype, lost))
        return returned

    def moved(self, tensor: Tensor, dtype: torch.dtype, more: float = 0) -> Tensor:
        if not self.sign or not _is_real(tensor) or dtype.itemsize == 1:
            return tensor
        tensor, most = tensor.double(), _MOST_MOVED * torch.finfo(dtype).eps + more
        shares = torch.empty(tensor.shape, device="cpu").uniform_(
            -most, most, generator=self._generator
        )
        # Whole numbers are exact, and an optimizer counts with them.
        return tensor.addcmul(tensor, shares.masked_fill_(tensor.frac() == 0, 0), value=self.sign)


def _lost_by_norm(arguments: dict[str, Any]) -> float:
    """Return the share of a whole tensor's norm that a running sum of its squares loses."""
    squares = arguments["self"].abs().double().square().reshape(1, -1)
    if arguments.get("dim") is not None or not 0 < squares.sum() < math.inf:
        return 0
    return float(norms.lost(squares, torch.float32) / squares.sum()) / 2


def _changes_type(op: Any, arguments: dict[str, Any]) -> bool:
    if op is not torch.ops.aten._to_copy.default:
        return op is torch.ops.aten.view.dtype
    tensor, dtype = arguments["self"], arguments.get("dtype")
    is_real = _is_real(tensor) and dtype is not None and dtype.is_floating_point
    return is_real and tensor.dim() > 0 and dtype is not tensor.dtype


def _is_real(value: Any) -> bool:
    is_plain = is_ordinary(value) and value.layout is torch.strided
    return is_plain and value.is_floating_point()


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(torch.float64 if _is_real(value) else value.dtype, copy=True)
