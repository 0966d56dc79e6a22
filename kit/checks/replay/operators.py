"""The check `operators`, and its table."""

from __future__ import annotations

import os
import re
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kit.checks.display import Table
from kit.checks.judge import judge, unjudged
from kit.checks.replay.parity import failing_checks, failing_steps
from kit.devices import Device
from kit.errors import AbsentError
from kit.records import FILES_VARIABLE, write_record
from kit.replay.operators.survey import UNREPEATABLE, Survey, Worst
from kit.replay.parity import Parity
from kit.results import Check, Finding, Operators, Status, WrongOperator
from kit.watcher.evidence import Evidence
from kit.watcher.operators.keeping import SCRIPT, case_folder, keep, keep_private
from kit.watcher.operators.surveying import USUAL_STEP

NAME = "operators"
OFF = AbsentError("It was off. -p operators=true turns it on.", off=True)


def operators(evidence: Evidence, failing: Sequence[str] = ()) -> Check:
    """Hold each operator call of a step against float64, on the inputs that it had.

    `failing` are the step replay's checks that fail, where another run showed that.
    """
    survey = evidence.survey
    # No replay is started for this check, which must also run where a float64 model does not fit.
    if evidence.is_gathered("parity"):
        failing = failing_checks(evidence.parity)
    return judge_survey(survey, failing)


def is_wanted(asked: bool | None, device: Device, parity: Callable[[], Parity]) -> bool:
    """Return whether to judge operators. On a lazy device that takes a long compile."""
    if asked is not None or device.always_checks_operators:
        return asked is not False
    return parity().precision != "float32" or bool(failing_steps(parity()))


def step_to_survey(parity: Parity | None) -> int:
    """Return a step at which the step replay fails, if there is any."""
    failing = failing_steps(parity) if parity else []
    return next((step for step in failing if step >= USUAL_STEP), max(failing, default=USUAL_STEP))


def judge_survey(survey: Survey, failing: Sequence[str] = (), least: float = 0.5) -> Check:
    """Return the check: an error if under the share `least` of the calls are compared."""
    if not survey.calls:
        return Check(NAME, Status.ERROR, detail="No operator of the step ran on the device.")
    places = survey.faults or {f"{w.operator} ({w.dtype})": w for w in survey.rows.values()}
    findings = [
        Finding(place, w.reading.measured, w.reading.limit, dict(w.evidence), detail=_describe(w))
        for place, w in places.items()
    ]
    check = judge(NAME, findings, "")
    if not survey.faults and survey.compared < least * survey.calls:
        check = Check(NAME, Status.ERROR, detail="Too few calls can be judged.")
    found = Operators([_wrong(survey, finding) for finding in check.findings[:5]])
    broken = list(_unjudged(survey))
    if broken and not survey.faults:
        check = unjudged(NAME, broken[0].detail)
    check.findings += broken  # so that no known fault beside them hides them
    if check.status is Status.PASSED and failing:
        found.conclusion = _conclusion(survey, failing)
    if found.wrong or found.conclusion:
        write_record("operators", found)
    sentences = [check.detail, found.conclusion, _coverage(survey), *_left_out(survey)]
    check.detail = " ".join(filter(None, sentences))
    check.evidence = {"calls": survey.calls, "compared": survey.compared}
    return check


def _unjudged(survey: Survey) -> Iterator[Finding]:
    for name, problem in survey.unjudged:
        detail = f"On {name}, the kit's judge raises {problem}"
        yield Finding(name, exception=problem, detail=detail, unjudged=True)
    for name, count in survey.unsteady.items():
        detail = (
            f"{count} call(s) of {name} differ from the kit's reference in the step, and are right "
            "when made alone. Another thread may have changed their tensors, or the device is "
            "unsteady: run it again."
        )
        yield Finding(name, detail=detail, unjudged=True)


def operator_table(evidence: Evidence) -> Table | str:
    """Return each operator's worst call, and all that was not compared, for a cell to show."""
    try:
        survey = evidence.survey
    except AbsentError as reason:
        return str(reason)
    header = ["Operator", "Share of limit", "Type", "Shapes", "Direction", "Module", "Calls"]
    rows = [
        [
            worst.operator, _percent(worst.reading.share), worst.dtype,
            f"{worst.shapes} {worst.layout}".strip(), worst.caller.direction, worst.caller.module,
            str(worst.calls),
        ]
        for worst in sorted(survey.rows.values(), key=lambda w: (-w.reading.share, w.operator))
    ]  # fmt: skip
    notes = [_coverage(survey), *_left_out(survey)]
    if survey.refused:
        notes.append(f"Refused in another layout: {_counted(survey.refused)}.")
    return Table(header, rows, notes)


def _describe(worst: Worst) -> str:
    caller = ", ".join(filter(None, [worst.caller.direction, worst.caller.module]))
    inputs = f"{worst.layout} inputs " if worst.layout else ""
    sentence = f"{worst.reading.text} The call is on {inputs}{worst.shapes} ({caller})."
    if UNREPEATABLE in worst.evidence:
        return (
            f"{sentence} The same call was right when it was repeated, so the hardware is "
            f"unrepeatable: host {socket.gethostname()}, rank {os.environ.get('RANK', 0)}."
        )
    if re.search("scaled_dot_product.*backward", worst.operator):
        sentence += " Or its forward kernel saved a wrong logsumexp: the two are judged as a pair."
    return sentence


def _coverage(survey: Survey) -> str:
    if not survey.steps:
        return f"{survey.compared:,} of {survey.calls:,} calls of kernels were compared."
    first, last = survey.steps[0], survey.steps[-1]
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    if last - first >= len(set(survey.steps)):  # a script's phases
        steps = f"steps {', '.join(map(str, survey.steps))}"
    if len(survey.steps) > 8:
        steps = f"{len(survey.steps):,} steps from {first:,} to {last:,}"
    sampled = (
        f" To stay within the budget, {survey.sampled:,} of those were judged on samples, and "
        f"{survey.passed_over:,} further calls, which repeat them or only view, were passed over."
    )
    return (
        f"{survey.compared:,} of {survey.calls:,} calls of {steps} were compared, "
        f"and {survey.repeats:,} repeats in other layouts."
    ) + sampled * bool(survey.sampled or survey.passed_over)


def _left_out(survey: Survey) -> list[str]:
    by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for (operator, reason), count in survey.not_compared.items():
        by_reason[reason][operator] = count
    reasons = [f"Not compared: {_counted(names)}. {why}" for why, names in by_reason.items()]
    if survey.unjudged:
        names = sorted({operator for operator, _ in survey.unjudged})
        reasons.append(f"Not judged, as the kit raises: {', '.join(names)}.")
    return reasons + sorted(survey.notes)


def _counted(calls: Counter[str]) -> str:
    return ", ".join(f"{operator} ({count})" for operator, count in sorted(calls.items()))


def _conclusion(survey: Survey, failing: Sequence[str]) -> str:
    unseen = sorted({operator for operator, _ in survey.not_compared})
    others = f", or in one that was not compared: {', '.join(unseen)}" if unseen else ""
    return (
        f"The step replay fails ({', '.join(failing)}) and every operator passes: the fault lies "
        f"in fusion or above the operators{others}."
    )


def _wrong(survey: Survey, finding: Finding) -> WrongOperator:
    wrong = WrongOperator(finding.where, f"{finding.where} is wrong. {finding.detail}")
    shown = survey.reproducers.get(finding.where, "")
    if isinstance(shown, str):
        wrong.detail = f"{wrong.detail} {shown}".strip()
        return wrong
    root = case_folder()
    folder = Path("operators", re.sub(r"[^\w.]+", "-", finding.where).strip("-"))
    wrong.reproducer = (folder / SCRIPT).as_posix()
    if shown.is_made_up:
        keep(shown.files, root / folder)
        wrong.issue = shown.issue
    else:  # the text for the tracker quotes the script, and so its numbers
        files = shown.files | {"issue.md": shown.issue.encode()}
        where = keep_private(files, root / folder, "Made-up numbers do not show the fault")
        wrong.detail += f" {where}"
    if FILES_VARIABLE not in os.environ:
        finding.detail += f" {root / folder / SCRIPT} shows it without the kit."
    return wrong


def _percent(share: float) -> str:
    return f"{share:,.0%}" if share < 1e4 else "far over"
