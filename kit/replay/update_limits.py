"""How far a weight's change, and an optimizer's state, may be from the reference's."""

from __future__ import annotations

import math

import torch

from kit.replay.limits import TensorError, distance, norm, relative

WEIGHT_ROUNDING = 2.0**-23
UPDATE = 1e-4
OPTIMIZER_STATE = 1e-5


def update_error(
    name: str, before: torch.Tensor, after: torch.Tensor, truth: torch.Tensor, dtype: torch.dtype
) -> TensorError:
    """`dtype` is the one that the host's model keeps the weight in."""
    update, weight, unit = distance(before, truth), norm(truth), _unit(dtype)
    limit = unit * weight + max(UPDATE, 4 * unit) * update
    error = relative(name, distance(after, truth), limit, 0, update or weight)
    error.blind = update <= limit
    return error


def copy_error(name: str, copy: torch.Tensor, master: torch.Tensor) -> TensorError:
    """A model's weight, against the float32 one that its optimizer keeps, rounded to nearest."""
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
) -> TensorError:
    # A new gradient can cancel the momentum, and the rounding of both terms remains.
    size = max(norm(truth), 0 if prior is None else norm(prior))
    # Most accelerators flush what is below the type's normal range to zero.
    smallest = max(torch.finfo(dtype).tiny, torch.finfo(torch.float32).tiny)
    limit = max(OPTIMIZER_STATE, 2 * _unit(dtype)) * size + smallest * math.sqrt(truth.numel())
    return relative(name, distance(after, truth), limit, 0, size)


def _unit(dtype: torch.dtype) -> float:
    exact = not (dtype.is_floating_point or dtype.is_complex)
    return 0.0 if exact else max(torch.finfo(dtype).eps, WEIGHT_ROUNDING)
