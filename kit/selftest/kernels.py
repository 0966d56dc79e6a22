"""Kernels that are wrong in 16 bits, planted below the recorder, as a back end's own are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kit.devices.base import SIXTEEN_BITS
from kit.private.torch import TorchDispatchMode

aten = torch.ops.aten
Kernel = Callable[..., Any]  # takes the real operator, and then its arguments


@dataclass(frozen=True)
class KernelChange:
    name: str
    op: Any
    kernel: Kernel
    precision: str = "bf16"
    is_harmless: bool = False
    any_type: bool = False  # or only where the first argument has 16 bits

    @property
    def operator(self) -> str:
        return str(self.op.overloadpacket)


class PlantedKernel(TorchDispatchMode):
    def __init__(self, change: KernelChange) -> None:
        super().__init__()
        self.change = change

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        change = self.change
        is_meant = func is change.op and (
            change.any_type or str(args[0].dtype).removeprefix("torch.") in SIXTEEN_BITS
        )
        return (
            change.kernel(func, *args, **kwargs or {}) if is_meant else func(*args, **kwargs or {})
        )


def in_float32(finish: Callable[[Tensor, torch.dtype], Tensor]) -> Kernel:
    """Return a kernel that computes in float32, and leaves the last rounding to `finish`."""

    def kernel(op: Any, *args: Any, **kwargs: Any) -> Tensor:
        wide = [arg.float() if isinstance(arg, Tensor) else arg for arg in args]
        return finish(op(*wide, **kwargs), args[0].dtype).to(args[0].dtype)

    return kernel


def scaled(error: float, precision: str, op: Any = aten.gelu_backward.default) -> KernelChange:
    name = f"{op.overloadpacket.__name__} {100 * error:g}% too large in {precision}"
    kernel = in_float32(lambda result, _: result * (1 + error))
    return KernelChange(name, op, kernel, precision, any_type=precision == "float32")


def _truncated(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Truncate by arithmetic, since a compiler may drop a cast there and back."""
    spacing = torch.exp2(torch.floor(torch.log2(result.abs() + 1e-30))) * torch.finfo(dtype).eps
    return torch.trunc(result / spacing) * spacing


def _short_accumulator(op: Any, left: Tensor, right: Tensor) -> Tensor:
    """Sum in 16 bits, on the host: a lazy device would unroll the loop into a huge graph."""
    total = torch.zeros(len(left), right.shape[1], dtype=left.dtype)
    for column, row in zip(left.cpu().float().T, right.cpu().float(), strict=True):
        total = (total + column[:, None] * row).to(left.dtype)
    return total.to(left.device)


def _sigmoid_gelu(op: Any, inputs: Tensor, **_: Any) -> Tensor:
    return (inputs.float() * (1.702 * inputs.float()).sigmoid()).to(inputs.dtype)


def _stale_tail(result: Tensor, _: torch.dtype) -> Tensor:
    flat = result.flatten()
    return torch.cat([flat[:-1], flat[-2:-1]]).view(result.shape)


def _lost_on_strides(op: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Lose the result in a contiguous copy, as Apple's MPS did, where Adam stood still."""
    op(weight.contiguous(), *args, **kwargs)
    return weight


def _two_halves(op: Any, left: Tensor, right: Tensor) -> Tensor:
    halves = zip(left.float().chunk(2, 1), right.float().chunk(2), strict=True)
    return torch.stack([op(*half) for half in halves]).sum(0).to(left.dtype)


def _gelu_from_erf(op: Any, inputs: Tensor, **_: Any) -> Tensor:
    return (inputs.float() * (1 + torch.erf(inputs.float() * 0.5**0.5)) / 2).to(inputs.dtype)


def _in(precision: str) -> list[KernelChange]:
    gelu, product = aten.gelu.default, aten.mm.default
    changes: list[tuple[str, Any, Kernel]] = [
        ("a product that truncates", product, in_float32(_truncated)),
        ("a product with a 16-bit accumulator", product, _short_accumulator),
        ("a GELU kernel by its sigmoid approximation", gelu, _sigmoid_gelu),
        ("a GELU kernel with a wrong last element", gelu, in_float32(_stale_tail)),
    ]
    return [KernelChange(f"{n} in {precision}", op, f, precision) for n, op, f in changes]


FAULTS = [
    scaled(0.01, "bf16", aten.mm.default),
    scaled(0.002, "fp16", aten.mm.default),
    *_in("bf16"),
    *_in("fp16"),
]
# A lazy device has no strides to lose a result on.
STRIDED_FAULT = KernelChange(
    "Adam's step lost on strided memory", aten.addcdiv_.default, _lost_on_strides, any_type=True
)
HARMLESS = [
    KernelChange("a bf16 product in two halves", aten.mm.default, _two_halves, is_harmless=True),
    KernelChange("a bf16 GELU from erf", aten.gelu.default, _gelu_from_erf, is_harmless=True),
]
