"""Float32 products whose factors a device may cut to fewer bits, as TF32 and a TPU's default do."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kit.replay.operators import calls
from kit.replay.operators.kinds import plain_name

_KINDS = {
    "conv": r".*conv(olution|\dd|_tbc|_transpose|_depthwise).*",
    "rnn": r".*(rnn|lstm|gru).*",
    "attention": r"_scaled_dot_product_.*",
    "matmul": r"(add|badd|addb)?b?mm|(add)?mv|matmul|linear|_grouped_mm|_addmm_activation"
    r"|_trilinear|_euclidean_dist|affine_grid_generator|linalg_(matrix_exp|pinv)",
}
# What a kind may be computed with, besides its own kernels.
_MADE_OF = {"conv": "matmul", "rnn": "matmul"}
_NO_FACTORS = ("bias", "attn_mask", "attn_bias", "logsumexp", "out")


@cache
def kind_of_product(op: Any) -> str | None:
    name = plain_name(op) if op.namespace == "aten" else ""
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None)


def precision_of(
    op: Any, arguments: dict[str, Any], allowed: Mapping[str, str], in_step: bool = False
) -> str | None:
    """Return the precision that the settings allow this call's factors, if it is not float32.

    `in_step` asks for the CPU's call in a whole step, where the device may have used no fused
    kernel for attention.
    """
    if not (allowed and (kind := kind_of_product(op))):
        return None
    if not any(tensor.dtype is torch.float32 for _, tensor in calls.named(arguments, Tensor)):
        return None
    if any(t.dtype in (torch.bfloat16, torch.float16) for _, t in calls.named(arguments, Tensor)):
        return None
    return allowed.get(kind) or allowed.get("matmul" if in_step else _MADE_OF.get(kind, kind))


def cut(tensor: Tensor, digits: torch.dtype, rounds: bool = False) -> Tensor:
    """Return float32 values with only that type's digits, cut off or rounded."""
    dropped = 23 + round(math.log2(torch.finfo(digits).eps))
    bits = tensor.float().view(torch.int32) + (rounds << (dropped - 1))
    short = (bits & -(1 << dropped)).view(torch.float32)
    return short.to(tensor.dtype).where(tensor.isfinite(), tensor)


def is_factor(name: str, tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout is torch.strided and name not in _NO_FACTORS


def shortened(arguments: dict[str, Any], digits: torch.dtype) -> dict[str, Any]:
    """Cut each factor off. Some kernels round instead, which errs less."""
    return {
        name: cut(value, digits) if isinstance(value, Tensor) and is_factor(name, value) else value
        for name, value in arguments.items()
    }
