"""A model's tensors under the names that they had before a device wrapped it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kit.tensors import host_copy

Tensors = dict[str, torch.Tensor]

# Where sharding, checkpointing and compiling wrappers keep the module that they wrap.
_WRAPPED = {"_orig_module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def parameters(model: nn.Module) -> Tensors:
    """A tied weight appears under each of its names."""
    named = unwrapped(model).named_parameters(remove_duplicate=False)
    return {plain_name(name): parameter for name, parameter in named}


def buffers(model: nn.Module) -> Tensors:
    named = unwrapped(model).named_buffers(remove_duplicate=False)
    return {plain_name(name): buffer for name, buffer in named}


@dataclass
class State:
    """All that a step starts from, copied to the host."""

    weights: Tensors
    buffers: Tensors
    optimizer: dict[str, dict[str, Any]] = field(default_factory=dict)


def read_state(
    model: nn.Module, names: Iterable[str], optimizer: torch.optim.Optimizer | None = None
) -> State:
    """`names` are the weights to read: the original model's, so a tied weight is read once."""
    live = parameters(model)
    state = State(
        weights={name: host_copy(live[name]) for name in names},
        buffers={name: host_copy(buffer) for name, buffer in buffers(model).items()},
    )
    if optimizer is not None:
        state.optimizer = {name: optimizer_state(optimizer, live[name]) for name in state.weights}
    return state


def optimizer_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    return {
        key: host_copy(value) if isinstance(value, torch.Tensor) else value
        for key, value in optimizer.state.get(parameter, {}).items()
    }
