"""How far rounding alone can move a step: float64 arithmetic, cut short after every operator.

It uses none of the CPU's short kernels, so no fault of theirs can pass for rounding.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kit.private.torch import (
    DisableTorchFunction,
    TorchDispatchMode,
    decomposition_table,
    tree_map_only,
)

_aten = torch.ops.aten
# These add something tiny to something large, and take the large part away again. The loss of a
# model that is sure of its answer is log(1 + 1e-6), whose rounding the result alone does not show.
_CANCELLING = {
    _aten._log_softmax, _aten._log_softmax_backward_data, _aten.binary_cross_entropy_with_logits,
    _aten.log_sigmoid_backward, _aten.gelu, _aten.gelu_backward, _aten.softplus_backward,
}  # fmt: skip
_NORMS = (_aten.native_batch_norm.default, _aten.native_group_norm.default)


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

    def running_sum(self, rows: Tensor) -> Tensor:
        """Add up the rows, and round after each."""
        scale = self.shift / (float(rows.abs().max()) or 1)
        return reduce(torch.add, (rows * scale).to(self.dtype)).to(rows.dtype) / scale


class Rounding(TorchDispatchMode):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        aliases = [returned.alias_info for returned in func._schema.returns if returned.alias_info]
        with DisableTorchFunction():
            if not aliases and func.overloadpacket in _CANCELLING:
                with Rounding(Grid(torch.float32, self.grid.shift)):  # as in a 16-bit kernel too
                    in_steps = decomposition_table[func](*args, **(kwargs or {}))
                result.copy_(in_steps)
            if func in _NORMS and result[0].numel() and result[2].numel():
                self._scale_before_centring(result[0], result[2], *args[:2])
            if func is _aten.native_layer_norm_backward.default and self.grid.dtype.itemsize == 2:
                self._sum_rows_in_turn(result, *args[:5])
            if not aliases:
                return tree_map_only(Tensor, self.grid.round, result)
            if aliases[0].is_write and torch.Tag.pointwise in func.tags:
                tree_map_only(Tensor, lambda made: made.copy_(self.grid.round(made)), result)
        return result

    def _scale_before_centring(
        self, output: Tensor, rstd: Tensor, inputs: Tensor, weight: Tensor | None
    ) -> None:
        """Add the rounding of x * scale - mean * scale, which shows in a constant group."""
        scale = rstd.repeat_interleave(inputs.shape[1] // rstd.shape[-1], -1)
        scale = scale if weight is None else scale * weight
        scaled = inputs * scale.reshape(-1, inputs.shape[1], *[1] * (inputs.dim() - 2))
        output.add_(Grid(torch.float32, self.grid.shift).round(scaled) - scaled)

    def _sum_rows_in_turn(
        self,
        results: Any,
        incoming: Tensor,
        inputs: Tensor,
        _shape: Any,
        mean: Tensor,
        rstd: Tensor,
    ) -> None:
        """Add up layer norm's two weight gradients in 16 bits as the CPU does, which stalls."""
        terms = incoming * (inputs - mean) * rstd, incoming
        for gradient, rows in zip(results[1:], terms, strict=True):
            if gradient is not None and rows.numel():
                gradient.copy_(self.grid.running_sum(rows.reshape(-1, *gradient.shape)))
