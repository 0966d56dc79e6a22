"""How the rows of one sweep differ between two runs."""

from __future__ import annotations

from collections.abc import Iterator

from kit.host.blame.changes import Change, Kind, check_changes, fallback_changes
from kit.host.blame.faults import FALLBACKS, crash
from kit.host.report.rows import BUILT, PART, RUNS, cells, selector
from kit.results import MEASURED, Architecture, CaseResult, Status
from kit.wording.text import listing

Found = Iterator[tuple[Kind, str, str]]  # with the subject and the text
_OPERATORS = "operators"


def row_changes(old: CaseResult | None, new: CaseResult) -> list[Change]:
    """Rows that changed in the same way share a line."""
    before = {row.model_type: row for row in old.architectures} if old else {}
    now = {row.model_type: row for row in new.architectures}
    rows: dict[tuple[Kind, str, str], list[str]] = {}
    for name in sorted(before | now):
        if name in now:
            found = [*_row(before.get(name), now[name])]
            if before and name not in before:
                found.append((Kind.NOTE, BUILT, "Has no baseline: it is new, or was not selected."))
        else:
            found = [_missing(before[name], old or new, new)]
        for change in found:
            rows.setdefault(change, []).append(name)
    return [
        Change(kind, new.id, subject, f"{listing(types, 5)}: {text}", types)
        for (kind, subject, text), types in rows.items()
    ]


def _missing(row: Architecture, old: CaseResult, new: CaseResult) -> tuple[Kind, str, str]:
    if crash(new) is not None or new.status is Status.SKIPPED:  # the case's own line judges that
        return Kind.NOTE, BUILT, "The new run did not get this far."
    earlier, types = (case.parameters.get(selector(new)) for case in (old, new))
    named = types in (None, earlier) or row.model_type in str(types).split(",")
    # One type more or less in a release moves the others between the parts.
    if new.parameters.get(PART) or not named:
        return Kind.NOTE, BUILT, "Not selected in the new run."
    return Kind.NOTE if row.unbuilt else Kind.WORSE, BUILT, "Missing from the new run."


def _row(old: Architecture | None, new: Architecture) -> Found:
    if new.unbuilt:
        if old and not old.unbuilt:
            yield Kind.WORSE, BUILT, f"No longer builds: {new.unbuilt}"
        elif old is None:
            yield Kind.NOTE, BUILT, "Not built by the kit."
        return
    if old and old.unbuilt:
        yield Kind.BETTER, BUILT, "Builds again."
    before, now = cells(old) if old and not old.unbuilt else {}, cells(new)
    # A sweep surveys operators only where the step is wrong, so a mended row loses that cell.
    if _OPERATORS in now and not now[_OPERATORS].applicable:
        before.pop(_OPERATORS, None)
    validated = any(cell.status in MEASURED for cell in before.values())
    found = [
        (kind, name, text)
        for name in now | before
        for kind, text in check_changes(before.get(name), now.get(name), validated)
    ]
    # Where a row has stopped running, the cells that it lost are no further news.
    stopped = any((kind, name) == (Kind.WORSE, RUNS) for kind, name, _ in found)
    left = {name for name, cell in now.items() if cell.status is not Status.SKIPPED}
    yield from (change for change in found if not stopped or change[1] in left)
    if old and _ran(old) and _ran(new):
        for kind, text in fallback_changes(old.fallbacks, new.fallbacks):
            yield kind, FALLBACKS, text


def _ran(row: Architecture) -> bool:
    """One that stopped early has not met all its operators."""
    return any(cell.name == RUNS and cell.status is Status.PASSED for cell in row.checks)
