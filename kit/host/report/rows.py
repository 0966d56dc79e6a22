"""The rows of a sweep: their cells, and how to run some of them alone."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace

from kit.results import NOT_COMPARED, Architecture, CaseResult, Check, Finding, Status, worst

BUILT, RUNS = "built", "runs"  # the checks that the kit could make a model, and the device run it
# The parameters that choose the rows: architectures, operators, and a share of either.
TYPES, NAMES, PART = "types", "names", "part"


def selector(case: CaseResult) -> str:
    """Return the parameter that names a sweep's rows."""
    return NAMES if NAMES in case.parameters and TYPES not in case.parameters else TYPES


def cells(row: Architecture) -> dict[str, Check]:
    """Return a row's checks by name, with `built`, which the row holds as a field."""
    built = Check(BUILT, Status.PASSED)
    if row.unbuilt:
        finding = Finding(f"{row.model_type}: the model", exception=row.unbuilt)
        built = Check(BUILT, Status.ERROR, detail=row.unbuilt, findings=[finding])
    return {BUILT: built} | {cell.name: cell for cell in row.checks}


def is_partial(check: Check) -> bool:
    """Return whether it passed on only some of the comparisons that apply."""
    return check.status is Status.PASSED and (check.evidence.get(NOT_COMPARED) or 0) > 0


def united(checks: Iterable[Check]) -> list[Check]:
    """Return one check of each name: the worst, with the findings of all."""
    by_name: dict[str, list[Check]] = {}
    for check in checks:
        by_name.setdefault(check.name, []).append(check)
    found = []
    for alike in by_name.values():
        status = worst(check.status for check in alike)
        # A part that could not judge it says more than one to which it does not apply.
        first = max((c for c in alike if c.status is status), key=lambda check: check.applicable)
        found.append(replace(first, findings=[f for check in alike for f in check.findings]))
    return found


def alone(case: CaseResult, rows: Iterable[str]) -> str:
    """Return a case's rerun command, for these rows only."""
    return with_parameters(case.rerun, {PART: None, selector(case): ",".join(rows)})


def with_parameters(rerun: str, values: Mapping[str, str | None]) -> str:
    """Return the command with these in place of its own. None leaves one out."""
    try:
        words = shlex.split(rerun)
    except ValueError:  # a stored run may hold anything
        return ""
    end = words.index("--") if "--" in words else len(words)
    kept: list[str] = []
    for word in words[:end]:
        if kept[-1:] == ["-p"] and word.partition("=")[0] in values:
            kept.pop()
        else:
            kept.append(word)
    added = [word for name, text in values.items() if text for word in ("-p", f"{name}={text}")]
    return shlex.join([*kept, *added, *words[end:]]) if words else ""
