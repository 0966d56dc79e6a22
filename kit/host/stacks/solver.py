"""Asks uv for a resolution, and remembers the answer so that a built stack needs no index."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from kit.errors import InputError
from kit.host.stacks import cache
from kit.host.stacks.credentials import without_credentials
from kit.host.stacks.direct import identify
from kit.host.stacks.interpreters import satisfies
from kit.host.stacks.model import Interpreter, Package, Progress
from kit.host.stacks.pins import Pin, parse_pin
from kit.host.stacks.settings import Settings, stamp
from kit.host.stacks.tools import ToolError, compile_pins


class ConflictError(InputError):
    """No set of versions meets the requirements."""


@dataclass(frozen=True)
class Question:
    requirements: list[Pin]  # uv favours the earlier ones
    constraints: list[Pin] = field(default_factory=list)
    preferences: dict[str, str] = field(default_factory=dict)
    upgrade: tuple[str, ...] = ()
    floating: bool = False  # the answer may change as the index does


@dataclass
class Solver:
    python: Interpreter
    settings: Settings
    progress: Progress
    always: list[Pin] = field(default_factory=list)  # constraints that no override outranks
    excluded: Sequence[str] = ()
    prereleases: bool = False
    _direct: dict[str, Package] = field(default_factory=dict)

    def package(self, pin: Pin) -> Package:
        """What a pin with a URL stands for. A branch is looked up once."""
        if pin.url not in self._direct:
            found = identify(pin, self.python, self.settings, self.progress)
            self._direct[pin.url or ""] = self._direct[found.url or ""] = found
        return self._direct[pin.url or ""]

    def named(self, pin: Pin) -> Pin:
        return pin if pin.name else replace(pin, name=self.package(pin).name)

    def spare_vendor(self, pin: Pin, upgraded: bool = False) -> None:
        """Refuses a pin that would replace one of the vendor's packages."""
        has = self.python.packages.get(pin.name, "")
        if pin.name in self.excluded and (upgraded or pin.url or not satisfies(has, pin.specifier)):
            raise InputError(
                f"{pin.where}: {pin.name} {has} is the vendor's, and is never replaced.",
                "Name another of the vendor's interpreters with --python.",
            )

    def solve(self, question: Question) -> dict[str, Package]:
        direct = {pin.name: self.package(pin) for pin in question.requirements if pin.url}
        wanted = [
            replace(pin, url=self.package(pin).url) if pin.url else pin
            for pin in question.requirements
        ]
        files = {
            "wanted.in": list(dict.fromkeys(map(str, wanted))),
            "constraints.txt": sorted(
                {pin.name + pin.specifier for pin in question.constraints + self.always}
            ),
            "excluded.txt": sorted(self.excluded),
            "pins.txt": self._preferences(question),
        }
        answer = self._answer(files, question, direct)
        packages = {}
        for line, wheel_stamp in answer.items():
            pin = parse_pin(line, "the resolution")
            packages[pin.name] = (
                self.package(pin)
                if pin.url
                else Package(pin.name, pin.version or "", stamp=wheel_stamp)
            )
        return dict(sorted((packages | direct).items()))

    def _preferences(self, question: Question) -> list[str]:
        """Told to prefer 2.13.0, uv passes over 2.13.0+cpu, which pip would take."""
        exact = {pin.name for pin in question.requirements + question.constraints if pin.version}
        local = {line.partition("+")[0]: line for line in self._stamps() if "+" in line}
        lines = [
            f"{name}=={pin}" for name, pin in question.preferences.items() if name not in exact
        ]
        return sorted(local.get(line, line) for line in lines)

    def _answer(
        self, files: dict[str, list[str]], question: Question, direct: dict[str, Package]
    ) -> dict[str, str]:
        identities = sorted(package.identity for package in direct.values())
        key = cache.key_of(files, identities, self.python.markers, self.prereleases)
        memory = cache.cache_dir() / "resolutions" / f"{key}.json"
        sources = cache.key_of(self.settings.fingerprint())
        remembered = {} if question.upgrade else cache.read_json(memory)
        if sources in remembered and not question.floating:
            return remembered[sources]
        try:
            pins = self._compile(files, question.upgrade)
        except ToolError as error:
            cut_off = error.unreachable or (self.settings.offline and not self.settings.no_index)
            if cut_off and remembered:
                self.progress("The package index is out of reach: using the last resolution")
                return remembered.get(sources) or [*remembered.values()][-1]
            if error.no_solution and not cut_off:
                raise ConflictError(
                    re.sub(r"^.*?No solution found[^:]*:\s*(cause:)?\s*", "", error.output),
                    "Change or drop one of these requirements.",
                ) from None
            raise
        stamps = self._stamps()
        answer = {str(pin): stamps.get(str(pin), "") for pin in pins if pin.name not in direct}
        if not question.upgrade and all(line == without_credentials(line) for line in answer):
            remembered.pop(sources, None)
            with suppress(OSError):  # only time is lost
                cache.write_json(memory, remembered | {sources: answer})
        return answer

    def _compile(self, files: dict[str, list[str]], upgrade: Sequence[str]) -> list[Pin]:
        self.progress("Resolving packages")
        options = ["--python", str(self.python.executable)]
        options += [f"--upgrade-package={name}" for name in upgrade]
        options += ["--prerelease=allow"] * self.prereleases
        return compile_pins(files, options, self.settings, "resolve the packages", self.progress)

    def _stamps(self) -> dict[str, str]:
        stamps: dict[str, str] = {}
        for file in self.settings.wheel_files():
            with suppress(InvalidWheelFilename):
                name, version, _, _ = parse_wheel_filename(file.name)
                stamps[f"{name}=={version}"] = stamps.get(f"{name}=={version}", "") + stamp(file)
        return stamps
