"""The checks `outputs`, `gradients`, `updates` and `buffers`: verdicts on the oracle's errors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from kit.checks.judge import judge, not_applicable
from kit.checks.step import batch_norm
from kit.checks.step.experiment import Experiment
from kit.checks.step.observed import Parity
from kit.replay import limits
from kit.replay.limits import TensorError
from kit.results import Check, Finding, Status


def outputs(experiment: Experiment) -> Check:
    """The loss, and all that the step's modules return."""
    return _judge_tensors("outputs", experiment.parity.outputs, experiment.parity.precision)


def gradients(experiment: Experiment) -> Check:
    parity = experiment.parity
    return _judge_tensors("gradients", parity.gradients, parity.precision)


def updates(experiment: Experiment) -> Check:
    """Each weight's change and the optimizer's state, given the device's own gradients."""
    # Weights and optimizer state stay in float32 under autocast.
    return _judge_tensors("updates", experiment.parity.updates, "float32")


def buffers(experiment: Experiment) -> Check:
    if not experiment.parity.buffers:
        return not_applicable("buffers", "The model has no buffers.")
    return _judge_tensors("buffers", experiment.parity.buffers, experiment.parity.precision)


def failing_checks(parity: Parity) -> list[str]:
    precisions = dict.fromkeys(("outputs", "gradients", "buffers"), parity.precision)
    return [
        name
        for name, precision in (precisions | {"updates": "float32"}).items()
        if _judge_tensors(name, getattr(parity, name), precision).status is Status.FAILED
    ]


def deciding_errors(name: str, errors: Iterable[TensorError], precision: str) -> list[TensorError]:
    """For each tensor, the step that decides: its worst, or for bf16 gradients its median."""
    deciding = []
    for steps in _by_tensor(errors):
        ranked = sorted(steps, key=lambda error: error.share)
        use_median = name == "gradients" and precision == "bf16" and math.isfinite(ranked[-1].error)
        deciding.append(ranked[len(ranked) // 2] if use_median else ranked[-1])
    return deciding


def _judge_tensors(name: str, errors: list[TensorError], precision: str) -> Check:
    tensors = _by_tensor(errors)
    findings = []
    for steps, deciding in zip(tensors, deciding_errors(name, errors, precision), strict=True):
        finding = deciding.finding(_describe(deciding))
        # The largest over all steps, so that a known fault at one cannot hide a new one at another.
        finding.evidence = {key: _largest(steps, key) for key in deciding.evidence}
        findings.append(finding)
        if precision == "float32":
            findings += _unresolved(steps)
    step_count = len({error.step for error in errors})
    detail = f"{len(tensors)} tensors agree with float64 at {step_count} steps."
    if precision == "bf16":
        detail += " bf16 shows only gross faults."
    return judge(name, findings, detail)


def _unresolved(steps: list[TensorError]) -> list[Finding]:
    noise = min(step.noise for step in steps)
    if noise <= limits.FLOAT32_NOISE:
        return []
    detail = (
        f"The CPU's own float32 result is {noise:.2g} or more from float64 at every checked step: "
        "the fault is in the model's code or in torch, whatever the device."
    )
    return [Finding(steps[0].where, noise, limits.FLOAT32_NOISE, detail=detail)]


def _describe(error: TensorError) -> str:
    if not math.isfinite(error.error):
        return f"At step {error.step} it is missing, not finite or of the wrong shape."
    sentence = f"At step {error.step} it is {error.error:.2g} from float64"
    if error.truly_zero:
        return f"{sentence}, relative to the largest gradient; its true value is zero."
    if error.noise:
        sentence += f", where the CPU is {error.noise:.2g}"
    if error.share > 1 and (error.evidence.get(batch_norm.ONE_PASS) or math.inf) <= 1:
        sentence += "; a batch norm that takes its variance in one pass is as far off"
    elif (error.evidence.get(batch_norm.BIASED) or math.inf) <= 1:
        sentence += "; it matches the biased variance instead"
    return f"{sentence}."


def _by_tensor(errors: Iterable[TensorError]) -> list[list[TensorError]]:
    grouped = defaultdict(list)
    for error in errors:
        grouped[error.where].append(error)
    return list(grouped.values())


def _largest(steps: list[TensorError], key: str) -> float | None:
    values = [step.evidence.get(key) for step in steps]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return max(finite) if len(finite) == len(values) else None
