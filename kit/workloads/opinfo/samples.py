"""One call of a public function, and making it on a device, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kit.devices import Device
from kit.private.torch import tree_leaves, tree_map
from kit.replay.operators.calls import shapes_of
from kit.replay.operators.numbers import is_real
from kit.workloads.opinfo.sweep import BACKWARD, FORWARD

HOST = torch.device("cpu")
ARGUMENTS = "arguments"  # a phase's name: the tensors that were given, as the call left them
Change = Callable[[Tensor], Tensor]


@dataclass
class OnHost:
    """An argument that PyTorch wants on the CPU, wherever the others are."""

    tensor: Tensor


@dataclass
class Sample:
    function: Callable[..., Any]
    args: tuple[Any, ...]  # their tensors are on the CPU, and say which gets a gradient
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Takes out of a result what may differ between right ones, as an eigenvector's sign.
    normalized: Callable[[Any], Any] = lambda result: result
    out_of_place: Sample | None = None  # of one in place

    def __str__(self) -> str:
        given = [*self.args, *self.kwargs.values()]
        tensors = [value for value in tree_leaves(given) if isinstance(value, Tensor)]
        others = [repr(value) for value in self.args if not _has_tensor(value)]
        others += [f"{k}={value!r}" for k, value in self.kwargs.items() if not _has_tensor(value)]
        return ", ".join(filter(None, [shapes_of(tensors), *others]))[:200]

    @property
    def trains(self) -> bool:
        given = tree_leaves((self.args, self.kwargs))
        return any(isinstance(value, Tensor) and value.requires_grad for value in given)

    def phases(
        self,
        device: torch.device,
        change: Change | None = None,
        watch: Callable[[str], AbstractContextManager[Any]] = lambda phase: nullcontext(),
        backward: bool = True,
    ) -> Iterator[tuple[str, list[Tensor]]]:
        """Make the call on copies of its tensors. Yield the results, the copies, the gradients."""
        args, kwargs, copies = self._placed(device, change)
        leaves = [tensor for tensor in copies if tensor.requires_grad]
        with watch(FORWARD):
            returned = self.function(*args, **kwargs)
        results = [
            torch.as_tensor(value)
            for value in tree_leaves(self.normalized(returned))
            if isinstance(value, Tensor | int | float | complex)
        ]
        yield FORWARD, results
        yield ARGUMENTS, copies
        ends = [tensor for tensor in results if tensor.requires_grad and not tensor.is_sparse]
        if backward and ends and leaves:
            seeds = [_incoming_gradient(tensor) for tensor in ends]
            with watch(BACKWARD):
                found = torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
            pairs = zip(found, leaves, strict=True)
            yield (
                BACKWARD,
                [
                    torch.zeros(t.shape, dtype=t.dtype) if grad is None else grad
                    for grad, t in pairs
                ],
            )

    def _placed(self, device: torch.device, change: Change | None) -> tuple[Any, Any, list[Tensor]]:
        copies: dict[int, Tensor] = {}  # the same tensor may be given twice

        def placed(value: Any) -> Any:
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = _copy(value, device, change)
                return copies[id(value)]
            if isinstance(value, OnHost):
                return value.tensor
            if isinstance(value, torch.dtype) and change:
                return change(torch.zeros((), dtype=value)).dtype
            return device if isinstance(value, str | torch.device) and value in _CPU else value

        args, kwargs = tree_map(placed, (self.args, self.kwargs), is_leaf=is_size)
        return args, kwargs, [*copies.values()]


_CPU = ("cpu", HOST)


def read(tensors: list[Tensor], device: Device | None = None) -> list[Tensor]:
    """Return dense copies on the host."""
    if device and device.is_lazy:
        device.run_pending()
    return [tensor.detach().to(HOST, copy=True).to_dense() for tensor in tensors]


def is_size(value: Any) -> bool:
    """Return whether it is a torch.Size, which a pytree would make a plain tuple."""
    return type(value) is torch.Size


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor | OnHost) for leaf in tree_leaves(value))


def _copy(tensor: Tensor, device: torch.device, change: Change | None) -> Tensor:
    values = tensor.detach()
    is_part = values.layout is torch.strided and values.storage_offset()
    if is_part:  # as_strided may read the memory before it
        values = values.new_empty(0).set_(values.untyped_storage())
    values = (change(values) if change and is_real(values) else values).to(device, copy=True)
    if is_part:
        values = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    return values.requires_grad_(tensor.requires_grad)


def _incoming_gradient(result: Tensor) -> Tensor:
    """Return the same values for every device and type."""
    drawn = torch.randn(result.shape, generator=torch.Generator().manual_seed(result.numel()))
    return drawn.bfloat16().to(result.dtype).to(result.device)
