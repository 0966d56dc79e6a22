"""Restarts a 16-bit step's references from the device's own values, at each norm over positions.

Every such norm amplifies the rounding before it. In bf16, a fresh ResNet-50's gradients end 50%
from float64, which would hide any fault. So a reference compares the norm's input with the
device's, and goes on from the device's. Then only the rounding between two norms counts.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.replay.branches import Branch, Operation

_NORMS = (F.batch_norm, F.group_norm, F.instance_norm)


class Anchor(Branch):
    def inputs(self, call: Operation) -> list[Tensor]:
        return [call.input]

    def note(self, call: Operation) -> list[Tensor]:
        is_short = call.input.dtype in (torch.bfloat16, torch.float16)
        return super().note(call) if is_short else [torch.empty(0)]

    def follow(self, call: Operation, noted: list[Tensor]) -> tuple[Any, float]:
        """No tie is at stake: the comparison takes the input as one of the step's outputs."""
        own = call.input
        return call.on(own - own.detach() + noted[0].to(own.dtype)), 0.0


_ANCHOR = Anchor("norm's input")


def anchor_of(call: Operation) -> Anchor | None:
    return _ANCHOR if call.func in _NORMS else None


def is_anchor(place: str) -> bool:
    return f"({_ANCHOR.name})" in place
