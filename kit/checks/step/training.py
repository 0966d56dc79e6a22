"""The unobserved pass: training as a user runs it, with dropout and no hooks.

Observing a lazy device changes its graph, so time, compilations and fallbacks are taken here.
"""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kit.checks.progress import steps_with_progress
from kit.checks.step.evaluation import evaluate
from kit.checks.step.recipe import Recipe
from kit.checks.step.timing import summarize_timing
from kit.devices import Device
from kit.replay import state
from kit.replay.layout import Layout, read_layout
from kit.replay.observer import to_host
from kit.replay.state import State, Tensors
from kit.results import Timing
from kit.tensors import named_tensors


@dataclass
class Steps:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    compilations: list[int] | None = None  # for each step
    compile_seconds: float | None = None
    fallbacks: dict[str, int] | None = None


@dataclass
class Training:
    steps: Steps
    timing: Timing
    held_out_before: list[Tensors]  # the outputs for each held-out batch
    held_out_after: list[Tensors]
    final: State
    layout: Layout
    folder: tempfile.TemporaryDirectory[str]  # removed with this object

    @property
    def checkpoint(self) -> Path:
        return Path(self.folder.name, "weights.pt")


def train(
    recipe: Recipe, device: Device, batches: Sequence[Any], held_out: Sequence[Any]
) -> Training:
    """Everything that is kept is on the host, so the device is free afterwards."""
    model = device.prepare_model(recipe.new_model())
    device.seed(recipe.seed)
    device.synchronize()

    def held_out_outputs(batch: Any) -> Tensors:
        outputs = evaluate(recipe, model, device.prepare_batch(batch), device)
        device.synchronize()
        return to_host(outputs)

    before = [held_out_outputs(batch) for batch in held_out]
    steps = _take_steps(recipe, device, model, batches)
    samples = next(len(tensor) for _, tensor in named_tensors(batches[0]) if tensor.dim())
    timing = summarize_timing(steps.seconds, samples, steps.compile_seconds, device.peak_memory())
    after = [held_out_outputs(batch) for batch in held_out]
    final = state.read_state(model, dict(recipe.initial_model.named_parameters()))
    folder = tempfile.TemporaryDirectory(prefix="kit-checkpoint-")
    training = Training(steps, timing, before, after, final, read_layout(model), folder)
    device.save(model, training.checkpoint)
    return training


def _take_steps(recipe: Recipe, device: Device, model: nn.Module, batches: Sequence[Any]) -> Steps:
    optimizer = recipe.make_optimizer(model)
    steps = Steps()
    compiled, compiling, fallen_back = (
        [device.compilations()], device.compile_seconds(), device.fallbacks(),
    )  # fmt: skip
    for _, batch in steps_with_progress("Training", batches):
        batch = device.prepare_batch(batch)
        started = time.perf_counter()
        loss: torch.Tensor = recipe.train_step(model, batch, optimizer, device)
        device.synchronize()
        steps.seconds.append(time.perf_counter() - started)
        steps.losses.append(float(loss.detach().cpu()))
        compiled.append(device.compilations())
    if counts := [count for count in compiled if count is not None]:
        steps.compilations = [now - then for then, now in pairwise(counts)]
    if compiling is not None:
        steps.compile_seconds = (device.compile_seconds() or 0) - compiling
    if fallen_back is not None:
        steps.fallbacks = dict(Counter(device.fallbacks()) - Counter(fallen_back))
    return steps
