"""Restarts a 16-bit step's references from the device's own values, at each norm over positions.

Every such norm amplifies the rounding before it. In bf16, a fresh ResNet-50's gradients end 50%
from float64, which would hide any fault. So a reference compares the norm's input with the
device's, and goes on from the device's. Then only the rounding between two norms counts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from kit.replay.branches import Operation

NORMS = (F.batch_norm, F.group_norm, F.instance_norm)


class Anchor:
    name = "norm's input"

    def note(self, call: Operation) -> tuple[Any, Tensor]:
        is_short = call.input.dtype in (torch.bfloat16, torch.float16)
        return call.run(), call.input.detach().clone() if is_short else torch.empty(0)

    def shape(self, call: Operation) -> torch.Size:
        return call.input.shape

    def follow(self, call: Operation, device_input: Tensor) -> tuple[Any, float]:
        """No tie is at stake: the comparison takes the input as one of the step's outputs."""
        own = call.input
        return call.on(own - own.detach() + device_input.to(own.dtype)), 0.0


def is_anchor(place: str) -> bool:
    return f"({Anchor.name})" in place
