"""The notebook's step in evaluation mode, with no backward pass and no update."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from kit.checks.step.recipe import Recipe
from kit.replay.observer import Observer
from kit.replay.state import Tensors


class _ForwardOnly:
    def __init__(self, device: Any) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def backward(self, loss: torch.Tensor) -> None:
        pass

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        pass


def evaluate(recipe: Recipe, model: nn.Module, batch: Any, device: Any) -> Tensors:
    """The step's outputs, still on the device."""
    optimizer = recipe.make_optimizer(model)
    model.eval()
    with torch.no_grad(), Observer(model, optimizer, follow={}) as seen:
        seen.keep_loss(recipe.train_step(model, batch, optimizer, _ForwardOnly(device)))
    model.train()
    return seen.outputs
