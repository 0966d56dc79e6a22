"""The notebook's own code for a training step. Training, references and timing all call it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from kit.devices.base import PRECISIONS
from kit.errors import unknown_name


@dataclass
class Recipe:
    """`train_step(model, batch, optimizer, device)` returns the loss.

    It calls `device.autocast`, `device.backward` and `device.step`, and takes every random input
    from the batch.
    """

    make_model: Callable[[], nn.Module]
    make_optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    train_step: Callable[[nn.Module, Any, torch.optim.Optimizer, Any], torch.Tensor]
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise unknown_name("precision", self.precision, PRECISIONS)

    @cached_property
    def initial_model(self) -> nn.Module:
        """Made once, on the CPU, from the seed. It is only ever copied."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return self.make_model().train()

    @cached_property
    def reference_models(self) -> dict[bool, nn.Module]:
        """One copy for each reference. Copying is slow, and Gaudi's lazy mode never frees one."""
        return {}

    def new_model(self, dropout: bool = True) -> nn.Module:
        model = copy.deepcopy(self.initial_model)
        if not dropout:
            disable_dropout(model)
        return model


def disable_dropout(model: nn.Module) -> None:
    """Zero every dropout rate, but stay in training mode, which batch norm needs."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        # Attention, stochastic depth and layer drop keep their rates as plain attributes.
        for name, value in list(vars(module).items()):
            if "drop" in name and isinstance(value, float):
                setattr(module, name, 0.0)
