"""Fused attention by its formula, masks included. Each back end has kernels of its own for it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def attention(arguments: dict[str, Any]) -> dict[str, Tensor]:
    """The result, or the gradients. What else a kernel returns is for its backward pass alone."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    groups = query.shape[-3] // key.shape[-3]
    keys, values = (tensor.repeat_interleave(groups, -3) for tensor in (key, value))
    scale = arguments.get("scale")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    weights = _weights(query @ keys.mT * scale, mask, arguments.get("is_causal"))
    if (gradient := arguments.get("grad_out", arguments.get("grad_out_"))) is None:
        return {"result 0": weights @ values}

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.unflatten(-3, (-1, groups)).sum(-3)

    # From the forward result that it was given, so that a fault there is not counted again here.
    along = (gradient * arguments["out"]).sum(-1, keepdim=True)
    of_scores = weights * (gradient @ values.mT - along)
    gradients = {
        "result 0": of_scores @ keys * scale,
        "result 1": by_group(of_scores.mT @ query) * scale,
        "result 2": by_group(weights.mT @ gradient),
    }
    return gradients | ({} if mask is None else {"result 3": of_scores.sum_to_size(mask.shape)})


def _weights(scores: Tensor, mask: Tensor | None, is_causal: bool | None) -> Tensor:
    if is_causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril()
        scores = scores.masked_fill(~seen, -math.inf)
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
        # In float32, a mask of -1e9 swallows the scores of a row that is all masked.
        scores = scores.where(mask > -1e4, scores.float().double())
    elif mask is not None:
        scores = scores.where(mask, -math.inf)
    highest = scores.amax(-1, keepdim=True)
    weights = (scores - highest).exp()
    return (weights / weights.sum(-1, keepdim=True)).masked_fill(highest == -math.inf, 0)
