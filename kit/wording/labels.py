"""Sort, count and group a case's checks by their labels: passed, off, does not apply and so on."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from kit.results import ALLOWED, DOES_NOT_APPLY, NOT_JUDGED, OFF, CaseResult, Check, Status, worst
from kit.wording.margin import measurement
from kit.wording.text import listing, plural

_WRONG = (Status.FAILED, Status.ERROR, Status.UNVALIDATED, Status.KNOWN)
_ORDER = [*map(str, _WRONG), Status.PASSED.value, ALLOWED, NOT_JUDGED, OFF, DOES_NOT_APPLY]


def applying(checks: list[Check]) -> list[Check]:
    """Return all but those that do not apply: the wrong first, the unmeasured last."""
    kept = (check for check in checks if check.label != DOES_NOT_APPLY)
    return sorted(kept, key=lambda check: _ORDER.index(check.label))


def tally(checks: list[Check], verb: str = "") -> str:
    """Count a passed case's checks: `8 checks, 1 allowed, 1 not judged, 2 off, 3 do not apply`."""
    others = [check for check in checks if check.label != Status.PASSED]
    passed = plural(len(checks) - len(others), "check") + verb
    return ", ".join(filter(None, [passed, label_counts(others)]))


def label_counts(checks: list[Check]) -> str:
    """Count any case's checks: `1 failed, 16 passed, 2 off, 23 do not apply`."""
    counts = Counter(check.label for check in checks)
    plurals = {DOES_NOT_APPLY: "do not apply", Status.ERROR.value: "errors"}
    return ", ".join(
        f"{count} {plurals.get(label, label) if count > 1 else label}"
        for label in _ORDER
        if (count := counts[label])
    )


def names_by_reason(checks: list[Check], label: str = DOES_NOT_APPLY) -> dict[str, list[str]]:
    """Group the names of the checks that have this label by their reason."""
    names = defaultdict(list)
    for check in checks:
        if check.label == label:
            names[check.detail].append(check.name)
    return dict(names)


def reason_lines(checks: list[Check], label: str) -> list[str]:
    """Return `padding and packing: REASON` for each reason that checks have this label."""
    groups = names_by_reason(checks, label).items()
    return [f"{listing(names)}: {reason}".removesuffix(": ") for reason, names in groups]


def verdict_of(case: CaseResult) -> tuple[Status, str]:
    """Return the status and reason of a case that no notebook ran."""
    status = worst(check.status for check in case.checks)
    if case.crash and status is not Status.FAILED:
        return Status.ERROR, case.crash
    if status is Status.PASSED:
        return status, f"{tally(case.checks, ' passed')}."
    if status is Status.SKIPPED or not case.checks:
        return Status.UNVALIDATED, "No check was judged."
    first, *others = (check for check in case.checks if check.status is status)
    also = f" (also {', '.join(check.name for check in others)})" if others else ""
    has_number = first.measured is not None and math.isfinite(first.measured)
    said = measurement(first) if has_number else first.detail.rstrip(".")
    return status, f"{first.name}: {said}{also}."
