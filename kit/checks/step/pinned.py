"""The check `matches-pinned`: does the model compute what it did before the pins were overridden?

A library that is wrong on the CPU and the device alike passes every comparison within one stack.
So the stack before the overrides saves a step in float64, and this one repeats it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from kit.checks.judge import judge, not_applicable
from kit.checks.step import parity
from kit.checks.step.blame import record_blame
from kit.checks.step.experiment import Experiment
from kit.checks.step.observed import measure_parity
from kit.checks.step.reference import reference_step, reference_update
from kit.records import PINNED_VARIABLE
from kit.replay import limits, state
from kit.replay.state import State, Tensors
from kit.results import MATCHES_PINNED as NAME
from kit.results import Check, Finding, Status


def save_pinned(experiment: Experiment, path: str) -> None:
    """Run by the runner, in the stack before the overrides."""
    recipe, batch = experiment.parity_recipe, experiment.batches[0]
    start = State(*stored_tensors(recipe.initial_model))
    saved = {"weights": start.weights, "stored": start.buffers, "batch": batch}
    saved |= _float64_step(experiment, start, batch, None)
    on_device = measure_parity(recipe, experiment.device, [batch], checked_steps=1)
    saved |= {"device": experiment.device.name, "failing": parity.failing_checks(on_device)}
    torch.save(saved, path)


def stored_tensors(model: torch.nn.Module) -> tuple[Tensors, Tensors]:
    """Weights, and the buffers that a checkpoint holds.

    The others, such as rotary frequencies, are the library's to compute, and so part of the test.
    """
    stored = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    return {name: weight.detach() for name, weight in model.named_parameters()}, buffers


def load_pinned() -> Any:
    """What the stack before the overrides saved, or None if nothing was overridden."""
    path = os.environ.get(PINNED_VARIABLE)
    return torch.load(Path(path), weights_only=True) if path else None


def matches_pinned(experiment: Experiment) -> Check:
    pinned = load_pinned()
    if pinned is None:
        return not_applicable(NAME, "No pin was overridden.")
    model = experiment.parity_recipe.initial_model
    weights, buffers = dict(model.named_parameters()), state.buffers(model)
    names = match_names(pinned["weights"] | pinned["stored"], weights | buffers)
    findings = unmatched(pinned["weights"], weights, names)
    if not findings:

        def renamed(group: str) -> Tensors:
            return {names[old]: tensor for old, tensor in pinned[group].items() if old in names}

        start = State(renamed("weights"), buffers | renamed("stored"))
        now = _float64_step(experiment, start, pinned["batch"], renamed("gradients"))
        shared_outputs = {k: t for k, t in pinned["outputs"].items() if k in now["outputs"]}
        findings = _differences(
            now, shared_outputs, renamed("gradients"), renamed("updates"), renamed("buffers")
        )
    check = judge(NAME, findings, "In float64, a step gives what it gave before the overrides.")
    failing = parity.failing_checks(experiment.parity)
    before = pinned["failing"] if pinned["device"] == experiment.device.name else None
    record_blame(experiment.device.name, check.status is Status.PASSED, before, failing)
    return check


def match_names(old: Tensors, new: Tensors) -> dict[str, str]:
    """Old names to new. Among tensors of one shape, the longest common ending wins, then order."""
    names = {name: name for name in old if name in new and old[name].shape == new[name].shape}
    free = [name for name in new if name not in names]
    for name in old:
        if name in names:
            continue
        if fitting := [other for other in free if new[other].shape == old[name].shape]:
            names[name] = max(fitting, key=lambda other: _common_ending(name, other))
            free.remove(names[name])
    return names


def unmatched(old: Iterable[str], new: Iterable[str], names: dict[str, str]) -> list[Finding]:
    gone = [
        Finding(n, detail="This weight is gone, or has another shape.")
        for n in old
        if n not in names
    ]
    taken = set(names.values())
    return gone + [
        Finding(n, detail="This weight is new, or no longer tied.") for n in new if n not in taken
    ]


def _common_ending(first: str, second: str) -> int:
    pairs = zip(first.split(".")[::-1], second.split(".")[::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _float64_step(
    experiment: Experiment, start: State, batch: Any, gradients: Tensors | None
) -> dict[str, Any]:
    """The update uses the given gradients, so that both stacks' optimizers get the same."""
    recipe = experiment.parity_recipe
    start = State(start.weights, state.buffers(recipe.initial_model) | start.buffers)
    step = reference_step(recipe, start, batch, {}, exact=True)
    # Float32 halves the file, and rounds far below the limits.
    own = {name: gradient.float() for name, gradient in step.gradients.items()}
    after = reference_update(recipe, start, gradients or own, None).weights
    return {
        "outputs": {name: output.float() for name, output in step.outputs.items()},
        "gradients": own,
        "updates": {name: (after[name] - start.weights[name]).detach().float() for name in after},
        "buffers": step.buffers,
    }


def _differences(
    now: dict[str, Any], outputs: Tensors, gradients: Tensors, updates: Tensors, buffers: Tensors
) -> list[Finding]:
    allowed = limits.LIMITS["float32"]
    # Both sides are float64, so the pinned result stands in for the noise, which is then zero.
    groups = {
        "output": limits.value_errors(now["outputs"], outputs, outputs, allowed),
        "gradient": limits.gradient_errors(now["gradients"], None, gradients, allowed),
        "update": limits.value_errors(now["updates"], updates, updates, allowed),
        "buffer": limits.value_errors(now["buffers"], buffers, buffers, allowed),
    }
    return [
        Finding(
            f"{error.where} ({kind})",
            error.error,
            error.limit,
            detail=f"On the CPU in float64, the overrides change it by {error.error:.2g}.",
        )
        for kind, errors in groups.items()
        for error in errors
    ]
