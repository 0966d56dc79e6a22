"""What is kept of a dropout mask once its step has been compared."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from kit.replay.draws import Dropout

_KEPT_DRAWS = 4096


@dataclass
class Mask:
    place: str
    step: int
    rank: int
    rate: float  # as the host's model states it
    draws: int = 0  # none, if the device made no mask here
    dropped: int = 0
    first: Tensor | None = None  # draws, true where dropped
    # Draws that must be independent: its two halves, and then neighbours along each axis.
    pairs: list[Tensor] = field(default_factory=list)
    scale: float | None = None  # of the values that were kept, if the sample has any
    dtype: torch.dtype = torch.float32
    whole_channels: bool = True


def summarize(
    place: str, step: int, rank: int, dropout: Dropout, kept: Tensor | None, sample: Tensor | None
) -> Mask:
    mask = Mask(place, step, rank, dropout.rate)
    if kept is None or sample is None:
        return mask
    if dropout.shared_dimensions:
        channels = kept.flatten(-dropout.shared_dimensions)
        mask.whole_channels, kept = bool((channels == channels[..., :1]).all()), channels[..., 0]
    dropped = ~kept.flatten()
    mask.draws, mask.dropped, mask.dtype = len(dropped), int(dropped.sum()), sample.dtype
    mask.first = dropped[:_KEPT_DRAWS].clone()
    mask.pairs = [_pair(dropped, dropped[len(dropped) // 2 :], len(dropped) // 2)]
    for axis in range(kept.dim()):
        lines = kept.movedim(axis, 0)
        mask.pairs.append(~_pair(lines[::2], lines[1::2], lines[1::2].numel()))
    inputs, results = sample.double()[:, sample[1] != 0]
    if len(inputs):
        mask.scale = float(inputs @ results / (inputs @ inputs))
    return mask


def _pair(first: Tensor, second: Tensor, count: int) -> Tensor:
    return torch.stack([side.flatten()[: min(count, _KEPT_DRAWS)] for side in (first, second)])
