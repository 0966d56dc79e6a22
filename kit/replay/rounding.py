"""How far rounding alone can move a step: float64 arithmetic, cut short after every operator.

It uses none of the CPU's short kernels, so no fault of theirs can pass for rounding.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
# These add something tiny to something large, and take the large part away again. The loss of a
# model that is sure of its answer is log(1 + 1e-6), whose rounding the result alone does not show.
_CANCELLING = {
    _aten._log_softmax, _aten._log_softmax_backward_data, _aten.binary_cross_entropy_with_logits,
    _aten.log_sigmoid_backward, _aten.gelu, _aten.gelu_backward, _aten.softplus_backward,
}  # fmt: skip


@dataclass(frozen=True)
class Grid:
    """A type's digits, but not its range. Another `shift` gives other errors of the same size."""

    dtype: torch.dtype
    shift: float = 1.0

    def round(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is not torch.float64 or tensor.layout is not torch.strided:
            return tensor
        fraction, exponent = torch.frexp(tensor * self.shift)
        unit = torch.finfo(self.dtype).eps / 2
        short = (fraction / unit).round_().mul_(unit / self.shift).mul_(exponent.double().exp2_())
        # Whole numbers are exact in every type, and a step may count with them.
        exact = ~short.isfinite() | (tensor == tensor.round())
        return torch.empty_like(tensor).copy_(tensor.where(exact, short))


class Rounding(TorchDispatchMode):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        aliases = [returned.alias_info for returned in func._schema.returns if returned.alias_info]
        with torch._C.DisableTorchFunction():
            if not aliases and func.overloadpacket in _CANCELLING:
                with Rounding(Grid(torch.float32, self.grid.shift)):  # as in a 16-bit kernel too
                    in_steps = decomposition_table[func](*args, **(kwargs or {}))
                result.copy_(in_steps)
            if not aliases:
                return tree_map_only(Tensor, self.grid.round, result)
            if aliases[0].is_write and torch.Tag.pointwise in func.tags:
                tree_map_only(Tensor, lambda made: made.copy_(self.grid.round(made)), result)
        return result
