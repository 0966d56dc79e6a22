"""The plain loop on the CPU, and how far from it an update may be. It uses no Trainer code."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.utils.data import default_collate

from kit.checks.trainer.rows import Batch
from kit.errors import KitError
from kit.replay import limits, state
from kit.replay.choices import Noting
from kit.replay.limits import Gradients, TensorError, distance, norm
from kit.replay.recording import RETURNED_LOSS
from kit.replay.state import Tensors
from kit.replay.twin import Arithmetic, Reference, Twin

# Every update is undone, so the rate can be high enough for float32 weights to resolve it.
LEARNING_RATE = 0.3


@dataclass
class PlainStep:
    loss: float
    update: Tensors


def plain_twin(model: nn.Module) -> Twin:
    def make_optimizer(twin: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(twin.parameters(), LEARNING_RATE)

    return Twin(model, partial(copy.deepcopy, model), make_optimizer, "float32")


def plain_step(twin: Twin, rows: Batch, arithmetic: Arithmetic = Arithmetic.EXACT) -> PlainStep:
    """One step of SGD from the initial weights."""

    def program(reference: Reference) -> None:
        loss = reference.model(**reference.batch(default_collate(rows))).loss
        reference.backward(loss)
        reference.step(reference.optimizer)
        reference.seen.keep_loss(loss)

    start = state.host_state(twin.initial)
    seen = twin.run(program, start, partial(Noting, branches=False), arithmetic).seen
    update = {
        name: (-LEARNING_RATE * seen.gradients.pop(name, torch.zeros_like(weight))).float()
        for name, weight in start.weights.items()
    }
    return PlainStep(float(seen.outputs[RETURNED_LOSS]), update)


class Truth:
    """A batch's step in float64, with the error that honest float32 arithmetic may add to it."""

    def __init__(self, twin: Twin, rows: Batch) -> None:
        allowed, exact = limits.LIMITS["float32"], plain_step(twin, rows)
        self.loss, self.update = exact.loss, exact.update
        working, truths = (
            plain_step(twin, rows, Arithmetic.WORKING),
            Gradients(self.update, allowed),
        )
        self.loss_noise = min(abs(working.loss - self.loss), allowed.values_noise * abs(self.loss))
        noise = truths.distances(working.update)
        self.size = size(self.update)
        if not math.hypot(*noise.values()) < limits.FLOAT32_NOISE * self.size:
            raise KitError(
                f"The plain loop's own update (loss {self.loss:.3g}, size {self.size:.3g}) is "
                "zero, not finite or lost in rounding, so nothing can be compared with it.",
                "Look for rows without labels, or a model that already fits the data.",
            )
        errors = truths.errors(noise, noise, {})
        if any(error.capped for error in errors):
            rounding = truths.distances(plain_step(twin, rows, Arithmetic.ROUNDED).update)
            errors = truths.errors(noise, noise, rounding)
        self.largest_rms, weights = truths.largest_rms, state.weights(twin.initial)
        self.limits = {
            error.where: error.limit * error.size
            + limits.WEIGHT_ROUNDING * norm(weights[error.where])
            for error in errors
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
