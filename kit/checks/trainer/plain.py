"""The plain loop on the CPU, and how far from it an update may be. It uses no Trainer code."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import default_collate

from kit.checks.step.reference import Reference
from kit.checks.trainer.rows import Batch
from kit.errors import KitError
from kit.replay import limits
from kit.replay.limits import TensorError, distance, norm
from kit.replay.state import Tensors

# Every update is undone, so the rate can be high enough for float32 weights to resolve it.
LEARNING_RATE = 0.3


@dataclass
class PlainStep:
    loss: float
    update: Tensors


def plain_step(model: nn.Module, rows: Batch, dtype: torch.dtype = torch.float64) -> PlainStep:
    """One step of SGD on a copy of the model."""
    model = copy.deepcopy(model).to(dtype)
    reference = Reference(exact=dtype is torch.float64)
    with reference.running():
        loss = model(**default_collate(rows)).loss
        reference.backward(loss)
    update = {
        name: (torch.zeros_like(w) if w.grad is None else -LEARNING_RATE * w.grad).float()
        for name, w in model.named_parameters()
    }
    return PlainStep(float(loss.detach()), update)


class Truth:
    """A batch's step in float64, with the error that honest float32 arithmetic may add to it."""

    def __init__(self, model: nn.Module, rows: Batch) -> None:
        exact, working = plain_step(model, rows), plain_step(model, rows, torch.float32)
        self.loss, self.update = exact.loss, exact.update
        self.loss_noise = abs(working.loss - exact.loss)
        noise = {name: distance(working.update[name], true) for name, true in self.update.items()}
        self.size = size(self.update)
        if not math.hypot(*noise.values()) < limits.FLOAT32_NOISE * self.size:
            raise KitError(
                f"The plain loop's own update (loss {self.loss:.3g}, size {self.size:.3g}) is "
                "zero, not finite or lost in rounding, so nothing can be compared with it.",
                "Look for rows without labels, or a model that already fits the data.",
            )
        self.largest_rms = max(norm(u) / math.sqrt(u.numel() or 1) for u in self.update.values())
        allowed = limits.LIMITS["float32"]
        self.limits = {
            name: allowed.noise * noise[name]
            + allowed.gradients * norm(self.update[name])
            + allowed.zero_gradient * self.largest_rms * math.sqrt(weight.numel())
            + limits.WEIGHT_ROUNDING * norm(weight)
            for name, weight in model.named_parameters()
        }

    def errors(self, update: Tensors, expected: Tensors) -> list[TensorError]:
        """Each tensor of `update` against `expected`, which is this step or a variant of it."""
        # A step that is four times too long carries four times the rounding.
        gain = max(1.0, size(expected) / self.size)
        errors = []
        for name, tensor in expected.items():
            limit, own = gain * self.limits[name], norm(tensor)
            # A gradient that is truly zero has no size of its own to be measured by.
            unit = own if own > limit else self.largest_rms * math.sqrt(tensor.numel() or 1)
            errors.append(TensorError(name, distance(update[name], tensor) / unit, limit / unit))
        return errors

    def matches(self, update: Tensors, expected: Tensors) -> bool:
        return all(error.error <= error.limit < math.inf for error in self.errors(update, expected))


def size(update: Tensors) -> float:
    return math.hypot(*map(norm, update.values()))


def dot(first: Tensors, second: Tensors) -> float:
    return sum(float((tensor.double() * second[name]).sum()) for name, tensor in first.items())


def weighted_sum(updates: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    pairs = list(zip(updates, weights, strict=True))
    return {name: torch.stack([w * u[name] for u, w in pairs]).sum(0) for name in updates[0]}
