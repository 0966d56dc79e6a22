"""Join several results of one check: a row's models as its cell, and cells as a column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kit.checks.judge import not_applicable
from kit.checks.replay.parity import some
from kit.results import (
    COMPARED,
    NOT_COMPARED,
    Architecture,
    Check,
    Finding,
    Status,
    share_of_limit,
    worst,
)  # fmt: skip
from kit.wording.text import plural
from kit.workloads.sweep.messages import BUILT, RUNS


def joined(name: str, parts: Sequence[Check]) -> Check:
    """Return the part with least room, with the findings of all."""
    status = worst(part.status for part in parts)
    deciding = max(
        (part for part in parts if part.status is status),
        key=lambda c: (
            c.applicable,
            c.limit is not None and share_of_limit(Finding("", c.measured, c.limit)),
        ),
    )
    # An error without a finding must not vanish behind another part's known fault.
    findings = [
        finding
        for part in parts
        if part.status in (Status.FAILED, Status.ERROR)
        for finding in part.findings or [Finding(part.where, exception=part.detail)]
    ]
    return replace(deciding, findings=findings)


def column(name: str, rows: Sequence[Architecture], noun: str) -> Check:
    cells = {row.model_type: c for row in rows for c in row.checks if c.name == name}
    if not cells:
        runs = [c for row in rows for c in row.checks if c.name == RUNS and (c or not c.applicable)]
        if rows and len(runs) == len(rows):
            return not_applicable(name, f"None of these {noun}s has it.")
        return Check(name, Status.SKIPPED, detail=f"No {noun} got as far.")
    check = joined(name, [*cells.values()])

    def having(*statuses: Status) -> list[str]:
        return [t for t, cell in cells.items() if cell.status in statuses and cell.applicable]

    passed, wrong = having(Status.PASSED), having(Status.FAILED, Status.ERROR)
    partly = [t for t in passed if cells[t].evidence.get(NOT_COMPARED)] + having(Status.SKIPPED)
    if len(rows) > 1 and (passed or wrong):
        counts = [f"It holds for {plural(len(passed), noun)}."]
        counts += [f"It does not for {some(wrong)}. {check.detail}"] if wrong else []
        counts += [f"Not compared, or only in part: {some(partly)}."] if partly else []
        check.detail = " ".join(counts)
    check.evidence = {COMPARED: len(passed) + len(wrong), NOT_COMPARED: len(partly)}
    return check


def built(rows: Sequence[Architecture], named: Sequence[str], noun: str) -> Check:
    """Return the check `built`. An unbuilt row says nothing of the device, and is no pass."""
    unbuilt = {row.model_type: row.unbuilt for row in rows if row.unbuilt}
    detail = f"The kit built {len(rows) - len(unbuilt)} of {plural(len(rows), noun)}."
    findings = [
        Finding(f"{t}: building", exception=why) for t, why in unbuilt.items() if t in named
    ]
    if findings:
        detail = f"The kit could not build {findings[0].exception}"
        return Check(BUILT, Status.ERROR, where=findings[0].where, detail=detail, findings=findings)
    if unbuilt:
        return Check(BUILT, Status.SKIPPED, detail=f"{detail} Not checked: {some(unbuilt)}.")
    return Check(BUILT, Status.PASSED if rows else Status.SKIPPED, detail=detail)
