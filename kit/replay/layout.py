"""Where a model's tensors are, which are tied, and which are frozen."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from kit.replay import state


@dataclass(frozen=True)
class Place:
    device: torch.device
    dtype: torch.dtype
    trainable: bool
    tied_to: str  # the first name of this tensor: its own, unless it is tied


Layout = dict[str, Place]


def read_layout(model: nn.Module) -> Layout:
    first_names: dict[int, str] = {}
    layout = {
        name: Place(p.device, p.dtype, p.requires_grad, first_names.setdefault(id(p), name))
        for name, p in state.parameters(model).items()
    }
    return layout | {
        name: Place(buffer.device, buffer.dtype, False, name)
        for name, buffer in state.buffers(model).items()
    }
