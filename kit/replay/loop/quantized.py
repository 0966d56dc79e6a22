"""Quantized weights, which a twin holds as the real numbers that they stand for."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.replay.anchors import int8_vectorwise_quant
from kit.replay.loop.tape import UnreplayableError
from kit.tensors import decoded, is_distributed, is_wrapper


class Dequantized(nn.Module):
    """A linear layer, in place of one that multiplies by packed integers."""

    weight: Tensor
    bias: Tensor | None
    compute_dtype: torch.dtype | None
    threshold: float | None  # of an 8-bit layer, for the inputs that it never rounds

    def forward(self, inputs: Tensor) -> Tensor:
        if self.threshold is not None:
            rows = inputs.reshape(-1, inputs.shape[-1])
            inputs = int8_vectorwise_quant(rows, self.threshold).reshape(inputs.shape)
        dtype = self.compute_dtype or inputs.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(inputs.to(dtype), self.weight.to(dtype), bias).to(inputs.dtype)


def is_quantized(weight: Tensor) -> bool:
    return (is_wrapper(weight) and not is_distributed(weight)) or _is_packed(weight)


def dequantized(weight: Any, layer: nn.Module | None) -> Tensor:
    """Return its values on the host. `layer` holds it, and may keep its scales."""
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        values = _unpacked(weight, layer) if _is_packed(weight) else decoded(weight)
    if values is None or getattr(weight, "act_quant_kwargs", None):  # which rounds the inputs too
        raise UnreplayableError(
            f"The kit cannot follow the arithmetic of a {type(weight).__name__}. It judges "
            "quantized weights that a layer multiplies by its inputs as they are."
        )
    return values.detach().to("cpu", copy=True).contiguous()


def plain_layer(layer: nn.Module) -> dict[str, Any] | None:
    """Return the attributes of the `Dequantized` that stands for it, if it needs one."""
    if not any(map(_is_packed, layer.parameters(recurse=False))):
        return None
    own = {key: vars(layer)[key] for key in vars(nn.Module())}
    sizes = {key: vars(layer).get(key) for key in ("in_features", "out_features", "compute_dtype")}
    return own | sizes | {"threshold": getattr(vars(layer).get("state"), "threshold", None)}


def compute_types(model: nn.Module) -> set[torch.dtype]:
    """Return the types that its packed layers cast their inputs to."""
    return {(plain_layer(m) or {}).get("compute_dtype") for m in model.modules()} - {None}  # type: ignore[return-value]


# bitsandbytes keeps its scales beside the weight, and its kernels in the layer.


def _is_packed(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("bitsandbytes.")


def _unpacked(weight: Any, layer: Any) -> Tensor | None:
    if not isinstance(layer, nn.Linear) or weight.requires_grad:
        return None
    values: Tensor
    if state := getattr(weight, "quant_state", None):
        functional = importlib.import_module("bitsandbytes.functional")
        values = functional.dequantize_4bit(weight.data, state)
        return values
    if weight.dtype is not torch.int8:
        return None
    scales = vars(layer)["state"].SCB if weight.SCB is None else weight.SCB
    values = weight.data * (scales[:, None] / 127)
    return values
