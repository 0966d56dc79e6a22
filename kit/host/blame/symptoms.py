"""How the bad end differs from the good one, and whether a trial shows the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kit.host.blame.faults import Place, checks_of, crash, gist, grown, places
from kit.host.blame.search import Verdict
from kit.host.report.margin import measurement
from kit.results import MATCHES_PINNED, CaseResult, Status

SPEED = "speed"


@dataclass(frozen=True)
class WrongCheck:
    name: str
    bad_above: dict[Place, float]
    tolerated: frozenset[Place]  # wrong at the good end already

    def judge(self, case: CaseResult) -> tuple[Verdict, str]:
        check = checks_of(case).get(self.name)
        if check is None:
            return Verdict.OTHER_FAILURE, case.reason
        words = f"{self.name}: {measurement(check) or check.detail or check.status}"
        found = places(check)
        if any(size > self.bad_above.get(place, math.inf) for place, size in found.items()):
            return Verdict.BAD, words
        unmoved = self.name == MATCHES_PINNED and not check.applicable and not case.moved
        measured = check.status is Status.PASSED or found or unmoved
        good = measured and found.keys() <= self.tolerated
        return Verdict.GOOD if good else Verdict.OTHER_FAILURE, words


@dataclass(frozen=True)
class Crash:
    gist: str
    name = "crash"

    def judge(self, case: CaseResult) -> tuple[Verdict, str]:
        if (cause := crash(case)) is None:
            ran = case.status is not Status.SKIPPED
            return Verdict.GOOD if ran else Verdict.OTHER_FAILURE, case.reason
        return Verdict.BAD if gist(cause) == self.gist else Verdict.OTHER_FAILURE, cause


@dataclass(frozen=True)
class Slowdown:
    ratio: float
    name = SPEED


Symptom = WrongCheck | Crash | Slowdown


def new_failure(good: CaseResult, bad: CaseResult, only: str | None) -> WrongCheck | Crash | None:
    """The first check that is worse at the bad end, or else its crash."""
    for check in bad.checks:
        if only not in (None, check.name):
            continue
        before, now = places(checks_of(good).get(check.name)), places(check)
        bad_above = {place: -1.0 for place in now if place not in before}
        for place in grown(before, now):  # halfway, on a logarithmic scale
            halfway = math.sqrt(before[place] * now[place])
            bad_above[place] = halfway if math.isfinite(halfway) else 1e300
        if bad_above:
            return WrongCheck(check.name, bad_above, frozenset(before))
    cause = crash(bad)
    if only is None and cause is not None and gist(cause) != gist(crash(good) or ""):
        return Crash(gist(cause))
    return None
