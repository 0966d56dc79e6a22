"""The check `accumulation` in a script: does a step descend the mean loss of its micro-batches?

A library that scales the loss answers for it. A script's own scaling is its author's choice.
"""

from __future__ import annotations

from collections.abc import Sequence

from kit.checks.judge import judge, not_applicable
from kit.checks.script.shares import (
    LIBRARIES,
    MicroBatch,
    is_by_trainer,
    later_factor,
    micro_batches,
    own_losses,
)
from kit.replay.loop.playback import Playback
from kit.replay.loop.step import LoopStep
from kit.replay.loop.tape import UnreplayableError
from kit.results import Check, Finding, Status

NAME = "accumulation"
# Shares are ratios of counts, which a library may hold in float32.
LIMIT = 1e-4


def accumulation(played: Sequence[tuple[LoopStep, Playback]]) -> tuple[Check, list[str]]:
    """With its warnings."""
    findings, warnings, sizes, is_own = [], [], set(), False
    for step, playback in (pair for pair in played if pair[0].updates):
        try:
            batches = micro_batches(step, playback)
        except UnreplayableError as error:
            return Check(NAME, Status.ERROR, detail=f"It cannot be judged. {error}"), []
        later, where = later_factor(step), f"step {step.number}"
        if sum(batch.labels for batch in batches):
            sizes.add(len(batches))
            finding, warning = _Window(batches).judge(where, later)
            findings += [finding] if finding else []
            is_own |= finding is None
        else:
            shares = own_losses(step, playback)
            is_off = len(shares) > 1 and min(abs(sum(shares) * f - 1) for f in (1, later)) > LIMIT
            warning = _own_choice(shares) if is_off else ""
            if is_off and is_by_trainer(step) and _off(shares, [1] * len(shares)) <= LIMIT:
                sizes.add(len(shares))
                off, warning = _off(shares, [1 / len(shares)] * len(shares)), ""
                findings.append(_finding(where, shares, off, "the Trainer did not divide it"))
        warnings.append(warning)
    check = judge(
        NAME, findings, f"Each step descends the mean loss of its {max(sizes or [0])} batch(es)."
    )
    if not sizes:
        check = not_applicable(NAME, "No model computes its loss from `labels`.")
    elif is_own and check.status is not Status.FAILED:
        check = not_applicable(NAME, "The script scales the loss itself: see the warning.")
    return check, list(dict.fromkeys(filter(None, warnings)))


class _Window:
    def __init__(self, batches: list[MicroBatch]) -> None:
        self.batches, self.count = batches, len(batches)
        labels = sum(batch.labels for batch in batches)
        self.by_labels = [batch.labels / labels for batch in batches]
        self.alike = [1 / self.count] * self.count
        self.library = batches[0].library
        self.must_count = self.library == LIBRARIES["transformers"] and batches[0].is_causal

    def judge(self, where: str, later: float) -> tuple[Finding | None, str]:
        shares = [batch.share for batch in self.batches]
        for candidate in (shares, [share * later for share in shares]):
            if self._error(candidate) <= LIMIT:
                uneven = _off(candidate, self.by_labels) > LIMIT
                return Finding(where, self._error(candidate), LIMIT), _UNEVEN * uneven
        # One large batch is divided by the same count, so accumulating changes nothing.
        counted = sum(b.labels for b in self.batches) / (
            sum(b.unshifted for b in self.batches) or 1
        )
        if self.must_count and (error := self._error([s / counted for s in shares])) <= LIMIT:
            return Finding(where, error, LIMIT), _OVERCOUNTED
        own = [batch.library_share for batch in self.batches]
        one_call_a_pass = len({batch.backward for batch in self.batches}) == self.count
        if self.library and one_call_a_pass and self._error(own) > LIMIT:
            return _finding(where, own, self._error(own), f"{self.library} scaled it"), ""
        twice = _off(shares, [share / self.count for share in own]) <= LIMIT
        if self.library and twice and all(batch.is_alone for batch in self.batches):
            why = f"{self.library} divides it by their number, and so does the script"
            return _finding(where, shares, self._error(shares), why), ""
        return None, _own_choice(shares)

    def _error(self, shares: list[float]) -> float:
        error = _off(shares, self.by_labels)
        return error if self.must_count else min(error, _off(shares, self.alike))


def _finding(where: str, shares: list[float], error: float, why: str) -> Finding:
    count = len(shares)
    evidence: dict[str, float | None] = {
        "scale": sum(shares),
        "summed_error": _off(shares, [1] * count) / LIMIT,
        "averaged_error": _off(shares, [1 / count] * count) / LIMIT,
    }
    return Finding(where, error, LIMIT, evidence, detail=f"{_statement(shares)}: {why}.")


def _statement(shares: list[float]) -> str:
    batches = f"{len(shares)} micro-batches" if len(shares) > 1 else "batch"
    if abs(sum(shares) - 1) > LIMIT:
        return f"A step descends {sum(shares):.3g} times the mean loss of its {batches}"
    return f"A step weighs its {batches} otherwise than by their numbers of labels"


def _own_choice(shares: list[float]) -> str:
    return (
        f"{_statement(shares)}. The loss is made or scaled outside the model, so that may be meant."
    )


_OVERCOUNTED = (
    "The Trainer counts each row's first label, which the model never predicts. The loss and its "
    "gradients are too small by that share of the labels, with or without accumulation."
)
_UNEVEN = (
    "Micro-batches weigh alike though their numbers of labels differ, so a step is not quite that "
    "of one large batch."
)


def _off(shares: list[float], due: list[float]) -> float:
    """Relative to the due share, or where that is none, to the whole."""
    return max(abs(share - d) / (d or 1) for share, d in zip(shares, due, strict=True))
