"""Builds the environment of each mix, and runs the case in it. A finished run is never repeated."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from kit.errors import InputError, KitError
from kit.host import stacks
from kit.host.blame.histories import History, Repository
from kit.host.blame.recorded import pin_lines
from kit.host.blame.search import PAIR, Mix
from kit.host.blame.sides import Ends
from kit.host.blame.subject import BlamedCase
from kit.host.execution.folder import reads_the_same
from kit.host.execution.observer import RunListener
from kit.host.report import read_run
from kit.host.report.rows import PART
from kit.host.stacks import Overrides
from kit.host.stacks.cache import key_of
from kit.host.stacks.credentials import without_credentials
from kit.host.stacks.interpreters import declared, inspect
from kit.host.stacks.mixing import Mixer, Packages, exact_pin
from kit.host.stacks.model import Package
from kit.host.stacks.pins import Pin
from kit.host.stacks.releases import releases_between
from kit.host.stacks.tools import ToolError, write_lines
from kit.results import CaseResult, MovedPackage


@dataclass(frozen=True)
class Ran:
    case: CaseResult
    folder: Path  # relative to the search's
    kept: bool  # from before an interruption


class Lab:
    """To the search, a version is a label: a release's number, a commit or a candidate."""

    def __init__(
        self, subject: BlamedCase, ends: Ends, folder: Path, private: Path, observer: RunListener
    ) -> None:
        self.subject, self.ends, self.observer = subject, ends, observer
        self.folder, self.private = folder, private
        self.mixer = Mixer(ends.good, ends.bad, observer.preparing)
        self.history: History | None = None
        self.runs = 0
        self.suspects: list[str] = []  # the packages that differ, the likeliest cause first
        self._row = ""  # of a sweep, once the search has narrowed it
        self._labels: dict[str, str] = {}
        self._seen: dict[tuple[str, str], Package] = {}
        self._environments: dict[frozenset[object], Packages | KitError] = {}
        self._resolved: dict[frozenset[object], Packages | KitError] = {}
        self._ran: dict[Path, Ran] = {}

    def follow(self, history: History, labels: Sequence[str | None]) -> None:
        """Takes one package's versions from a history, in which the ends have these labels."""
        self.history = history
        for side, label in zip((self.ends.good, self.ends.bad), labels, strict=True):
            if label and history.package in side.packages:
                self._labels[side.packages[history.package].identity] = label

    def keep_to(self, selector: str, row: str) -> None:
        """From now on, a run is of this row of the sweep alone."""
        settings = self.subject.settings
        parameters = {name: text for name, text in settings.parameters.items() if name != PART}
        parameters[selector] = row
        if parameters != settings.parameters:
            self.subject = replace(self.subject, settings=replace(settings, parameters=parameters))
            self._row = row

    def versions(self, packages: Packages) -> dict[str, str]:
        versions = {}
        for name, item in packages.items():
            plain = f"{item.version} from {item.source}" if item.source else item.version
            versions[name] = self._labels.get(item.identity, plain)
            self._seen[name, versions[name]] = item
        return versions

    def moves(self) -> Mix:
        """From the good end to the bad: those that the user named, and then the others."""
        good, bad = self.versions(self.ends.good.packages), self.versions(self.ends.bad.packages)
        roots = {pin.name for pin in self.mixer.roots}
        names = [n for n in good | bad if good.get(n) != bad.get(n)]
        # A dependency that one side lacks comes and goes with what needs it.
        names = [n for n in names if n in roots or (n in good and n in bad)]
        if all(n in names and n in good and n in bad for n in PAIR):
            names.remove(PAIR[1])
        self.suspects = self._dependents_first(sorted(names))
        self.suspects.sort(key=lambda name: name not in self.ends.named)
        moves = {name: bad.get(name) for name in self.suspects}
        for mix, side in ((moves, self.ends.bad), ({}, self.ends.good)):
            self._environments[frozenset(mix.items())] = side.packages
        return moves

    def between(self, package: str, good: str, bad: str) -> Sequence[str]:
        if self.history and self.history.package == package:
            return self.history.between(good, bad)
        first, last = (self._seen[package, label] for label in (good, bad))
        if first.url and last.url:  # two builds of one's own, which no release lies between
            return []
        return releases_between(self.mixer.solver, package, first.version, last.version)

    def branches(self, package: str, good: str, bad: str) -> Iterable[tuple[str, str]]:
        followed = self.history and self.history.package == package
        return self.history.branches(good, bad) if self.history and followed else ()

    def resolves(self, mix: Mix) -> bool:
        return not isinstance(self._resolve(mix), KitError)

    def environment(self, mix: Mix) -> Packages | KitError:
        """Built, or why it cannot be. Trouble that is not the mix's own stops the search."""
        key: frozenset[object] = frozenset(mix.items())
        if key not in self._environments:
            if isinstance(packages := self._resolve(mix), KitError):
                return packages
            try:
                self._build(packages)
            except KitError as error:
                if self._is_outage(error):
                    raise
                self._environments[key] = error
            else:
                self._environments[key] = packages
                for name, label in mix.items():
                    if label and name in packages and packages[name].url:
                        self._labels[packages[name].identity] = label
        return self._environments[key]

    def run(self, packages: Packages, repeat: int, pinned: bool = False) -> Ran:
        key = key_of(sorted(item.identity for item in packages.values()))[:10]
        row = self._row and f"-{key_of(self._row)[:6]}"
        name = Path("trials", f"{key}{row}{'-pinned' * pinned}-{repeat + 1}")
        if name not in self._ran:
            kept = _finished(self.folder / name)
            self._ran[name] = Ran(kept or self._run(packages, key, name, pinned), name, bool(kept))
            self.runs += 1
        return self._ran[name]

    def pins(self, packages: Packages) -> list[str]:
        return pin_lines(self.mixer.options, packages)

    def _run(self, packages: Packages, key: str, name: Path, pinned: bool) -> CaseResult:
        good = self.ends.good
        requirements, overrides = self._file(key, self.pins(packages)), Overrides()
        if pinned:  # the good end is then the environment before the overrides
            roots, added = self.mixer.roots, sorted(packages.keys() - good.packages.keys())
            overrides = Overrides(tuple(packages[n].requirement for n in added), requirements)
            before = self._file("good", self.pins(good.packages)).absolute().as_uri()
            wanted = [str(pin) for pin in roots if pin.name in good.packages]
            requirements = self._file("wanted", [*wanted, f"-c {before}"])
        shutil.rmtree(self.folder / name, ignore_errors=True)
        subject = self.subject.with_pins(requirements, good.request.python, overrides)
        return subject.on_stack(good.request.stack).run(self.folder / name, self.observer, pinned)

    def _file(self, name: str, lines: list[str]) -> Path:
        """Kept for the trial's rerun command, unless it holds a password."""
        public = lines == list(map(without_credentials, lines))
        path = (self.folder / "pins" if public else self.private) / f"{name}.txt"
        path.parent.mkdir(exist_ok=True)
        write_lines(path.absolute(), lines)
        return path

    def _pin(self, name: str, label: str) -> Pin:
        if (name, label) in self._seen:
            return exact_pin(self._seen[name, label])
        if self.history and self.history.package == name and (pin := self.history.pin(label)):
            return self.mixer.solver.named(pin)
        return Pin(name, f"=={label}")

    def _build(self, packages: Packages) -> stacks.Environment:
        good = self.ends.good
        changed = [item for name, item in packages.items() if good.packages.get(name) != item]
        moved = [MovedPackage(item.name, None, item.version) for item in changed] or good.moved
        resolution = replace(good, packages=packages, moved=moved, options=self.mixer.options)
        return stacks.build(resolution, self.observer.preparing)

    def _is_outage(self, error: KitError) -> bool:
        unreachable = isinstance(error, ToolError) and error.unreachable
        offline = self.mixer.solver.settings.offline
        return (unreachable and not offline) or "No space left" in error.cause

    def _resolve(self, mix: Mix) -> Packages | KitError:
        key: frozenset[object] = frozenset(mix.items())
        if key not in self._resolved:
            try:
                pins = {name: self._pin(name, text) if text else None for name, text in mix.items()}
                self._resolved[key] = self.mixer.mix(pins)
            except KitError as error:
                if self._is_outage(error):
                    raise
                self._resolved[key] = error
        return self._resolved[key]

    def _dependents_first(self, names: list[str]) -> list[str]:
        self._build(self.ends.good.packages)  # an end that cannot be built stops the search
        python = inspect(self._build(self.ends.bad.packages).python)
        users: dict[str, list[str]] = {name: [] for name in [*names, *python.packages]}
        for user in python.packages:
            for pin in declared(python, user):
                users.setdefault(pin.name, []).append(user)
        while True:
            try:
                order = list(TopologicalSorter(users).static_order())
            except CycleError as error:
                user, used, *_ = error.args[1]
                users[used].remove(user)
            else:
                break
        if isinstance(self.history, Repository) and self.history.package in names:
            order.insert(0, self.history.package or "")
        return sorted(names, key=order.index)


def _finished(folder: Path) -> CaseResult | None:
    try:
        run = read_run(folder)
    except InputError:
        return None
    holds = run.cases and not run.interrupted and reads_the_same(folder, run.cases[0].id)
    return run.cases[0] if holds else None
