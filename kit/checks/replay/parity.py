"""The verdict that `outputs`, `gradients`, `updates` and `buffers` share, each on its tensors."""

from __future__ import annotations

import math
from collections.abc import Collection

from kit.checks.judge import judge
from kit.replay.limits import TensorError
from kit.replay.parity import Parity, by_tensor, some
from kit.results import Check, Finding, Status

KINDS = ("outputs", "gradients", "updates", "buffers")
_GROUPS = {"gradients": ("gradients", "sums"), "updates": ("updates", "state")}


def failing_checks(parity: Parity) -> list[str]:
    return [kind for kind in KINDS if judge_kind(kind, parity).status is Status.FAILED]


def failing_steps(parity: Parity, kinds: Collection[str] = KINDS) -> list[int]:
    steps = set()
    for kind in kinds:
        places = {finding.where for finding in judge_kind(kind, parity).findings}
        errors = [error for group in _GROUPS.get(kind, (kind,)) for error in getattr(parity, group)]
        steps |= {error.step for error in errors if error.where in places and error.share > 1}
    return sorted(steps)


def first_failing_step(parity: Parity) -> int | None:
    """Return the step at which to look for a wrong module. No module is at fault for an update."""
    steps = (failing_steps(parity, [kind]) for kind in ("outputs", "gradients", "buffers"))
    return next((numbers[0] for numbers in steps if numbers), None)


def judge_kind(kind: str, parity: Parity) -> Check:
    deciding = parity.deciding(kind)
    lost = sum(error.blind for error in deciding)
    steps = len({error.step for error in getattr(parity, kind) if not error.blind})
    detail = f"{len(deciding) - lost} tensors agree with float64 at {steps} steps."
    check = judge(kind, measurements(kind, parity), " ".join([detail, *caveats(kind, parity)]))
    if check.status is not Status.FAILED and (reason := why_unjudged(kind, parity)):
        return Check(kind, Status.ERROR, detail=reason)
    return check


def measurements(kind: str, parity: Parity) -> list[Finding]:
    findings = []
    for group in _GROUPS.get(kind, (kind,)):
        for steps, error in zip(
            by_tensor(getattr(parity, group)), parity.deciding(group), strict=True
        ):
            if group == "updates" and error.where in parity.rewritten:
                continue
            finding = error.finding(_describe(error, parity.precision))
            # The largest of all steps, so that a known fault at one hides no new one at another.
            finding.evidence = {key: _largest(steps, key) for key in error.evidence}
            findings.append(finding)
    if kind == "gradients":
        findings += [
            Finding(f"step {step}", 1, 0, detail=f"The loss scaler skipped it, though {doubt}.")
            for step, doubt in parity.skips.items()
            if doubt
        ]
    if kind == "updates":
        findings += [Finding(at, 1, 0, detail=how) for at, how in parity.altered_settings.items()]
    return findings


def why_unjudged(kind: str, parity: Parity) -> str:
    """Return why agreement is no evidence, as on tensors that rounding drowns."""
    errors = [error for error in parity.deciding(kind) if error.blind or not error.truly_zero]
    lost = sum(error.blind for error in errors)
    if not errors and parity.skips and kind in ("gradients", "updates"):
        return "The loss scaler skipped every step. Train for more steps."
    if kind == "updates" and not errors:
        return "No weight had a gradient on the device, so no update was compared."
    if kind == "updates" and (
        changed := [e.where for e in errors if e.where in parity.rewritten and e.share > 1]
    ):
        return (
            f"The step changes {some(changed)} itself, so the update cannot be judged. "
            "Make the change in a step hook of the optimizer."
        )
    if 2 * lost <= len(errors):
        return ""
    remedy = "Check a step with a learning rate above zero." if kind == "updates" else (
        "Try float32, fewer layers or a larger batch."
    )  # fmt: skip
    return f"{lost} of {len(errors)} {kind} are lost in rounding, so nothing is shown. {remedy}"


def caveats(kind: str, parity: Parity) -> list[str]:
    """Return what a pass leaves out."""
    lost = [error.where for error in parity.deciding(kind) if error.blind]
    notes: dict[str, Collection[str]] = {"Lost in rounding, and so not compared": lost}
    compared = {error.where for error in getattr(parity, kind)}
    if kind == "updates":
        notes["Not in the sample, and so not compared"] = parity.unsampled - compared
    if kind == "outputs":
        notes["Not compared, as compiled code or the ranks hide them"] = parity.unseen_outputs
        notes["Random numbers taken from the device as they are"] = parity.trusted_draws
    if kind in ("outputs", "gradients"):
        notes["With no float64 kernel, and so in float32 in the reference"] = parity.narrowed
    if kind == "gradients":
        notes["Compiled code hides these ties, so the median step decides"] = parity.unseen_branches
        notes["Not in the optimizer, and so not compared"] = parity.unheld
        notes["Reached from outside their block midway, and so not compared"] = (
            parity.shared - compared
        )
        notes["Backward passes of a step that no block was replayed in"] = [
            f"number {n}" for n in parity.unseen_passes
        ]
        notes["Skipped by the loss scaler, for a real overflow"] = [
            f"step {n}" for n in parity.skips
        ]
    sentences = [f"{title}: {some(places)}." for title, places in notes.items() if places]
    if kind == "gradients" and parity.unfollowed:
        sentences.append(f"Not judged in `.grad`: {'; '.join(sorted(parity.unfollowed))}.")
    if kind in ("outputs", "gradients") and parity.hidden_masks:
        sentences.append("Dropout was off.")
    if kind != "updates" and parity.precision != "float32":
        sentences.append(f"In {parity.precision}, a whole step shows only gross faults.")
    return sentences


def _describe(error: TensorError, precision: str) -> str:
    if error.cause:
        return f"At step {error.step} {error.cause}"
    if not math.isfinite(error.error):
        return f"At step {error.step} it is missing, not finite or of the wrong shape."
    sentence = f"At step {error.step} it is {error.error:.2g} from float64"
    if error.truly_zero:
        return f"{sentence}, relative to the largest gradient; its true value is zero."
    if error.capped and error.noise > error.limit:
        return (
            f"{sentence}. The CPU's own {precision} result is {error.noise:.2g} from it, far more "
            "than rounding explains: the fault is in the model's code or in torch."
        )
    if error.noise:
        sentence += f", where the CPU is {error.noise:.2g}"
    return f"{sentence}; {error.remark}." if error.remark else f"{sentence}."


def _largest(steps: list[TensorError], key: str) -> float | None:
    values = [step.evidence.get(key) for step in steps]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return max(finite) if len(finite) == len(values) else None
