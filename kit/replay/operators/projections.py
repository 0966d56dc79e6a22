"""Finds the most suspect rows and columns of a large result, by random projections.

For a product C of A and B, C·s must equal A·(B·s). That sees every element, at a small share of the
arithmetic, and reads nothing from the device. It only points: the judge then decides on what it
points at, so a projection can raise no false alarm.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kit.replay.operators import calls
from kit.replay.operators.cuts import Arguments, Cut
from kit.replay.operators.samples import axes_of, changed

_VECTORS = 4
_SUSPECTS = 4  # of each axis


def suspects(
    op: Any, arguments: Arguments, returned: Any, cut: Cut, counts: dict[str, int], seed: int
) -> dict[str, Tensor]:
    """Return the worst indices of each axis, at most `counts` of them."""
    results = {n: t for n, t in calls.outcome(op, arguments, returned).items() if n in cut.axes}
    scores: dict[str, Tensor] = {}
    for letter in (c for c in cut.linear + cut.separate if cut.lengths[c] > 1):
        is_linear = letter in cut.linear
        signs = _signs(cut.lengths[letter], seed)

        def mixed(name: str, tensor: Tensor, along: str = letter, by: Tensor = signs) -> Tensor:
            for axis, _, group in (a for a in axes_of(cut, name, tensor) if a[1] == along):
                if along in cut.separate:  # a fault of one place then meets other numbers
                    return tensor.roll(group, axis)
                return _projected(tensor, axis, by.to(tensor))
            return tensor

        settings = cut.settings(cut.lengths | ({letter: _VECTORS} if is_linear else {}))
        other = changed(arguments, mixed) | settings
        again = calls.outcome(op, other, calls.invoke(op, other))
        for name, result in results.items():
            axes = list(axes_of(cut, name, result))
            axis = next((axis for axis, own, _ in axes if own == letter), None)
            if axis is None:
                continue
            along = axis if is_linear else -1
            gap = torch.linalg.vector_norm(
                mixed(name, result) - again[name], 2, along, True
            ).float()
            size = torch.linalg.vector_norm(result, 2, along, True).float()
            if not is_linear:  # a wrong place shows where it was moved to, and if it recurs, itself
                back = gap.roll(-(result.shape[axis] // cut.lengths[letter]), axis)
                gap = back + back.minimum(gap)
            score = (gap / size).nan_to_num(math.inf).where(gap != 0, 0)
            for own_axis, own, _ in (a for a in axes if a[1] != letter or not is_linear):
                worst = score.movedim(own_axis, 0).reshape(cut.lengths[own], -1).amax(1)
                scores[own] = scores[own].maximum(worst) if own in scores else worst
    return {
        letter: score.topk(min(counts[letter], _SUSPECTS)).indices
        for letter, score in scores.items()
    }


def _projected(tensor: Tensor, axis: int, signs: Tensor) -> Tensor:
    if axis == tensor.dim() - 1:
        return tensor @ signs
    shape = tensor.shape
    rows = tensor if axis == tensor.dim() - 2 else tensor.flatten(axis + 1)
    return (signs.T @ rows).reshape(*shape[:axis], _VECTORS, *shape[axis + 1 :])


def _signs(length: int, seed: int) -> Tensor:
    """Return vectors that sum to zero, so that a broadcast bias drops out of both sides."""
    dice = torch.Generator().manual_seed(seed)
    signs = torch.randint(2, (length, _VECTORS), generator=dice, device="cpu") * 2.0 - 1
    signs[:2] = torch.tensor([[1.0], [-1.0]], device="cpu") * signs[0]  # never all alike
    return (signs - signs.mean(0)) * 2.0 ** -(length.bit_length() // 2)  # so that fp16 holds it
