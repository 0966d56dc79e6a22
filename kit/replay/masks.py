"""What is kept of a dropout mask once its step has been compared."""

from __future__ import annotations

from dataclasses import dataclass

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
    # True where dropped: the first draws, and the first of the second half.
    first: Tensor | None = None
    middle: Tensor | None = None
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
        mask.whole_channels = bool((kept == kept[..., :1]).all())
        kept = kept.flatten(-dropout.shared_dimensions)[..., 0]
    dropped = ~kept.flatten()
    mask.draws, mask.dropped, mask.dtype = len(dropped), int(dropped.sum()), sample.dtype
    mask.first = dropped[:_KEPT_DRAWS].clone()
    mask.middle = dropped[len(dropped) // 2 :][: min(_KEPT_DRAWS, len(dropped) // 2)].clone()
    inputs, results = sample.double()[:, sample[1] != 0]
    if len(inputs):
        mask.scale = float(inputs @ results / (inputs @ inputs))
    return mask
