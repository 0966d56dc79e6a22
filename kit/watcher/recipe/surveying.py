"""The pass in which a recipe trains up to a step, and has that step's operators judged."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kit.devices import Device
from kit.replay import compiled
from kit.replay.operators.sampler import Sampler
from kit.replay.operators.survey import Survey
from kit.tensors import return_freed_memory
from kit.watcher.operators.surveying import USUAL_STEP, Surveyor, names_in
from kit.watcher.recipe.recipe import Recipe, no_gradients
from kit.watcher.recipe.stepping import Stepper, UpdateMade

_MOST_SKIPS = 16  # in which a loss scaler comes down from 65,536 to 1
_MOST_BATCHES = 512  # in one step


def survey_recipe(
    recipe: Recipe,
    device: Device,
    batches: Sequence[Any],
    step: int = USUAL_STEP,
    reproduce: bool = True,
    sampler: Sampler | None = None,
) -> Survey:
    return_freed_memory()
    model = device.prepare_model(recipe.new_model())
    optimizer = recipe.make_optimizer(model)
    device.seed(recipe.seed)
    device.synchronize()
    training = recipe, model, optimizer, Stepper(device, optimizer, recipe.precision)
    remaining, step = itertools.cycle(batches), min(step, len(batches))
    with compiled.eagerly():
        for _ in range(1, step):
            _take_step(*training, remaining)
    return survey_step(*training, remaining, step, sampler).finish(reproduce)


def survey_step(
    recipe: Recipe,
    model: nn.Module,
    optimizer: Optimizer,
    stepper: Stepper,
    batches: Iterator[Any],
    step: int,
    sampler: Sampler | None = None,
) -> Surveyor:
    """Survey a step, and the next too while the loss scaler skips them."""
    surveyor, stepper.is_last = Surveyor(stepper.device, sampler), True
    for number in range(step, step + _MOST_SKIPS):
        skipped = stepper.skipped
        with surveyor.watching(number, names_in(model)):
            _take_step(recipe, model, optimizer, stepper, batches)
        if stepper.skipped == skipped:
            break
    return surveyor


def _take_step(
    recipe: Recipe, model: nn.Module, optimizer: Optimizer, stepper: Stepper, batches: Iterator[Any]
) -> None:
    updates = []  # a loop may also step its optimizer itself
    with optimizer.register_step_post_hook(lambda *_: updates.append(True)):
        for batch in itertools.islice(batches, _MOST_BATCHES):
            steps = stepper.steps
            with suppress(UpdateMade):
                recipe.train_step(model, stepper.prepare_batch(batch), optimizer, stepper)
            stepper.synchronize()
            if updates or stepper.steps > steps:
                return
    raise no_gradients()
