"""What every format says about a run: its verdict, and its cases sorted and grouped."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kit.host.report.margin import margin, measurement
from kit.host.report.text import listing, one_line, plural
from kit.results import (
    ALLOWED,
    DOES_NOT_APPLY,
    MATCHES_PINNED,
    MEASURED,
    NOT_JUDGED,
    OFF,
    CaseResult,
    Check,
    Finding,
    MovedPackage,
    RunResult,
    Status,
    share_of_limit,
    worst,
)

PROBLEMS = (Status.FAILED, Status.ERROR, Status.UNVALIDATED)
# In a merged run, this key of a case's `device` names the run that it came from.
ORIGIN = "run"
UNCOMPARED = (
    "Not compared with the stack before the overrides: this workload has no matches-pinned, so a "
    "change that its other checks allow goes unseen."
)

_OUTCOMES = {  # for one case, and for several
    Status.FAILED: ("failed", "failed"),
    Status.ERROR: ("could not complete", "could not complete"),
    Status.UNVALIDATED: ("was not validated", "were not validated"),
    Status.PASSED: ("passed", "passed"),
    Status.KNOWN: ("has a known fault", "have known faults"),
    Status.SKIPPED: ("was skipped", "were skipped"),
}


@dataclass
class Group:
    """The cases of which one thing is true."""

    title: str
    cases: list[CaseResult] = field(default_factory=list)
    detail: str = ""

    def names(self, most: int = 3) -> str:
        return listing(dict.fromkeys(case.id for case in self.cases), most)


class Digest:
    def __init__(self, run: RunResult) -> None:
        self.run = run
        self.cases = sorted(run.cases, key=lambda case: list(Status).index(case.status))
        self.counts = Counter(case.status for case in self.cases)
        self._copies = Counter(case.id for case in self.cases)
        self._anchors = dict(
            zip(map(id, self.cases), distinct(c.id for c in self.cases), strict=True)
        )
        measured = self.having(*MEASURED)
        self.failures = _failures(self.having(*PROBLEMS))
        self.known = _known_faults(self.cases)
        self.coverage = _run_coverage(measured, self.having(Status.ERROR, Status.UNVALIDATED))
        self.caveats = _group(measured, caveats)
        self.skips = _group(self.cases, _skips)
        self.not_judged = _group(self.cases, lambda case: _skipped_checks(case, NOT_JUDGED))
        self.off = _group(self.cases, lambda case: _skipped_checks(case, OFF))
        self.moot = _group(self.cases, _moot_checks)
        self.allowed = _group(self.cases, allowed_findings)
        self._matched = {text for case in self.cases for text, hit in case.allow.items() if hit}
        self.warnings = _group(self.cases, self.warnings_of)
        self.workarounds = _group(self.cases, lambda case: case.workarounds)
        self.moved = _group(self.cases, moves)
        asked = (package for case in self.cases for package in case.moved if package.asked)
        self.asked = list(dict.fromkeys(map(_move, asked)))

    def having(self, *statuses: Status) -> list[CaseResult]:
        return [case for case in self.cases if case.status in statuses]

    def warnings_of(self, case: CaseResult) -> list[str]:
        """Its own, and one for each allowance that no case of the run had a use for."""
        unused = (text for text in case.allow if text not in self._matched)
        return [*case.warnings, *(f"The allowance {text} matched no finding." for text in unused)]

    def anchor(self, case: CaseResult) -> str:
        """The id. Where several runs hold the case, the worst result has the plain id."""
        return self._anchors[id(case)]

    def origin(self, case: CaseResult) -> str:
        """The run that a case came from, where its id alone would not tell it apart."""
        return origin(case) if self._copies[case.id] > 1 else ""

    def label(self, case: CaseResult) -> str:
        return with_run(case.id, self.origin(case))

    @property
    def status(self) -> Status:
        """The colour of the whole run: green only when it finished, and something passed."""
        statuses = set(self.counts) - {Status.SKIPPED}
        return worst(statuses | {Status.ERROR} if self.run.interrupted else statuses)

    @property
    def verdict(self) -> str:
        outcome = self._outcome()
        if allowed := sum(len(check.allowed) for case in self.cases for check in case.checks):
            outcome += f", with {plural(allowed, 'allowed finding')}"
        if self.run.interrupted:
            return f"The run did not finish: {outcome}."
        if not self.having(*MEASURED, Status.ERROR):
            return f"Nothing was validated: {outcome}."
        if self.asked:
            return f"With {listing(self.asked, 3)}, {outcome}."
        return f"{outcome[0].upper()}{outcome[1:]}."

    @property
    def headline(self) -> str:
        return f"{self.verdict} {self.coverage}".strip()

    def _outcome(self) -> str:
        total = len(self.cases)
        parts = [
            (count, words[count > 1])
            for status, words in _OUTCOMES.items()
            if (count := self.counts[status])
        ]
        if not parts:
            return "no case ran"
        (count, words), *others = parts
        if not others:
            whole = total > 1 and not self.run.interrupted
            return f"{'all ' if whole else ''}{plural(total, 'case')} {words}"
        first = f"{count:,} of {total:,} cases {words}"
        return listing([first, *(f"{count:,} {words}" for count, words in others)])


def origin(case: CaseResult) -> str:
    """The run that it came from, if it is in a merged one."""
    return case.device.get(ORIGIN, "")


def with_run(case_id: str, run: str) -> str:
    return f"{case_id} [{run}]" if run else case_id


def outcome(case: CaseResult) -> str:
    """Completes "It ..."."""
    return _OUTCOMES[case.status][0]


def distinct(names: Iterable[str]) -> list[str]:
    """`a`, `a~2`, `a~3`: each name once."""
    taken: dict[str, None] = {}
    copies: Counter[str] = Counter()
    for name in names:
        candidate = name
        while candidate in taken:
            copies[name] += 1
            candidate = f"{name}~{copies[name] + 1}"
        taken[candidate] = None
    return list(taken)


def faulty_checks(case: CaseResult) -> list[Check]:
    return [check for check in case.checks if check.status in PROBLEMS]


def failure_size(cases: list[CaseResult]) -> str:
    """How wrong the check is that a group of failures stands for, in its worst case."""
    checks = [check for case in cases if (check := _first_failed(case)) is not None]
    if not checks or any(_raised(check) for check in checks):
        return ""

    def size(check: Check) -> tuple[float, float]:
        share = share_of_limit(Finding(check.where, check.measured, check.limit))
        return share, math.inf if check.measured is None else check.measured

    check = max(checks, key=size)
    shown = margin(check)
    if not shown.words:  # nothing finite was measured, and only its sentence says what happened
        return one_line(check.detail, 140)
    at_most = "up to " if len({other.measured for other in checks}) > 1 else ""
    return f"{at_most}{shown.measured} against {shown.limit}: {shown.words}"


def diagnosis(case: CaseResult) -> list[str]:
    """Where the fault is, and whose, as far as the case found out."""
    found = [fault.detail for fault in case.reproduced()]
    found.append(case.operators.conclusion if case.operators else "")
    found.append(case.blame.sentence if case.blame else "")
    found.append(case.sides.sentence if case.sides else "")
    found.append(f"It was raised in {case.frames[-1].package}." if case.frames else "")
    return [sentence for sentence in [*found, *case.traps] if sentence]


def frame_lines(case: CaseResult) -> list[str]:
    return [
        f"{frame.package}: {frame.file}, line {frame.line}, in {frame.function}"
        + (f": {frame.code}" if frame.code else "")
        for frame in case.frames
    ]


def reproducers(case: CaseResult) -> list[str]:
    """Relative to the run's folder. Of a sweep, those of the faults that are not known."""
    scripts = [fault.reproducer for fault in case.reproduced()]
    for row in case.architectures:
        scripts += [row.reproducers.get(c.name) for c in row.checks if c.status in PROBLEMS]
    return list(dict.fromkeys(filter(None, scripts)))


def distinct_faults(case: CaseResult) -> list[tuple[str, str]]:
    """Titles and causes. A fault that shows in several checks has an entry for each."""
    cures = ((f, f" Workaround: {f.workaround}" if f.workaround else "") for f in case.known)
    return list(dict.fromkeys((fault.title, fault.cause + cure) for fault, cure in cures))


def known_checks(case: CaseResult, title: str | None = None) -> list[Check]:
    """All of them, or those that the known faults with this title explain."""
    others = {fault.id for fault in case.known if title not in (None, fault.title)}
    found = []
    for check in (check for check in case.checks if check.status is Status.KNOWN):
        own = [finding for finding in check.findings if finding.known not in others]
        if len(own) == len(check.findings):
            found.append(check)
        elif own:  # its headline may be another fault's
            where, measured, limit = own[0].where, own[0].measured, own[0].limit
            found.append(
                Check(check.name, check.status, measured, limit, where, own[0].detail, own)
            )
    return found


def brief(case: CaseResult) -> str:
    """A few words to go beside a case's status."""
    if case.status in (Status.FAILED, Status.KNOWN):
        checks = faulty_checks(case) or known_checks(case)
        return listing(dict.fromkeys(check.name for check in checks), 2)
    if case.status is not Status.PASSED:
        return ""
    return tally([check for check in case.checks if check.label != DOES_NOT_APPLY])


def tally(checks: list[Check], verb: str = "") -> str:
    """Count a passed case's checks: `8 checks, 1 allowed, 1 not judged, 2 off, 3 do not apply`."""
    counts = Counter(check.label for check in checks)
    parts = [plural(counts[Status.PASSED.value], "check") + verb]
    parts += [f"{counts[label]} {label}" for label in (ALLOWED, NOT_JUDGED, OFF) if counts[label]]
    if moot := counts[DOES_NOT_APPLY]:
        parts.append(f"{moot} {DOES_NOT_APPLY if moot == 1 else 'do not apply'}")
    return ", ".join(parts)


def allowed_findings(case: CaseResult) -> list[str]:
    """A line for each check that has some."""
    lines = []
    for check in (check for check in case.checks if check.allowed):
        first, *others = check.allowed
        also = f"; also {listing((finding.where for finding in others), 3)}" if others else ""
        lines.append(f"{check.name}: {measurement(first) or first.detail or check.detail}{also}")
    return lines


def case_verdict(case: CaseResult) -> str:
    if case.status is Status.PASSED:
        return f"This case passed {brief(case)}."
    where = brief(case)
    return f"This case {outcome(case)}{f' in {where}' if where else ''}."


def case_coverage(case: CaseResult) -> str:
    return _coverage([case] if case.status in MEASURED else [])


def caveats(case: CaseResult) -> list[str]:
    """Without `operators`, a pass in bf16 is a weak one, whether or not its notebook says so."""
    stated = [*case.scope.caveats, *filter(None, [case.scope.data])] if case.scope else []
    is_compared = any(check.name == MATCHES_PINNED for check in case.checks)
    if not is_compared and any(package.pinned for package in case.moved):
        stated.append(UNCOMPARED)
    if any(check.name == "operators" and check.status in MEASURED for check in case.checks):
        return stated
    if case.parameters.get("precision") == "bf16" and not any("bf16" in text for text in stated):
        return [*stated, "bf16 shows only gross faults."]
    return stated


def moves(case: CaseResult) -> list[str]:
    return [
        _move(package) + (f" ({package.source})" if package.source else "")
        for package in case.moved
    ]


def _move(package: MovedPackage) -> str:
    return f"{package.name} {package.pinned or 'absent'} → {package.installed or 'absent'}"


def _group(cases: list[CaseResult], titles: Callable[[CaseResult], list[str]]) -> list[Group]:
    groups: dict[str, Group] = {}
    for case in cases:
        for title in dict.fromkeys(titles(case)):
            groups.setdefault(title, Group(title)).cases.append(case)
    return list(groups.values())


def _failures(cases: list[CaseResult]) -> list[Group]:
    """Worst first, and then the cause that explains most."""
    return [
        group
        for status in PROBLEMS
        for group in sorted(
            _group([case for case in cases if case.status is status], lambda c: [_cause(c)]),
            key=lambda group: -len(group.cases),
        )
    ]


def _first_failed(case: CaseResult) -> Check | None:
    """Later checks mostly fail because the first did, so the first stands for the case."""
    failed = (check for check in case.checks if check.status is Status.FAILED)
    return next(failed, None) if case.status is Status.FAILED else None


def _raised(check: Check) -> str:
    return next((f.exception for f in check.findings if f.exception and not f.known), "")


def _cause(case: CaseResult) -> str:
    if (check := _first_failed(case)) is None:
        return one_line(case.reason) or case_verdict(case)
    if exception := _raised(check):
        return one_line(f"{check.name} raised {exception}")
    return one_line(f"{check.name} failed" + (f" at {check.where}" if check.where else ""))


def _known_faults(cases: list[CaseResult]) -> list[Group]:
    groups: dict[tuple[str, str], Group] = {}
    for case in cases:
        faults = distinct_faults(case)
        if not faults and case.status is Status.KNOWN:
            faults = [(case.reason or "A known fault", "")]
        for title, cause in faults:
            groups.setdefault((title, cause), Group(title, detail=cause)).cases.append(case)
    return list(groups.values())


def _skips(case: CaseResult) -> list[str]:
    return [case.reason or "No reason was given."] if case.status is Status.SKIPPED else []


def _skipped_checks(case: CaseResult, label: str) -> list[str]:
    """A line for each reason."""
    names = defaultdict(list)
    for check in (check for check in case.checks if check.label == label):
        names[check.detail].append(check.name)
    return [f"{listing(alike)}: {detail}".removesuffix(": ") for detail, alike in names.items()]


def _moot_checks(case: CaseResult) -> list[str]:
    names = [check.name for check in case.checks if check.label == DOES_NOT_APPLY]
    return [listing(names)] if names else []


def _run_coverage(measured: list[CaseResult], unfinished: list[CaseResult]) -> str:
    """Random weights alone must not seem to describe a case that had, or may have had, others."""
    cover = _coverage(measured)
    described = [case for case in measured if case.scope]
    lost = sorted(set(filter(None, map(_real_weights, unfinished))))
    if not cover or any(map(_real_weights, described)) or (described == measured and not lost):
        return cover
    cover = f"{cover[:-1]} in {len(described):,} of {len(measured) + len(unfinished):,} cases."
    return f"{cover} Not covered: the weights of {listing(lost, 4)}." if lost else cover


def _real_weights(case: CaseResult) -> str:
    """Their name, if any. A case that ended before it stated its scope has only its parameters."""
    if case.scope:
        return "" if case.scope.weights == "random" else case.scope.weights
    size = case.parameters.get("size")
    return str(case.parameters.get("model") or (f"size {size}" if size == "small" else ""))


def _coverage(cases: list[CaseResult]) -> str:
    weights: dict[str, dict[str, None]] = defaultdict(dict)
    for case in sorted(cases, key=lambda case: case.id):
        if case.scope and not case.scope.covers:
            weights[case.scope.size][case.scope.weights] = None
    order = {"tiny": 0, "small": 1, "full": 2}
    sizes = [
        f"size {size} with {_weights(list(weights[size]))}"
        for size in sorted(weights, key=lambda size: order.get(size, len(order)))
    ]
    sizes += sorted({case.scope.covers for case in cases if case.scope and case.scope.covers})
    return f"Covers {'; '.join(sizes)}." if sizes else ""


def _weights(names: list[str]) -> str:
    pretrained = [name for name in names if name != "random"]
    kinds = ["random weights"] if "random" in names else []
    return listing(kinds + ([f"the weights of {listing(pretrained, 4)}"] if pretrained else []))
