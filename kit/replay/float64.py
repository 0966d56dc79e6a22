"""Keeps a float64 step in float64, where its code asks for float32 or for the default type."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from kit.tensors import named_tensors


@contextmanager
def all_in_float64() -> Iterator[None]:
    """Otherwise the truth shares the CPU's rounding, and a device that rounds less is blamed."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widened():
            yield
    finally:
        torch.set_default_dtype(usual)


class _Widened(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.float:
            return torch.Tensor.double(*args, **kwargs)
        if func is torch.autograd.backward:
            # A checkpointed layer runs again in there. Given no tensor, the call keeps this mode.
            edges = [get_gradient_edge(loss) for _, loss in named_tensors(args[0])]
            with _Widened():
                return func(edges, **kwargs)
        if func is torch.Tensor.view:  # its type says how to read the bits
            return func(*args, **kwargs)
        return func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})


def _widen(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value
