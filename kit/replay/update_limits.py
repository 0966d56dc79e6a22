"""How far a weight's change, and an optimizer's state, may be from the reference's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from kit.private.torch import tree_leaves
from kit.replay.limits import TensorError, distance, norm, relative

WEIGHT_ROUNDING = 2.0**-23
UPDATE = 1e-4
OPTIMIZER_STATE = 1e-5
ROUNDING = "rounding"  # the evidence of an error whose limit was measured
_MARGIN = 1.5  # on a spread, which dithering has made several times too large already


def rounding_of_settings(groups: Sequence[dict[str, Any]]) -> float:
    """Return the share by which `1 - beta` may be off in a kernel that holds beta in float32."""
    decays = [s for s in tree_leaves(list(groups)) if isinstance(s, float) and 0.5 < s < 1]
    return max((2.0**-25 / (1 - decay) for decay in decays), default=0.0)


def allow_for(error: TensorError, spread: float) -> None:
    """Raise an error's limit to allow for `spread`: how far dithering has moved the tensor."""
    share = spread / error.size
    if math.isfinite(share) and _MARGIN * share > error.limit:
        error.limit, error.evidence[ROUNDING] = _MARGIN * share, share
        error.blind |= error.limit >= 1
        error.remark = f"rounding moves it by {share:.2g} at most"


def update_error(
    name: str,
    before: torch.Tensor,
    after: torch.Tensor,
    truth: torch.Tensor,
    dtype: torch.dtype,
    settings: float = 0,
) -> TensorError:
    """Return the error of one weight's update, with its limit.

    `dtype` is the one that the host's model keeps the weight in. `settings` is the rounding of the
    optimizer's settings.
    """
    update, weight, unit = distance(before, truth), norm(truth), _unit(dtype)
    limit = unit * weight + max(UPDATE, 4 * unit, settings) * update
    error = relative(name, distance(after, truth), limit, 0, update or weight)
    error.blind = update <= limit
    return error


def copy_error(name: str, copy: torch.Tensor, master: torch.Tensor) -> TensorError:
    """Return a weight's error against the float32 one that its optimizer keeps, rounded."""
    nearest = master.detach().to(copy.dtype)
    size = norm(nearest)
    limit = WEIGHT_ROUNDING * size
    return relative(f"{name}: the model's copy", distance(copy, nearest), limit, 0, size)


def optimizer_state_error(
    name: str,
    prior: torch.Tensor | None,
    after: torch.Tensor | None,
    truth: torch.Tensor,
    dtype: torch.dtype,
    settings: float = 0,
) -> TensorError:
    # A new gradient can cancel the momentum, and the rounding of both terms remains.
    size = max(norm(truth), 0 if prior is None else norm(prior))
    # Most accelerators flush what is below the type's normal range to zero.
    smallest = max(torch.finfo(dtype).tiny, torch.finfo(torch.float32).tiny)
    if truth.dtype in (torch.uint8, torch.int8):  # two quantizers may pick neighbouring codes
        smallest = 1
    share = max(OPTIMIZER_STATE, 2 * _unit(dtype), settings)
    limit = share * size + smallest * math.sqrt(truth.numel())
    return relative(name, distance(after, truth), limit, 0, size)


def _unit(dtype: torch.dtype) -> float:
    exact = not (dtype.is_floating_point or dtype.is_complex)
    return 0.0 if exact else max(torch.finfo(dtype).eps, WEIGHT_ROUNDING)
