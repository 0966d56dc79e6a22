"""What a caller asks of a run. The fields mirror the options of `kit run`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kit.errors import InputError
from kit.host.planning.catalog import Device
from kit.host.stacks import EnvironmentRequest, Overrides, Sources, Stack


@dataclass(frozen=True)
class Selection:
    cases: tuple[str, ...] = ()  # selectors, and paths of notebooks
    suites: tuple[str, ...] = ()
    device: str | None = None
    stack: str | None = None
    shard: tuple[int, int] | None = None  # (I, N), counted from 1


@dataclass(frozen=True)
class EnvironmentOptions:
    requirements: Path | None = None
    python: Path | None = None
    overrides: Overrides = field(default_factory=Overrides)
    sources: Sources = field(default_factory=Sources)

    @property
    def replaces_stack(self) -> bool:
        return bool(self.requirements or self.python)

    @property
    def may_bring_plug_ins(self) -> bool:
        return self.replaces_stack or bool(self.overrides.with_requirements)

    def request(
        self, stack: Stack, device: Device | None = None, needs: Iterable[str] = ()
    ) -> EnvironmentRequest:
        return EnvironmentRequest(
            stack=stack,
            requirements=self.requirements,
            python=self.python,
            needs=tuple(sorted({*needs, *(device.needs if device else ())})),
            device_packages=tuple(device.packages if device else ()),
            overrides=self.overrides,
            sources=self.sources,
        )


@dataclass(frozen=True)
class RunOptions:
    parameters: dict[str, str] = field(default_factory=dict)  # as typed; notebooks give the types
    environment: EnvironmentOptions = field(default_factory=EnvironmentOptions)
    jobs: int | None = None
    timeout: float | None = None
    strict: bool = False
    resume: bool = False
    ray_address: str | None = None
    excuse_known: bool = True  # False sees through known entries
    compare_with_pinned: bool = True  # False leaves out matches-pinned and its reference
    command: str = ""  # for the report

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"--jobs must be at least 1, not {self.jobs}.")
        if self.timeout is not None and not 0 < self.timeout <= 1e7:
            raise InputError(f"--timeout must be above 0 and at most 1e7, not {self.timeout:g}.")


def rerun_command(target: list[str], parameters: dict[str, str], options: RunOptions) -> str:
    """The command that runs one case again, as this run did."""
    environment = options.environment
    valued: list[tuple[str, object]] = [
        *(("-p", f"{name}={text}") for name, text in parameters.items()),
        ("-r", environment.requirements),
        ("--python", environment.python),
        *(("--with", item) for item in environment.overrides.with_requirements),
        ("--constraints", environment.overrides.constraints),
        *(("--upgrade", item) for item in environment.overrides.upgrade),
        ("--index", environment.sources.index),
        *(("--find-links", item) for item in environment.sources.find_links),
        ("--timeout", options.timeout and f"{options.timeout:g}"),
        ("--ray-address", options.ray_address),
    ]
    switches = {"--offline": environment.sources.offline, "--strict": options.strict}
    words = [word for flag, value in valued if value for word in (flag, str(value))]
    return shlex.join(["kit", "run", *target, *words, *(f for f, on in switches.items() if on)])
