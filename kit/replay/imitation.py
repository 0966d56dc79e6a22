"""Gives a reference the device's shortcuts: products of fewer bits, and each stated coarseness.

Its error is then a fair measure of the device's.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kit.devices import Coarseness, Device
from kit.private.torch import DisableTorchFunction, OpOverload, TorchDispatchMode, tree_leaves
from kit.replay.limits import LIMITS, coarser
from kit.replay.operators import calls, products
from kit.replay.operators.allowance import unit_of
from kit.tensors import is_dense


@dataclass
class Shortcuts:
    """What a device was allowed at any time of a step."""

    products: dict[str, str] = field(default_factory=dict)  # as `Device.short_products`
    stated: tuple[Coarseness, ...] = ()

    def note(self, device: Device) -> None:
        if device.torch_device.type != "cpu":  # whose own kernels the reference runs anyway
            self.stated = device.coarseness
        for kind, precision in device.short_products().items():
            self.products[kind] = coarser(precision, self.products.get(kind, precision))


class Imitation(TorchDispatchMode):
    """Cut the factors of short products off, and move each coarse result by its stated error.

    `wide` is the type that float64 stands for, in a reference that has no other.
    """

    def __init__(self, shortcuts: Shortcuts, wide: torch.dtype | None = None) -> None:
        super().__init__()
        self.products = {} if wide else shortcuts.products  # a grid stands for them there
        # Without a factor it is a matter of 16 bits, which the limits of a whole step cover.
        self.stated = [stated for stated in shortcuts.stated if stated.factor > 1]
        self.wide, self._dice = wide, torch.Generator().manual_seed(0)
        self.precision = "float32"  # of the coarsest product so far

    @property
    def is_needed(self) -> bool:
        return bool(self.products or self.stated)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(func, OpOverload):
            return func(*args, **(kwargs or {}))
        with DisableTorchFunction():
            arguments = calls.by_name(func, args, kwargs or {})
            precision = products.precision_of(func, arguments, self.products, in_step=True)
            if precision and not calls.written(func):
                self.precision = coarser(self.precision, precision)
                arguments = products.shortened(arguments, LIMITS[precision].dtype)
                args, kwargs = calls.split(func, arguments)  # type: ignore[assignment]
        returned = func(*args, **(kwargs or {}))
        with DisableTorchFunction():
            for result in tree_leaves(returned) if self.stated and not func.is_view else ():
                if isinstance(result, Tensor) and result.is_floating_point() and is_dense(result):
                    self._move(str(func.overloadpacket), result)
        return returned

    def _move(self, operator: str, result: Tensor) -> None:
        dtype = self.wide or result.dtype
        name = str(dtype).removeprefix("torch.")
        if stated := next((c for c in self.stated if c.covers(operator, name)), None):
            most = (stated.factor - 1) * unit_of(dtype)
            shares = torch.empty(result.shape, dtype=torch.float64, device="cpu")
            shares.uniform_(0 if stated.leans else -most, most, generator=self._dice)
            result.copy_(result * (1 + shares))
