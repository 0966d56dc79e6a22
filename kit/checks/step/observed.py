"""The observed pass: several steps, each taken from one state by the device and two references."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kit.checks.progress import steps_with_progress
from kit.checks.step import batch_norm
from kit.checks.step.recipe import Recipe
from kit.checks.step.reference import (
    ReferenceStep,
    reference_step,
    reference_updates,
    require_repeatable,
    set_learning_rate,
)
from kit.devices import Device
from kit.replay import limits, state
from kit.replay.layout import read_layout
from kit.replay.limits import TensorError
from kit.replay.observer import RETURNED_LOSS, Observer, to_host
from kit.replay.state import State, Tensors
from kit.replay.tracing import Call, Tracer
from kit.tensors import return_freed_memory

# At 1e-6, rounding a float32 weight is already 68% of its update.
RESOLVABLE_LEARNING_RATE = 1e-3


@dataclass
class Parity:
    """Every tensor's error at every checked step."""

    precision: str
    outputs: list[TensorError] = field(default_factory=list)
    gradients: list[TensorError] = field(default_factory=list)
    updates: list[TensorError] = field(default_factory=list)
    buffers: list[TensorError] = field(default_factory=list)
    losses: dict[int, tuple[float, float]] = field(default_factory=dict)  # device's, and true
    output_devices: dict[str, torch.device] = field(default_factory=dict)
    ignored_dtypes: set[torch.dtype] = field(default_factory=set)  # used by the CPU alone


@dataclass
class TracedStep:
    """One step with every module watched, on the device and in both references."""

    number: int
    before: State
    device: dict[str, Call]
    working: dict[str, Call]
    truth: dict[str, Call]
    gradients: list[TensorError]
    buffers: list[TensorError]
    results: Tensors  # the device's gradients, and its buffers after the step
    tied: set[str]


def steps_to_check(steps: int, count: int) -> list[int]:
    """Numbered from 1. Neighbours come first, since a stale value shows only in the next step."""
    preferred = [1, steps, 2, steps - 1, (steps + 1) // 2, 3, *range(4, steps)]
    return sorted(list(dict.fromkeys(n for n in preferred if 1 <= n <= steps))[:count])


def measure_parity(
    recipe: Recipe, device: Device, batches: Sequence[Any], checked_steps: int
) -> Parity:
    return_freed_memory()
    oracle = _Oracle(recipe, device)
    require_repeatable(recipe, oracle.initial_state(), batches[0])
    checked = steps_to_check(len(batches), checked_steps)
    for step, batch in steps_with_progress("Comparing", batches):
        if step in checked:
            oracle.check_step(step, batch)
            return_freed_memory()
        else:
            # Observed all the same, so that a compiling device keeps one graph.
            oracle.device_step(batch)
    rates = [group["lr"] for group in oracle.optimizer.param_groups]
    if None not in rates and min(rates) < RESOLVABLE_LEARNING_RATE:
        oracle.check_larger_update(len(batches) + 1, batches[0])
    return oracle.parity


def trace_step(recipe: Recipe, device: Device, batches: Sequence[Any]) -> TracedStep:
    """Train on all the batches, and trace the last step."""
    oracle = _Oracle(recipe, device)
    for batch in batches[:-1]:
        oracle.device_step(batch)
    return oracle.trace_step(len(batches), batches[-1])


class _Oracle:
    def __init__(self, recipe: Recipe, device: Device) -> None:
        self.recipe = recipe
        self.device = device
        self.names = [name for name, _ in recipe.initial_model.named_parameters()]
        self.model = device.prepare_model(recipe.new_model(dropout=False))
        self.optimizer = recipe.make_optimizer(self.model)
        self.parity = Parity(recipe.precision)
        device.synchronize()

    def initial_state(self) -> State:
        """From the host's model, so that damage done in moving it to the device shows."""
        model = self.recipe.initial_model
        return State(state.parameters(model), state.buffers(model))

    def device_step(self, batch: Any) -> Observer:
        batch = self.device.prepare_batch(batch)
        with Observer(self.model, self.optimizer) as seen:
            seen.keep_loss(self.recipe.train_step(self.model, batch, self.optimizer, self.device))
        self.device.synchronize()
        return seen

    def check_step(self, step: int, batch: Any) -> None:
        before = self._state_before(step)
        seen = self.device_step(batch)
        gradients = self._gradients(seen)
        self._compare_update(step, before, gradients, None)
        return_freed_memory()
        self._compare_step(step, batch, before, seen, gradients)

    def trace_step(self, step: int, batch: Any) -> TracedStep:
        before = self._state_before(step)
        with Tracer(self.model) as tracer:
            seen = self.device_step(batch)
        gradients = self._gradients(seen)
        working, truth = self._compare_step(step, batch, before, seen, gradients, traced=True)
        layout = read_layout(self.recipe.initial_model)
        return TracedStep(
            step,
            before,
            tracer.on_host(),
            working.calls,
            truth.calls,
            self.parity.gradients,
            self.parity.buffers,
            results=gradients | to_host(state.buffers(self.model)),
            tied={place.tied_to for name, place in layout.items() if place.tied_to != name},
        )

    def check_larger_update(self, step: int, batch: Any) -> None:
        set_learning_rate(self.optimizer, RESOLVABLE_LEARNING_RATE)
        before = self._state_before(step)
        gradients = self._gradients(self.device_step(batch))
        self._compare_update(step, before, gradients, RESOLVABLE_LEARNING_RATE)

    def _state_before(self, step: int) -> State:
        if step == 1:
            return self.initial_state()
        return state.read_state(self.model, self.names, self.optimizer)

    def _gradients(self, seen: Observer) -> Tensors:
        gradients = to_host(seen.gradients)
        return {name: gradients[name] for name in self.names if name in gradients}

    def _compare_step(
        self,
        step: int,
        batch: Any,
        before: State,
        seen: Observer,
        gradients: Tensors,
        traced: bool = False,
    ) -> tuple[ReferenceStep, ReferenceStep]:
        outputs, branches = to_host(seen.outputs), to_host(seen.branches.recorded)
        buffers = to_host(state.buffers(self.model))
        working = reference_step(self.recipe, before, batch, branches, exact=False, traced=traced)
        truth = reference_step(self.recipe, before, batch, branches, exact=True, traced=traced)
        allowed, parity = limits.LIMITS[self.recipe.precision], self.parity

        def errors_beside(cpu: ReferenceStep) -> list[list[TensorError]]:
            return [
                limits.value_errors(outputs, cpu.outputs, truth.outputs, allowed)
                + limits.branch_errors(cpu.branches, truth.branches, allowed),
                limits.gradient_errors(gradients, cpu.gradients, truth.gradients, allowed),
                limits.value_errors(buffers, cpu.buffers, truth.buffers, allowed),
            ]

        found = in_one_pass = errors_beside(working)
        if truth.biased_variances and self.recipe.precision == "float32":
            if any(error.share > 1 for error in found[0] + found[1]):
                with batch_norm.OnePass():
                    again = reference_step(self.recipe, before, batch, branches, exact=False)
                in_one_pass = errors_beside(again)
            for errors, others in zip(found, in_one_pass, strict=True):
                batch_norm.add_evidence(errors, others, buffers, truth)
        for kept, errors in zip(
            (parity.outputs, parity.gradients, parity.buffers), found, strict=True
        ):
            kept += _at(step, errors)

        parity.losses[step] = float(outputs[RETURNED_LOSS]), float(truth.outputs[RETURNED_LOSS])
        parity.output_devices |= seen.output_devices
        parity.ignored_dtypes |= working.dtypes - seen.dtypes
        return working, truth

    def _compare_update(
        self, step: int, before: State, gradients: Tensors, learning_rate: float | None
    ) -> None:
        live = state.parameters(self.model)
        errors = []
        truths = reference_updates(self.recipe, before, gradients, learning_rate)
        for name, weight, true_moments in truths:
            after = live[name].detach().cpu()
            errors.append(limits.update_error(name, before.weights[name], after, weight))
            # Dropped as it is used, to leave room for the references of the step.
            prior = _numbers(before.optimizer.pop(name, {}))
            moments = _numbers(state.optimizer_state(self.optimizer, live[name]))
            errors += [
                limits.optimizer_state_error(
                    f"{name}: {key}", prior.get(key), moments.get(key), true
                )
                for key, true in _numbers(true_moments).items()
            ]
        self.parity.updates += _at(step, errors)


def _numbers(values: dict[str, Any]) -> Tensors:
    numeric = torch.Tensor | int | float
    return {key: torch.as_tensor(v) for key, v in values.items() if isinstance(v, numeric)}


def _at(step: int, errors: list[TensorError]) -> list[TensorError]:
    for error in errors:
        error.step = step
    return errors
