"""What every format says about a sweep: counts, a to-do list and a grid."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from kit.host.report.divided import joined
from kit.host.report.rows import NAMES, RUNS, alone, is_partial, selector
from kit.results import Architecture, CaseResult, Check, KnownFault, Status, worst
from kit.wording.labels import applying
from kit.wording.text import distinct, listing, plural

FIRST_FAILING = 5
_RED = (Status.FAILED, Status.ERROR)
WRONG = (*_RED, Status.KNOWN)
OUTCOMES = (
    "right", "wrong", "missing", "missing in part", "on the CPU", "not judged",
    "not in this precision",
)  # fmt: skip


@dataclass
class SweepRow:
    """An architecture that was built, or an operator."""

    record: Architecture
    cells: dict[str, Check]

    @property
    def name(self) -> str:
        return self.record.model_type

    @property
    def status(self) -> Status:
        return worst(cell.status for cell in self.cells.values())

    @property
    def partial(self) -> bool:
        """Whether it passed with something that applies left uncompared."""
        return self.status is Status.PASSED and any(
            is_partial(cell) or (cell.status is Status.SKIPPED and cell.applicable)
            for cell in self.cells.values()
        )

    @property
    def ran(self) -> bool:
        return RUNS not in self.cells or self.cells[RUNS].status not in WRONG

    @property
    def outcome(self) -> str:
        """What it says of an operator: one of OUTCOMES."""
        results = [cell for name, cell in self.cells.items() if name != RUNS]
        statuses = {cell.status for cell in results}
        if statuses & {Status.FAILED, Status.KNOWN}:
            return "wrong"
        if not self.ran:
            return "missing in part" if results else "missing"
        if not applying(self.record.checks):
            return "not in this precision"
        if Status.ERROR in statuses or not (results and results[0]):  # the forward pass
            return "not judged"
        return "on the CPU" if self.record.fallbacks else "right"


@dataclass
class Counts:
    """How many types were checked, not run and not built."""

    checked: int = 0
    not_run: int = 0
    unbuilt: int = 0

    @property
    def types(self) -> int:
        return self.checked + self.not_run + self.unbuilt


@dataclass
class Operator:
    name: str
    types: list[str] = field(default_factory=list)
    calls: int = 0


class SweepReport:
    def __init__(self, case: CaseResult, page: str = "") -> None:
        """Sort a case's rows. `page` shows its grid, where the case has no page."""
        self.case, self.page = case, case.report or page
        self.of_operators = selector(case) == NAMES
        self.noun = "operator" if self.of_operators else "architecture"
        records = sorted(case.architectures, key=lambda record: record.model_type)
        self.unbuilt = [record for record in records if record.unbuilt]
        rows = [
            SweepRow(r, {cell.name: cell for cell in r.checks}) for r in records if not r.unbuilt
        ]
        self.rows = sorted(rows, key=lambda row: list(Status).index(row.status))
        self.statuses = Counter(row.status for row in self.rows)
        self.failing = [row.name for row in self.rows if row.status in _RED]

    @property
    def summary(self) -> str:
        parts = self._by_outcome() if self.of_operators else self._by_status()
        total = plural(len(self.case.architectures), self.noun)
        return f"{total}{', of an unfinished sweep' if self.case.crash else ''}: {listing(parts)}."

    def _by_outcome(self) -> list[str]:
        counts = Counter(row.outcome for row in self.rows)
        known = Counter(row.outcome for row in self.rows if row.status is Status.KNOWN)
        return [
            f"{counts[name]:,} {name}" + f" ({known[name]:,} known)" * bool(known[name])
            for name in OUTCOMES
            if counts[name] or name in OUTCOMES[:3]
        ] + [f"{len(self.unbuilt):,} with no samples"] * bool(self.unbuilt)

    def _by_status(self) -> list[str]:
        partial = sum(row.partial for row in self.rows)
        passed = f"{self.statuses[Status.PASSED]:,} passed"
        others = (Status.UNVALIDATED, Status.SKIPPED)
        unchecked = sum(self.statuses[status] for status in others)
        return [
            f"{passed} ({partial:,} only partly compared)" if partial else passed,
            f"{len(self.failing):,} failed",
            f"{self.statuses[Status.KNOWN]:,} known",
            *([f"{unchecked:,} not checked"] if unchecked else []),
            f"{len(self.unbuilt):,} not built by the kit",
        ]

    @property
    def first_failing(self) -> str:
        return f"Failing: {listing(self.failing, FIRST_FAILING)}." if self.failing else ""

    @property
    def failing_command(self) -> str:
        """The command that runs the types which `first_failing` names."""
        named = self.failing[:FIRST_FAILING] if self.failing[FIRST_FAILING + 1 :] else self.failing
        return alone(self.case, named) if named else ""

    def command(self, model_type: str) -> str:
        return alone(self.case, [model_type])

    def columns(self) -> list[str]:
        """Return the checks that apply to any row, in the order of the fullest row."""
        fullest = sorted(self.rows, key=lambda row: -len(row.cells))
        used = {cell.name for row in self.rows for cell in applying(row.record.checks)}
        return list(dict.fromkeys(name for row in fullest for name in row.cells if name in used))

    def kinds(self) -> list[tuple[str, Counts]]:
        """Return the counts for each kind of model, the commonest first, and then for all."""
        kinds: dict[str, Counts] = defaultdict(Counts)
        total = Counts()
        for row in self.rows:
            for counts in (kinds[row.record.kind or "other"], total):
                counts.checked += row.ran
                counts.not_run += not row.ran
        for record in self.unbuilt:
            for counts in (kinds[record.kind or "other"], total):
                counts.unbuilt += 1
        listed = sorted(kinds.items(), key=lambda item: -item[1].types)
        return [*listed, ("all", total)] if listed[1:] else listed

    def blockers(self) -> list[Operator]:
        return _ranked((row.name, dict.fromkeys(row.record.blocked_by, 0)) for row in self.rows)

    def fallbacks(self) -> list[Operator]:
        return _ranked((row.name, row.record.fallbacks) for row in self.rows)

    def faults(self, cell: Check) -> list[KnownFault]:
        ids = {finding.known for finding in cell.findings}
        return [fault for fault in self.case.known if fault.id in ids]

    def reasons(self) -> dict[str, int]:
        """Return a number for each reason that a cell was not compared in full. Most are shared."""
        cells = (cell for row in self.rows for cell in row.cells.values())
        texts = dict.fromkeys(filter(None, map(reason, cells)))
        return {text: number for number, text in enumerate(texts)}


def reason(cell: Check) -> str:
    if is_partial(cell) and not cell.allowed:
        return f"Passed, but only partly compared. {cell.detail}"
    if cell.label == Status.PASSED or cell.status in WRONG:
        return ""
    return f"{cell.label.capitalize()}. {cell.detail}"


def sweeps(cases: list[CaseResult]) -> list[SweepReport]:
    """Return a run's sweeps. The parts of a divided case make one, which gets a page of its own."""
    found = [case for case in joined(cases) if case.architectures]
    names = distinct(re.sub(r"[^\w.+@-]", "@", case.id) for case in found)
    return [
        SweepReport(case, f"sweeps/{name}.html") for case, name in zip(found, names, strict=True)
    ]


def _ranked(rows: Iterable[tuple[str, dict[str, int]]]) -> list[Operator]:
    """Return the operators, first the one that the most rows have."""
    operators: dict[str, Operator] = {}
    for model_type, calls in sorted(rows, key=lambda row: row[0]):
        for name, count in calls.items():
            operator = operators.setdefault(name, Operator(name))
            operator.types.append(model_type)
            operator.calls += count
    return sorted(operators.values(), key=lambda item: (-len(item.types), -item.calls, item.name))
