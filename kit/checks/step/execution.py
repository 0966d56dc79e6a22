"""The checks `placement`, `recompiles` and `fallbacks`: did the work run where it should?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from kit.checks.judge import count_problems, not_applicable
from kit.checks.step.experiment import Experiment
from kit.checks.step.timing import WARMUP_STEPS
from kit.replay.layout import read_layout
from kit.results import Check, Finding, Status


def placement(experiment: Experiment) -> Check:
    problems = [Finding(where, 1, 0, detail=why) for where, why in _misplaced(experiment)]
    detail = (
        f"Weights, buffers and outputs are on {experiment.device.torch_device}; "
        "tied weights stayed tied, and frozen ones frozen."
    )
    return count_problems("placement", problems, detail)


def recompiles(experiment: Experiment) -> Check:
    counts = experiment.training.steps.compilations
    if counts is None:
        return not_applicable("recompiles", "This device does not count compilations.")
    if len(counts) <= WARMUP_STEPS:
        return Check("recompiles", Status.SKIPPED, detail="No step came after the warm-up.")
    problems = [
        Finding(f"step {step}", count, 0, detail=f"It compiled {count} more graph(s).")
        for step, count in enumerate(counts, 1)
        if count and step > WARMUP_STEPS
    ]
    detail = f"{sum(counts)} graph(s) were compiled, all in the first {WARMUP_STEPS} steps."
    return count_problems("recompiles", problems, detail)


def fallbacks(experiment: Experiment, expected: Iterable[str] = ()) -> Check:
    """`expected` adds operators to those that the adapter expects."""
    counts = experiment.training.steps.fallbacks
    if counts is None:
        return not_applicable("fallbacks", "This device does not count fallbacks to the CPU.")
    reasons = dict.fromkeys(expected, "the notebook expects it")
    reasons |= experiment.device.expected_fallbacks
    problems = [
        Finding(name, 1, 0, {"calls": calls}, detail=f"It ran on the CPU {calls} time(s).")
        for name, calls in counts.items()
        if name not in reasons
    ]
    known = "; ".join(f"{n}, {counts[n]} times ({reasons[n]})" for n in counts if n in reasons)
    detail = f"Only expected ones: {known}." if known else "No operator ran on the CPU."
    return count_problems("fallbacks", problems, detail)


def _misplaced(experiment: Experiment) -> Iterator[tuple[str, str]]:
    target, training = experiment.device.torch_device, experiment.training
    model = experiment.recipe.initial_model
    for name, was in read_layout(model).items():
        now = training.layout.get(name)
        if now is None:
            yield name, "The prepared model has lost it."
        elif not _is_on(now.device, target):
            yield name, f"It is on {now.device}, not on {target}."
        elif now.tied_to != was.tied_to:
            yield name, f"It was one tensor with {was.tied_to}, and no longer is."
        elif now.trainable != was.trainable:
            yield name, "It is no longer frozen." if now.trainable else "It has been frozen."
        elif now.dtype != was.dtype:
            yield name, f"It was {was.dtype}, and is {now.dtype}."
    for name, weight in model.named_parameters():
        if not weight.requires_grad and not torch.equal(training.final.weights[name], weight):
            yield name, "It is frozen, and yet it changed."
    for name, device in experiment.parity.output_devices.items():
        if not _is_on(device, target):
            yield name, f"Its output is on {device}, not on {target}."
    if torch.bfloat16 in experiment.parity.ignored_dtypes:
        yield "autocast", "No module computed in bf16, so this run says nothing about it."


def _is_on(device: torch.device, target: torch.device) -> bool:
    return device.type == target.type and target.index in (None, device.index)
