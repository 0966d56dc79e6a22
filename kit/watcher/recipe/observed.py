"""The observed pass: the recipe trains on the device, and several steps go through the core."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from kit.devices import Device
from kit.replay import compiled
from kit.replay.compare import Comparison, HiddenDrawsError
from kit.replay.draws import dropout_rates
from kit.replay.parity import Parity
from kit.replay.recording import Recording
from kit.replay.updates import compare_update, resolvable_rate
from kit.tensors import return_freed_memory
from kit.watcher import xla_batch_norm
from kit.watcher.progress import steps_with_progress
from kit.watcher.recipe.recipe import Recipe, no_gradients
from kit.watcher.recipe.recorder import Recorder
from kit.watcher.recipe.stepping import Stepper, UpdateMade


def steps_to_check(steps: int, count: int) -> list[int]:
    """Choose steps, numbered from 1. Neighbours come first: a stale value shows in the next.

    >>> steps_to_check(8, 4)
    [1, 2, 7, 8]
    """
    preferred = [1, steps, 2, steps - 1, (steps + 1) // 2, 3, *range(4, steps)]
    return sorted(list(dict.fromkeys(n for n in preferred if 1 <= n <= steps))[:count])


@dataclass
class _Plan:
    """Whether the next step is checked. Only training shows how many batches a step takes."""

    batches_left: int
    count: int
    is_checked: bool = True
    owed: int = 0  # for steps that the loss scaler skipped, which show no gradient
    _longest: int = 1

    def advance(self, step: int, batches: int) -> None:
        self.batches_left -= batches
        self._longest = max(self._longest, batches)
        expected = step + max(1, self.batches_left // self._longest)
        self.is_checked = step + 1 in steps_to_check(expected, self.count)
        if self.owed and not self.is_checked:
            self.is_checked, self.owed = True, self.owed - 1


@dataclass
class ObservedRun:
    """Train with every step recorded, compared or not, so that a lazy device keeps one graph."""

    recipe: Recipe
    device: Device
    recorder: Recorder
    stepper: Stepper
    steps: int = 0

    def take_step(self, batches: Iterator[Any], with_state: bool) -> list[Any]:
        """Take one update, and return its batches: none if they ran out before it."""
        self.steps += 1
        window, model, optimizer = [], self.recorder.model, self.recorder.optimizer
        with self.stepper.recorded(self.recorder, self.steps, with_state) as seen:
            for batch in batches:
                window.append(batch)
                prepared = self.device.prepare_batch(batch)
                with suppress(UpdateMade):
                    seen.keep_loss(self.recipe.train_step(model, prepared, optimizer, self.stepper))
                self.device.synchronize()
                seen.shortcuts.note(self.device)
                if self.recorder.has_stepped:
                    return window
        if self.steps == 1:
            raise no_gradients()
        return []


@contextmanager
def observed_run(recipe: Recipe, device: Device, dropout: bool) -> Iterator[ObservedRun]:
    return_freed_memory()
    model = device.prepare_model(recipe.new_model(dropout))
    compiled.start_afresh()
    optimizer = recipe.make_optimizer(model)
    device.seed(recipe.seed)
    device.synchronize()
    with Recorder(model, optimizer, recipe.initial_model) as recorder:
        yield ObservedRun(recipe, device, recorder, Stepper(device, optimizer, recipe.precision))


def measure_parity(
    recipe: Recipe, device: Device, batches: Sequence[Any], checked_steps: int, cause: str = ""
) -> Parity:
    """Train, and compare some steps. `cause` is why dropout must be off, if that is known."""
    try:
        if not cause:
            return _measure(recipe, device, batches, checked_steps, dropout=True)
    except HiddenDrawsError as error:
        if not dropout_rates(recipe.initial_model):
            raise
        cause = error.cause
    parity = _measure(recipe, device, batches, checked_steps, dropout=False)
    parity.hidden_masks.add(cause)
    return parity


def _measure(
    recipe: Recipe, device: Device, batches: Sequence[Any], checked_steps: int, dropout: bool
) -> Parity:
    twin, graphs = recipe.twin(dropout), compiled.graphs_compiled()
    parity, plan = Parity(twin.precision), _Plan(len(batches), checked_steps)
    remaining = (batch for _, batch in steps_with_progress("Comparing", batches))
    with observed_run(recipe, device, dropout) as run:
        while plan.batches_left and (window := run.take_step(remaining, plan.is_checked)):
            if run.steps == 1:
                parity.batches_a_step = len(window)
            if plan.is_checked:
                recording = run.recorder.collect()
                plan.owed += recording.skipped
                parity.add(compare_update(twin, recording))
                parity.add(_compare(recipe, recording, window, dropout))
                del recording
            plan.advance(run.steps, len(window))
        parity.ran_uncompiled = (
            compiled.has_compiled_parts(run.recorder.model) and compiled.graphs_compiled() == graphs
        )
        _check_larger_update(run, batches, parity, dropout)
    return_freed_memory()
    return parity


def _compare(recipe: Recipe, recording: Recording, window: list[Any], dropout: bool) -> Parity:
    comparison = Comparison(recipe.twin(dropout), recipe.program(window), [recording])
    xla_batch_norm.add_evidence(comparison)
    return comparison.parity


def _check_larger_update(
    run: ObservedRun, batches: Sequence[Any], parity: Parity, dropout: bool
) -> None:
    twin = run.recipe.twin(dropout)
    rate = resolvable_rate({twin.dtypes[error.where] for error in parity.updates})
    by_group = list(zip(*parity.learning_rates, strict=False))
    if any(None in rates for rates in by_group) or all(max(rates) >= rate for rates in by_group):
        return
    # Here for a loop that steps its optimizer itself, and in the stepper for a schedule.
    for group in run.recorder.optimizer.param_groups:
        group["lr"] = run.stepper.learning_rate = rate
    if run.take_step(iter(batches), with_state=True):
        parity.add(compare_update(twin, run.recorder.collect()))
