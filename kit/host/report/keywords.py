"""What a page's filter searches: what was recorded, and none of the page's own labels."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from kit.host.report import cases, coverage
from kit.host.report.sweep import WRONG, SweepReport, SweepRow
from kit.results import CaseResult, Check, Finding
from kit.wording.margin import margin
from kit.wording.text import printable


def case_words(case: CaseResult) -> str:
    texts = [case.id, cases.origin(case), case.status, case.reason, case.crash, case.rerun]
    texts += [*case.workarounds, *case.warnings, *coverage.caveats(case), *cases.moves(case)]
    texts += [*cases.diagnosis(case), *cases.allowed_findings(case)]
    texts += [text for fault in case.known for text in (fault.id, fault.title, fault.cause)]
    checks = (check for check in case.checks if check.applicable)
    return _once_each([*texts, *(text for check in checks for text in _of_check(check))])


def row_words(row: SweepRow, sweep: SweepReport) -> str:
    """Return the words that find a sweep's row.

    A check's name finds the rows in which it is wrong, since every row has every check.
    """
    record = row.record
    texts: list[str | None] = [row.name, row.status, record.kind, *record.classes]
    texts += [row.outcome] * sweep.of_operators
    texts += [*record.blocked_by, *record.fallbacks]
    for cell in row.cells.values():
        if cell.status in WRONG:
            texts += [*_of_check(cell), *(fault.title for fault in sweep.faults(cell))]
    return _once_each(texts)


def _of_check(check: Check) -> Iterator[str | None]:
    yield check.name
    items: list[Check | Finding] = [check, *check.findings]
    for item in items:
        yield from (item.where, item.detail)
    yield from (finding.exception for finding in check.findings)
    if check.status in WRONG:
        shown = margin(check)
        yield from (shown.measured, shown.limit, *re.findall(r"\S+\u00d7", shown.words))


def _once_each(texts: Iterable[str | None]) -> str:
    """Join the texts' words, each once: the filter looks for one word at a time."""
    return " ".join(dict.fromkeys(printable(" ".join(filter(None, texts))).split()))
