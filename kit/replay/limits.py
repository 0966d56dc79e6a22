"""How far a device's tensor may be from the float64 reference. docs/checks.md gives the reasons."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from kit.replay.branches import Followed
from kit.replay.state import Tensors
from kit.results import Finding, share_of_limit


@dataclass(frozen=True)
class Limits:
    noise: float  # times the CPU's own error at the working precision
    values: float  # of the norm of an output or buffer
    gradients: float  # of the norm of a gradient
    zero_gradient: float  # of the largest gradient's RMS


LIMITS = {
    "float32": Limits(noise=10, values=1e-4, gradients=1e-4, zero_gradient=1e-6),
    "bf16": Limits(noise=4, values=0.02, gradients=0.1, zero_gradient=1e-3),
}
WEIGHT_ROUNDING = 2.0**-23
UPDATE = 1e-4
OPTIMIZER_STATE = 1e-5
# A limit grows with the CPU's own error. If that is above this at every step, it proves nothing.
FLOAT32_NOISE = 1e-3


@dataclass
class TensorError:
    """Errors and limits are L2 norms, relative to the size of what is compared."""

    where: str
    error: float
    limit: float
    noise: float = 0.0
    truly_zero: bool = False
    step: int = 0
    evidence: dict[str, float | None] = field(default_factory=dict)

    @property
    def share(self) -> float:
        """Of the limit: above 1 fails."""
        return share_of_limit(self.finding(""))

    def finding(self, detail: str) -> Finding:
        return Finding(self.where, self.error, self.limit, self.evidence, detail=detail)


def norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double()))


def distance(result: torch.Tensor | None, truth: torch.Tensor) -> float:
    """A result that is missing, or of another shape, is infinitely far."""
    if result is None or result.shape != truth.shape:
        return math.inf
    difference = result.detach().to(torch.float64, copy=True).sub_(truth.detach())
    if math.isfinite(error := norm(difference)):
        return error
    # Equal infinities, as in an attention mask, are no error.
    return norm(difference.masked_fill_(result == truth, 0))


def value_errors(
    results: Tensors, working: Tensors, truths: Tensors, limits: Limits
) -> list[TensorError]:
    errors = []
    for name, truth in truths.items():
        size = norm(truth.nan_to_num(0, 0, 0))
        noise = distance(working.get(name), truth)
        limit = limits.noise * noise + limits.values * size
        errors.append(_relative(name, distance(results.get(name), truth), limit, noise, size))
    return errors


def gradient_errors(
    results: Tensors, working: Tensors | None, truths: Tensors, limits: Limits
) -> list[TensorError]:
    """With no `working`, the results are float64 too, and have no noise to allow for."""
    largest_rms = max(norm(truth) / math.sqrt(truth.numel() or 1) for truth in truths.values())
    errors = []
    for name in truths | results:
        # PyTorch writes no gradient for a weight that is unused or frozen.
        zero = torch.zeros(()).expand((truths.get(name, results.get(name, torch.zeros(())))).shape)
        truth = truths.get(name, zero)
        size = norm(truth)
        noise = 0.0 if working is None else distance(working.get(name, zero), truth)
        limit = limits.noise * noise + limits.gradients * size
        largest = largest_rms * math.sqrt(truth.numel())
        floor = limits.zero_gradient * largest
        # Such as an attention key's bias: all that arrives is rounding, on any device.
        truly_zero = size <= floor and (working is None or size <= limits.noise * noise)
        if truly_zero:
            limit, size = max(limit, floor), largest
        errors.append(_relative(name, distance(results.get(name, zero), truth), limit, noise, size))
        errors[-1].truly_zero = truly_zero
    return errors


def branch_errors(
    working: dict[str, Followed], truths: dict[str, Followed], limits: Limits
) -> list[TensorError]:
    """The device may choose another branch only where the input is within rounding of a tie."""
    errors = []
    for place, truth in truths.items():
        rms = norm(truth.input) / math.sqrt(truth.input.numel())
        noise = float((working[place].input - truth.input).abs().max())
        limit = limits.noise * noise + limits.values * rms
        errors.append(_relative(f"{place} branch", truth.distance, limit, noise, rms))
    return errors


def update_error(
    name: str, before: torch.Tensor, after: torch.Tensor, truth: torch.Tensor
) -> TensorError:
    update, weight = distance(before, truth), norm(truth)
    limit = WEIGHT_ROUNDING * weight + UPDATE * update
    return _relative(name, distance(after, truth), limit, 0, update or weight)


def optimizer_state_error(
    name: str, prior: torch.Tensor | None, after: torch.Tensor | None, truth: torch.Tensor
) -> TensorError:
    # A new gradient can cancel the momentum, and the rounding of both terms remains.
    size = max(norm(truth), 0 if prior is None else norm(prior))
    # Most accelerators flush what is below float32's normal range to zero.
    flushed = torch.finfo(torch.float32).tiny * math.sqrt(truth.numel())
    return _relative(name, distance(after, truth), OPTIMIZER_STATE * size + flushed, 0, size)


def _relative(name: str, error: float, limit: float, noise: float, size: float) -> TensorError:
    size = size or 1.0
    return TensorError(name, error / size, limit / size, noise / size)
