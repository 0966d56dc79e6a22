"""The sampled pass: a recipe too large for float64 references is watched as a script is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kit.devices import Device
from kit.tensors import return_freed_memory
from kit.watcher.evidence import Evidence
from kit.watcher.gathering import gather_evidence
from kit.watcher.plan import BUDGET_SECONDS, Plan
from kit.watcher.progress import steps_with_progress
from kit.watcher.recipe.recipe import Recipe, no_gradients
from kit.watcher.recipe.stepping import Stepper
from kit.watcher.watcher import Watcher


class _Sampling(Watcher):
    traces_handlers = False
    probe_kinds = ()


def sample_recipe(recipe: Recipe, device: Device, batches: Sequence[Any], steps: int) -> Evidence:
    """Train until so many steps are checked, and replay what the budget allows of them."""
    return_freed_memory()
    plan = Plan(
        checked_steps=steps, timed_steps=0, to_end=True, operators=False,
        budget_seconds=BUDGET_SECONDS,
    )  # fmt: skip
    model = device.prepare_model(recipe.new_model())
    device.seed(recipe.seed)
    with _Sampling(plan, device, lambda: None) as watcher:
        optimizer = recipe.make_optimizer(model)
        stepper = Stepper(device, optimizer, recipe.precision)
        for _, batch in steps_with_progress("Comparing", batches):
            recipe.train_step(model, device.prepare_batch(batch), optimizer, stepper)
            device.synchronize()
            if not watcher.steps_left:
                break
    if not watcher.watched.steps:
        raise no_gradients()
    return gather_evidence(watcher)
