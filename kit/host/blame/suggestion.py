"""The `kit bisect` command that a comparison suggests. It is one that can find something."""

from __future__ import annotations

import json
import shlex

from kit.host.blame.changes import Change, Kind
from kit.host.blame.faults import checks_of, crash
from kit.host.blame.recorded import Recorded
from kit.host.blame.search import Verdict
from kit.host.blame.symptoms import SPEED, WrongCheck, new_failure, new_row_failure
from kit.host.report.divided import joined
from kit.host.report.rows import PART, selector
from kit.results import MATCHES_PINNED, CaseResult, Status


def search_options(found: list[Change], old: CaseResult, new: CaseResult) -> list[str] | None:
    """A search needs what was right and is wrong, not what is new or only less measured."""
    worse = [change for change in found if change.kind is Kind.WORSE]
    for change in worse:
        for name in change.architectures:
            if new_row_failure(old, new, name, change.subject):
                return ["-p", f"{selector(new)}={name}", "--check", change.subject]
    for subject in (change.subject for change in worse if not change.architectures):
        if subject == SPEED or has_two_ends(old, new, None if subject == "case" else subject):
            return [] if subject == "case" else ["--check", subject]
    return None


def is_a_side(side: Recorded, case_id: str) -> bool:
    """Whether its folder names one result of the case, as `--good` and `--bad` must."""
    ids = [case.id for case in joined(side.run.cases)]
    works = [other.partition("@")[0] for other in ids]
    return (ids.count(case_id) or works.count(case_id.partition("@")[0])) == 1


def bisect_command(old: Recorded, new: Recorded, options: list[str]) -> str:
    ends = ["--good", str(old.folder), "--bad", str(new.folder)]
    words = [*new.selection().words(), *ends, *differing_parameters(old, new), *options]
    return shlex.join(["kit", "bisect", *words])


def differing_parameters(old: Recorded, new: Recorded) -> list[str]:
    """A search runs both ends alike, and must be told how: as the failure had it."""
    before, now = old.case.parameters, new.case.parameters
    typed = new.settings().parameters
    words = []
    for name in old.settings().parameters | typed:
        if (value := now.get(name)) != before.get(name) and name not in (selector(new.case), PART):
            default = value if isinstance(value, str) else json.dumps(value)
            words += ["-p", f"{name}={typed.get(name, default)}"]
    return words


def has_two_ends(old: CaseResult, new: CaseResult, check: str | None) -> bool:
    """Whether a search between these results has a good end and a bad one."""
    symptom = new_failure(old, new, check)
    if isinstance(symptom, WrongCheck):
        then = checks_of(old).get(symptom.name)
        if then is None or (then.name == MATCHES_PINNED and then.status is Status.SKIPPED):
            return crash(old) is None and bool(old.checks)  # a search measures the good end afresh
    return symptom is not None and symptom.judge(old)[0] is Verdict.GOOD
