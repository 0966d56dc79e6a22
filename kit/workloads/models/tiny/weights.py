"""Weights that hide no path: none is constant, and attention is far from uniform."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn

from kit.private.torch import BatchNorm, ConvNd

# Decay rates and the like, whose own initial values keep a recurrence stable.
_DYNAMICS = re.compile(r"A_log|time_(decay|first|mix)|dt_|recurrent_param|logit_scale")


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Draw every trainable weight anew, at a scale that hides no path."""
    done = set()
    spread = getattr(getattr(model, "config", None), "initializer_range", None)
    # Embeddings first: a weight that is tied to one is drawn as one.
    for module in sorted(model.modules(), key=lambda m: not isinstance(m, nn.Embedding)):
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) not in done and weight.requires_grad and weight.is_floating_point():
                done.add(id(weight))
                weight.copy_(_drawn(module, name, weight, spread))
        if hasattr(
            module, "weight_g"
        ):  # the older weight norm leaves a result that cannot be copied
            module.weight = module.weight.detach()  # type: ignore[operator]
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):  # a router's, which training moves without gradients
            buffer.copy_(0.05 * torch.randn_like(buffer))


def _drawn(
    module: nn.Module, name: str, weight: torch.Tensor, spread: float | None
) -> torch.Tensor:
    noise = torch.randn(weight.shape)
    if spread and weight.ndim == 1 and spread != 1 and (weight == spread).all():
        return weight * (1 + 0.1 * noise)  # stored small, and divided by that again in use
    if isinstance(module, nn.Embedding):
        if module.padding_idx is not None:
            noise[module.padding_idx] *= weight[module.padding_idx].any()
        return 0.3 * noise
    if _DYNAMICS.search(name):
        return weight + 0.05 * noise
    if name == "bias" and isinstance(module, BatchNorm):
        # Around zero, each batch norm and ReLU widens the gradient's rounding error by a fifth.
        return 1 + 0.2 * noise
    if "bias" in name and weight.ndim == 1:
        return weight + 0.1 * noise
    is_norm = "Norm" in type(module).__name__
    is_layer = isinstance(module, nn.Linear | ConvNd)
    if is_layer or (weight.squeeze().ndim > 1 and not is_norm):
        return noise * _fan_in(module, weight) ** -0.5
    if weight.numel() and weight.abs().max() < 0.2:  # a closed gate, a layer scale, a class token
        return 0.5 + 0.1 * noise if is_norm or weight.ndim < 2 else 0.3 * noise
    return weight * (1 + 0.1 * noise)


def _fan_in(module: nn.Module, weight: torch.Tensor) -> int:
    if isinstance(module, ConvNd):
        return max(1, weight[0].numel())
    return max(1, weight.shape[0 if type(module).__name__ == "Conv1D" else -1])


def gather_statistics(trial: nn.Module) -> None:
    """Make the next pass leave its own statistics in the batch norms."""
    for module in trial.modules():
        if isinstance(module, BatchNorm):
            module.momentum = 1.0


@torch.no_grad()
def adopt_statistics(model: nn.Module, trial: nn.Module) -> None:
    """Set the batch norms' statistics near the trial's.

    Evaluation is then well scaled, yet differs from training.
    """
    seen: dict[str, Any] = dict(trial.named_modules())
    for name, ours in model.named_modules():
        if not isinstance(ours, BatchNorm) or ours.running_mean is None or ours.running_var is None:
            continue
        mean, variance = seen[name].running_mean, seen[name].running_var
        ours.running_mean.copy_(mean + 0.1 * variance.sqrt() * torch.randn_like(mean))
        ours.running_var.copy_(variance * (1 + 0.4 * torch.rand_like(variance)) + 0.01)
