"""From trials to an outcome: the record behind bisect.json."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field, replace
from typing import Literal

from kit.errors import KitError
from kit.host.blame.histories import Repository
from kit.host.blame.search import END_RUNS, PAIR, Boundary, FlakyError, Mix, Verdict, search, steady
from kit.host.blame.symptoms import Symptom, WrongCheck, checks_in
from kit.host.blame.trials import Trial, Trials, UnrepeatableError, UntimedError
from kit.host.planning.options import rerun_command
from kit.host.stacks import Overrides
from kit.host.stacks.credentials import without_credentials
from kit.machine import describe_machine
from kit.results import FORMAT, MATCHES_PINNED, Check, Location
from kit.secrets import hide_named
from kit.textfiles import write_atomically
from kit.wording.text import listing

Outcome = Literal["found", "flaky", "not-reproduced", "inconclusive"]
# Of each of the last two environments. A failure by chance splits them so once in 1,024 at most.
_RUNS_AGAINST_CHANCE = 5


@dataclass
class Culprit:
    package: str
    good: str | None  # None stands for absent
    bad: str | None
    source: str | None = None  # the bad commit's subject, or the bad candidate's place
    untested: list[str] = field(default_factory=list)  # between the two
    dragged: dict[str, list[str | None]] = field(default_factory=dict)  # from, to
    moves_with: str | None = None  # the culprit from which no trial could part it


@dataclass
class Bisection:
    format: int = FORMAT
    outcome: Outcome = "inconclusive"
    sentence: str = ""
    case: str = ""
    check: str | None = None  # a check's name, "crash" or "speed"
    architecture: str | None = None  # the row of a sweep in which that check got worse
    culprits: list[Culprit] = field(default_factory=list)
    suspects: list[Culprit] = field(default_factory=list)  # how far an inconclusive search got
    symptom: str = ""
    failure: Check | None = None
    location: Location | None = None
    held: dict[str, str | None] = field(default_factory=dict)  # moved too, in the last two trials
    reproduce: list[str] = field(default_factory=list)  # the good and the bad command
    environment: dict[str, str] = field(default_factory=dict)
    command: str = ""
    runs: int = 0
    trials: list[Trial] = field(default_factory=list)

    @property
    def names_a_package(self) -> bool:
        return bool(self.culprits or self.suspects)

    @property
    def exit_code(self) -> int:
        return 0 if self.outcome == "found" else 3


def conclude(trials: Trials, case_id: str, check: str | None) -> Bisection:
    result = Bisection(case=case_id, command=trials.lab.subject.command)
    try:
        result.outcome, result.sentence = _search(trials, check, result)
    except FlakyError as error:
        result.outcome = "flaky"
        result.sentence = (
            f"Runs of one environment disagree ({changes_text(error.mix)}), so nothing is blamed."
        )
    except UnrepeatableError as error:
        result.outcome, result.sentence = "flaky", f"Nothing is blamed. {error}"
    except UntimedError as error:
        result.outcome, result.sentence = "flaky", f"An end did not finish every time. {error}"
    result.trials, result.runs = list(trials.record.values()), trials.lab.runs
    return result


def _search(trials: Trials, check: str | None, result: Bisection) -> tuple[Outcome, str]:
    moves = trials.lab.moves()
    if not moves:
        return "not-reproduced", "The two sides hold the same packages."
    symptom = trials.find_symptom(check)
    good, bad = steady(trials, [{}, moves], END_RUNS)
    good_end, bad_end = trials.trial({}).detail, trials.trial(moves).detail
    if symptom is None:
        what = f"no worse in {check}" if check else "no worse"
        return "not-reproduced", f"The bad end is {what}. Good: {good_end} Bad: {bad_end}"
    result.check, result.symptom = symptom.name, bad_end
    result.architecture = symptom.row if isinstance(symptom, WrongCheck) else None
    if (good, bad) != (Verdict.GOOD, Verdict.BAD):
        return "inconclusive", f"The good end fails in another way. {good_end}"
    boundaries = search(trials, moves)
    if trials.lab.subject.is_script or trials.ends_vary():
        for boundary in (boundary for boundary in boundaries if boundary.confirmed):
            steady(trials, [boundary.good_mix, boundary.bad_mix], _RUNS_AGAINST_CHANCE)
    culprits = [culprit for boundary in boundaries for culprit in _culprits(trials, boundary)]
    names = listing(map(_move, culprits), 4)
    if not all(boundary.confirmed for boundary in boundaries):
        result.suspects = culprits
        return "inconclusive", f"It takes {names}; every smaller mix fails in another way."
    _add_evidence(result, trials, symptom, boundaries[0])
    # A release that cannot be installed is as good as absent. Any other may hide the fault.
    commits = isinstance(trials.lab.history, Repository)
    gaps = [why for boundary in boundaries for why in boundary.untested.values()]
    if any(commits or why is not Verdict.NOT_INSTALLED for why in gaps):
        result.suspects = culprits
        return "inconclusive", f"It came with {names}; what lies between could not be judged."
    result.culprits = culprits
    effect = {"crash": "crash", "speed": "slower"}.get(symptom.name, f"fail {symptom.name}")
    verb = "makes" if len(culprits) == 1 else "together make"
    row = f" for {result.architecture}" if result.architecture else ""
    if symptom.name == MATCHES_PINNED:  # a difference has no side
        verb, effect = f"{verb.replace('make', 'change')} what", "computes"
    sentence = f"{names} {verb} {result.case} {effect}{row}."
    if any(culprit.moves_with for culprit in culprits):
        sentence += " They only move together, so the cause may be in any of them."
    return "found", sentence


def _culprits(trials: Trials, boundary: Boundary) -> list[Culprit]:
    history, package = trials.lab.history, boundary.package
    followed = history and history.package == package and boundary.bad
    source = history.describe(boundary.bad or "") if history and followed else None
    # torch and torch_xla cannot be told apart, so both are named.
    pair = PAIR if package in PAIR else ()
    tied = {n: move for n, move in boundary.dragged.items() if n in pair} | boundary.partners
    partners = [Culprit(name, *move, moves_with=package) for name, move in tied.items()]
    dragged = {name: list(move) for name, move in boundary.dragged.items() if name not in pair}
    good, bad = boundary.good, boundary.bad
    # A build of one's own goes by its version, where that tells the two apart.
    (old, _, _), (new, _, origin) = ((label or "").partition(" from ") for label in (good, bad))
    if old != new:
        good, bad, source = old or None, new or None, source or origin or None
    return [Culprit(package, good, bad, source, list(boundary.untested), dragged), *partners]


def _add_evidence(result: Bisection, trials: Trials, symptom: Symptom, boundary: Boundary) -> None:
    lab = trials.lab
    python = lab.ends.good.request.python
    good, bad = lab.environment(boundary.good_mix), lab.environment(boundary.bad_mix)
    assert not isinstance(good, KitError) and not isinstance(bad, KitError)
    for name, packages in (("good", good), ("bad", bad)):
        file = lab.folder / f"{name}.txt"
        lines = (without_credentials(line).replace("===", "==") for line in lab.pins(packages))
        write_atomically(file, (f"{line}\n" for line in lines))
        settings = lab.subject.with_pins(file, python).settings
        if symptom.name == MATCHES_PINNED and name == "bad":
            settings = lab.subject.with_pins(
                lab.folder / "good.txt", python, Overrides((), file)
            ).settings
        shown = replace(settings, parameters=hide_named(settings.parameters))
        result.reproduce.append(rerun_command(lab.subject.selection, shown))
    ran = trials.ran(bad)
    result.symptom = trials.trial(boundary.bad_mix).detail
    result.failure = checks_in(ran.case, result.architecture).get(symptom.name)
    result.location = ran.case.location
    if result.location and result.location.reproducer:
        script = (ran.folder / result.location.reproducer).as_posix()
        result.location = replace(result.location, reproducer=script)
    result.held = dict(boundary.context)
    leading = ("torch", "torch-xla", "transformers", "diffusers", "accelerate")
    result.environment = {
        "python": ran.case.python or "",
        **{name: ran.case.packages[name] for name in leading if name in ran.case.packages},
        "device": ", ".join(filter(None, map(ran.case.device.get, ("name", "hardware")))),
        "system": describe_machine()["system"],
        "parameters": shlex.join(
            f"{k}={v}" for k, v in ran.case.parameters.items() if v is not None
        ),
    }


def short(version: str | None) -> str:
    """A commit by its first digits, and a build of one's own without its folder and long hash."""
    if version is None:
        return "absent"
    is_commit = len(version) in (40, 64) and all(digit in "0123456789abcdef" for digit in version)
    place, mark, digest = version.partition("#sha256=")
    place = re.sub(r" from file:.*/", " from ", place)
    return version[:12] if is_commit else f"{place}{mark}{digest[:8]}"


def changes_text(changes: Mix, most: int = 4) -> str:
    moved = [f"{name} {short(version)}" for name, version in changes.items()]
    return listing(moved, most) or "the good end"


def _move(culprit: Culprit) -> str:
    return f"{culprit.package} {short(culprit.good)} → {short(culprit.bad)}"
