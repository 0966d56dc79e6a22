"""Tensors as NumPy arrays. The judge casts and rounds with none of the kernels that it judges."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def array(tensor: Tensor) -> Array:
    """Exactly, in a type that NumPy has."""
    if tensor.dtype is torch.bfloat16:
        high = tensor.view(torch.int16).numpy()
        return np.asarray(np.left_shift(high, 16, dtype=np.int32)).view(np.float32)
    is_byte = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_byte else tensor).resolve_conj().resolve_neg().numpy()


def flat(tensor: Tensor) -> Array:
    """A complex number is two real ones."""
    values = array(tensor).ravel()
    return values.view(values.real.dtype) if tensor.is_complex() else values


def widened(tensor: Tensor) -> Tensor:
    """A contiguous copy, whose real numbers have 64 bits."""
    dtype = None if not is_real(tensor) else np.complex128 if tensor.is_complex() else np.float64
    with np.errstate(invalid="ignore"):  # memory that nothing wrote may hold any NaN
        return torch.from_numpy(np.array(array(tensor), dtype=dtype, order="C"))


def same_bits(first: Tensor, second: Tensor) -> bool:
    bits = _BITS.get(first.element_size(), first.dtype)
    return bool(np.array_equal(first.view(bits).numpy(), second.view(bits).numpy()))


def unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return float(torch.finfo(dtype).eps) / 2


def underflow(dtype: torch.dtype) -> float:
    """Much hardware takes the subnormals of float32 and bf16 for zero. fp16 needs its own."""
    tiny = float(torch.finfo(dtype).tiny)
    return tiny if tiny < 1e-30 else tiny * unit(dtype)


def rounded(values: Array, dtype: torch.dtype, how: Any = np.rint) -> Array:
    """To the nearest number of the type, and a tie to the even one."""
    info, values = torch.finfo(dtype), values.astype(np.float64)
    exponent = np.frexp(np.maximum(np.abs(values), info.tiny))[1]
    spacing = np.ldexp(unit(dtype), exponent)
    short = how(values / spacing) * spacing
    return np.where(np.abs(short) > info.max, np.copysign(np.inf, values), short)
