"""Judges each mix by the symptom of the bad end, and keeps the record of trials."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median

from kit.errors import KitError, unknown_name
from kit.host.blame import speed
from kit.host.blame.faults import FALLBACKS, checks_of, columns, crash
from kit.host.blame.lab import Lab, Ran
from kit.host.blame.search import END_RUNS, Answer, Mix, Verdict
from kit.host.blame.symptoms import SPEED, Slowdown, Symptom, WrongCheck, new_failure
from kit.host.execution.chance import is_unsteady
from kit.host.report.rows import selector
from kit.host.stacks.mixing import Packages
from kit.results import MATCHES_PINNED, CaseResult, Status

_MOST_TIMINGS = 5  # for one verdict on speed


@dataclass
class Trial:
    changes: dict[str, str | None]  # from the good end, with what was dragged along
    repeat: int
    verdict: Verdict
    detail: str
    report: str | None = None  # relative to the search's folder
    resumed: bool = False


class Trials:
    """The search's bench."""

    def __init__(self, lab: Lab, announce: Callable[[int, Trial], None]) -> None:
        self.lab, self.announce = lab, announce
        self.symptom: Symptom | None = None
        self.record: dict[object, Trial] = {}
        self._good_timings = 0

    def find_symptom(self, check: str | None) -> Symptom | None:
        """A failed check or a crash; else a difference from the good end's numbers; else speed."""
        good, bad = self.lab.ends.good.packages, self.lab.ends.bad.packages
        start = self.lab.run(good, 0, check == MATCHES_PINNED).case
        names = list(checks_of(start))
        if start.architectures:
            names += sorted({*columns(start), FALLBACKS} - {*names})
        if check not in (None, SPEED, *names) and crash(start) is None:
            raise unknown_name("check", check or "", [*names, SPEED])
        first = [start, self.lab.run(bad, 0, check == MATCHES_PINNED).case]
        if start.architectures and selector(start) in start.parameters:
            # A whole sweep is long, so each end repeats only the row that got worse.
            found = new_failure(start, first[1], check)
            if isinstance(found, WrongCheck) and found.row:
                self.lab.keep_to(selector(start), found.row)
                check = found.name
        self.symptom = self._failure(check, pinned=check == MATCHES_PINNED)
        if not self.symptom and check is None and MATCHES_PINNED in names:
            self.symptom = self._failure(MATCHES_PINNED, pinned=True)
        if not self.symptom and check in (None, SPEED) and all(map(speed.step_time, first)):
            estimate = speed.in_turns(lambda n: self._time(good, n), lambda n: self._time(bad, n))
            self._good_timings = estimate.runs
            self.symptom = Slowdown(estimate.ratio) if estimate.slower else None
        return self.symptom

    def attempt(self, mix: Mix, repeat: int = 0) -> Answer:
        packages = self.lab.environment(mix)
        versions = {} if isinstance(packages, KitError) else self.lab.versions(packages)
        first = {name: versions[name] for name in self.lab.suspects if name in versions}
        return Answer(self.trial(mix, repeat).verdict, first | versions)

    def resolves(self, mix: Mix) -> bool:
        return self.lab.resolves(mix)

    def trial(self, mix: Mix, repeat: int = 0) -> Trial:
        """Mixes that resolve to the same packages share their trials."""
        packages, changes = self.lab.environment(mix), dict(mix)
        if not isinstance(packages, KitError):
            now, good = map(self.lab.versions, (packages, self.lab.ends.good.packages))
            changes = {n: now.get(n) for n in [*mix, *good, *now] if now.get(n) != good.get(n)}
        key = frozenset(changes.items()), repeat, isinstance(packages, KitError)
        if key not in self.record:
            if isinstance(packages, KitError):
                trial = Trial(changes, repeat, Verdict.NOT_INSTALLED, packages.cause)
            else:
                verdict, detail, ran = self._judge(packages, repeat)
                report = (ran.folder / "index.html").as_posix()
                trial = Trial(changes, repeat, verdict, detail, report, ran.kept)
            self.record[key] = trial
            self.announce(len(self.record), trial)
            if not isinstance(packages, KitError) and (doubt := _doubt(ran.case)):
                raise UnrepeatableError(doubt)
        return self.record[key]

    def ends_vary(self) -> bool:
        """Whether two runs of one end measured other numbers."""
        ends = self.lab.ends.good.packages, self.lab.ends.bad.packages
        runs = ([self.ran(end, n).case.checks for n in range(END_RUNS)] for end in ends)
        return any(len({tuple(c.measured for c in checks) for checks in end}) > 1 for end in runs)

    def between(self, package: str, good: str, bad: str) -> Sequence[str]:
        versions = self.lab.between(package, good, bad)
        self.lab.observer.preparing(f"{package} matters: {len(versions)} version(s) lie between")
        return versions

    def branches(self, package: str, good: str, bad: str) -> Iterable[tuple[str, str]]:
        return self.lab.branches(package, good, bad)

    def ran(self, packages: Packages, repeat: int = 0) -> Ran:
        return self.lab.run(
            packages, repeat, bool(self.symptom and self.symptom.name == MATCHES_PINNED)
        )

    def _failure(self, check: str | None, pinned: bool) -> Symptom | None:
        ends = self.lab.ends.good.packages, self.lab.ends.bad.packages
        runs = [[self.lab.run(end, n, pinned).case for end in ends] for n in range(END_RUNS)]
        if any(_doubt(bad) for _, bad in runs):  # the trials of the ends then show it
            return WrongCheck(MATCHES_PINNED, {}, frozenset())
        pairs = product(*zip(*runs, strict=True))
        return next(filter(None, (new_failure(good, bad, check) for good, bad in pairs)), None)

    def _judge(self, packages: Packages, repeat: int) -> tuple[Verdict, str, Ran]:
        if isinstance(self.symptom, Slowdown):
            return self._judge_speed(packages, repeat, self.symptom)
        ran = self.ran(packages, repeat)
        if self.symptom is None:  # only the ends are asked about then
            wrong = ran.case.status in (Status.FAILED, Status.ERROR, Status.SKIPPED)
            return Verdict.OTHER_FAILURE if wrong else Verdict.GOOD, ran.case.reason, ran
        return *self.symptom.judge(ran.case), ran

    def _judge_speed(
        self, packages: Packages, repeat: int, symptom: Slowdown
    ) -> tuple[Verdict, str, Ran]:
        """Timed beside the good end, since the machine drifts, and again while it is unclear."""
        good = self.lab.ends.good.packages
        if packages in (good, self.lab.ends.bad.packages):  # these two were timed in turns
            ratio = 1.0 if packages == good else symptom.ratio
            return _speed_verdict(ratio, symptom, self.ran(packages, repeat))
        ratios = []
        for number in range(repeat * _MOST_TIMINGS, (repeat + 1) * _MOST_TIMINGS):
            ran = self.ran(packages, number)
            if (seconds := speed.step_time(ran.case)) is None:
                return Verdict.OTHER_FAILURE, ran.case.reason, ran
            ratios.append(seconds / self._time(good, self._good_timings))
            self._good_timings += 1
            shares = [math.log(ratio, symptom.ratio) for ratio in ratios]
            if len(ratios) > 1 and (max(shares) < 0.4 or min(shares) > 0.6):
                break
        return _speed_verdict(median(ratios), symptom, ran)

    def _time(self, packages: Packages, number: int) -> float:
        case = self.lab.run(packages, number).case
        if (seconds := speed.step_time(case)) is None:
            raise UntimedError(case.reason)
        return seconds


def _doubt(case: CaseResult) -> str:
    """Why the case's difference from the good end may be chance."""
    details = (check.detail for check in case.checks if is_unsteady(check))
    return next(details, "").removeprefix("It cannot be judged. ")


class UnrepeatableError(Exception):
    """The good end does not agree with itself, so a difference from it shows nothing."""


class UntimedError(Exception):
    """An end that had a step time before has none now."""


def _speed_verdict(ratio: float, symptom: Slowdown, ran: Ran) -> tuple[Verdict, str, Ran]:
    verdict = Verdict.BAD if ratio > math.sqrt(symptom.ratio) else Verdict.GOOD
    return verdict, f"A step takes {ratio:.2f} times as long as at the good end.", ran
