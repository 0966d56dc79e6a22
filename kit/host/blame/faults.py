"""What makes two failures the same one."""

from __future__ import annotations

import math
import re

from kit.host.report.rows import cells
from kit.results import COMPARED, NOT_COMPARED, CaseResult, Check, Finding, Status

WRONG = (Status.FAILED, Status.ERROR, Status.KNOWN)
CLEARLY_LARGER = 1.5
FALLBACKS, OPERATORS = "fallbacks", "operators"

Place = tuple[str, str]  # where, and the exception if there was one

_VARYING = re.compile(r"(?:/[^\s/'\"():,]+){2,}|\b0x[0-9a-f]+|\b\d[\w.+-]*")


def gist(message: str) -> str:
    """Without the paths, addresses and numbers that differ from one run to the next."""
    return _VARYING.sub("#", " ".join(message.split()))[:200]


def crash(case: CaseResult) -> str | None:
    """Why the case did not complete. An error that no check accounts for is such a reason too."""
    unaccounted = case.status is Status.ERROR and all(
        c.status is not case.status for c in case.checks
    )
    return case.crash or (case.reason if unaccounted else None)


def spared_operators(case: CaseResult) -> bool:
    """In float32 a compiling device checks operators only after a step has gone wrong."""
    is_off = any(check.name == OPERATORS and not check.applicable for check in case.checks)
    return is_off and case.parameters.get(OPERATORS) is None and crash(case) is None


def places(check: Check | None) -> dict[Place, float]:
    """Each place at which the check is wrong, with the error's size. Unmeasured is infinite."""
    if check is None or check.status not in WRONG:
        return {}
    cause = check.detail if check.status is Status.ERROR else None
    sizes: dict[Place, float] = {}
    for finding in check.findings or [Finding(check.where, check.measured, exception=cause)]:
        place = finding.where, gist(finding.exception or "")
        size = math.inf if finding.measured is None else abs(finding.measured)
        sizes[place] = max(size, sizes.get(place, 0))
    return sizes


def grown(old: dict[Place, float], new: dict[Place, float]) -> list[Place]:
    return [
        place
        for place, size in new.items()
        if place in old and size > old[place] and size >= CLEARLY_LARGER * old[place]
    ]


def compares_less(old: Check, new: Check) -> bool:
    """Fewer comparisons alone may mean that fewer apply."""
    made, missed = (
        (new.evidence.get(key) or 0) - (old.evidence.get(key) or 0)
        for key in (COMPARED, NOT_COMPARED)
    )
    return made < 0 < missed


def checks_of(case: CaseResult) -> dict[str, Check]:
    return {check.name: check for check in case.checks}


def columns(*cases: CaseResult | None) -> set[str]:
    """The checks that only sum up a sweep's rows."""
    rows = (row for case in cases if case for row in case.architectures)
    return {name for row in rows for name in cells(row)}
