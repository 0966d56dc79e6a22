"""Evidence that tells two known faults of batch norm from any other. No limit allows for them.

One stores the biased variance. The other takes the variance as the mean of squares less the squared
mean, which lays bare the rounding of their float32 sums; a deep model amplifies that.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kit.checks.judge import share_of_limit
from kit.checks.step.reference import ReferenceStep
from kit.replay.limits import LIMITS, TensorError, distance, norm
from kit.replay.state import Tensors
from kit.results import Finding

BIASED = "biased_variance_error"
ONE_PASS = "one_pass_variance_error"


class OnePass(TorchFunctionMode):
    """Makes the CPU's batch norm use the second formula."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        usual = func(*args, **kwargs)  # also moves the running statistics
        if func is not F.batch_norm or not kwargs["training"]:
            return usual
        inputs = args[0].movedim(1, -1)
        rows = inputs.flatten(0, -2)
        mean = _mean_in_order(rows)
        variance = _mean_in_order(rows.square()) - mean**2
        result = (inputs - mean) * torch.rsqrt(variance + kwargs["eps"])
        if kwargs["weight"] is not None:
            result = result * kwargs["weight"]
        if kwargs["bias"] is not None:
            result = result + kwargs["bias"]
        return result.movedim(-1, 1).contiguous()


def _mean_in_order(rows: torch.Tensor) -> torch.Tensor:
    """With the rounding of a plain running sum, which NumPy has and torch's own sums avoid."""
    mean = rows.mean(0)
    total = torch.from_numpy(rows.detach().numpy().cumsum(0)[-1])
    return mean + (total / len(rows) - mean).detach()


def add_evidence(
    errors: list[TensorError], one_pass: list[TensorError], buffers: Tensors, truth: ReferenceStep
) -> None:
    """Up to 1, an error is explained. `one_pass` has the same tensors under `OnePass`."""
    noise = {error.where: error.noise for error in one_pass}
    for error in errors:
        room = max(error.limit, LIMITS["float32"].noise * noise[error.where])
        error.evidence[ONE_PASS] = share_of_limit(Finding("", error.error, room))
        if (biased := truth.biased_variances.get(error.where)) is not None:
            room *= norm(truth.buffers[error.where])
            error.evidence[BIASED] = distance(buffers.get(error.where), biased) / room
