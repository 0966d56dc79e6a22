"""The two ends of a search, from stacks' names, runs' folders and files of pins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kit.errors import InputError
from kit.host import stacks
from kit.host.blame.recorded import Recorded, option_lines
from kit.host.planning.catalog import Catalog
from kit.host.planning.options import Selection, Settings
from kit.host.report import read_run
from kit.host.report.divided import joined
from kit.host.report.folder import results_file
from kit.host.report.rows import NAMES, PART, TYPES
from kit.host.stacks import EnvironmentRequest, Overrides, Resolution, Sources, Stack
from kit.host.stacks.model import Progress
from kit.host.stacks.pins import PinsFile, parse_pin, read_pins
from kit.host.stacks.preparing import read_file
from kit.host.stacks.projects import Project, find_project
from kit.host.stacks.tools import scratch, write_lines
from kit.secrets import HIDDEN

Side = Stack | Recorded | PinsFile | Project


def read_side(text: str, case_id: str, catalog: Catalog) -> Side:
    path = Path(text).expanduser()
    if text in catalog.stacks:
        return catalog.stacks[text]
    if not text or not path.exists():
        raise InputError(
            f"{text!r} is not a stack, a run's folder or a file of pins.",
            f"The stacks are {', '.join(catalog.stacks)}. For commits, add --repo PATH.",
        )
    if not path.is_dir() and path.suffix.lower() != ".json":
        if path.suffix == ".whl":
            return PinsFile([parse_pin(str(path.absolute()), text)])
        return find_project(path) or read_pins(path)
    run, work = read_run(path), case_id.partition("@")[0]
    wholes = joined(run.cases)
    cases = [case for case in wholes if case.id == case_id]
    cases = cases or [case for case in wholes if case.id.partition("@")[0] == work]
    if len(cases) != 1:
        held = ", ".join(case.id for case in (cases or run.cases)[:10]) or "none"
        raise InputError(f"{path} holds {len(cases)} results of {work}.", f"It has: {held}.")
    return Recorded(run, results_file(path).parent, cases[0])


def with_their_settings(typed: Settings, sides: Sequence[Side]) -> Settings:
    """What was typed, over what the runs among the sides bring along."""
    brought = [side.settings() for side in sides if isinstance(side, Recorded)]
    parameters = {name: text for other in brought for name, text in other.parameters.items()}
    if {TYPES, NAMES} & typed.parameters.keys():  # a part of those could be empty
        parameters.pop(PART, None)
    for name in parameters.keys() - typed.parameters.keys():
        used = {repr(s.case.parameters.get(name)) for s in sides if isinstance(s, Recorded)}
        if len(used) > 1 or HIDDEN in parameters[name]:
            why = "differs between the two runs" if len(used) > 1 else "was hidden, as a secret"
            raise InputError(f"The parameter {name} {why}.", f"Give it with -p {name}=VALUE.")
    everyone = [typed, *reversed(brought)]
    sources = [other.environment.sources for other in everyone]
    links = [link for source in sources[1:] for link in source.find_links]
    links = [link for link in links if "://" in link or Path(link).exists()]
    environment = replace(
        typed.environment,
        # A stack, a run or a project is a whole environment.
        takes_active=typed.environment.takes_active and all(isinstance(s, PinsFile) for s in sides),
        sources=Sources(
            next((source.index for source in sources if source.index), None),
            tuple(dict.fromkeys([*sources[0].find_links, *links])),
            any(source.offline for source in sources),
        ),
    )
    return replace(
        typed,
        parameters=parameters | typed.parameters,
        environment=environment,
        timeout=next((other.timeout for other in everyone if other.timeout), None),
        ray_address=next((other.ray_address for other in everyone if other.ray_address), None),
    )


def with_their_arguments(typed: Selection, sides: Sequence[Side]) -> Selection:
    """Return the selection, with the arguments of the runs among the sides if it has none."""
    if any(HIDDEN in command for command in typed.commands):
        raise InputError("The command holds a hidden secret.", f"Put it in the place of {HIDDEN}.")
    brought = {side.selection().arguments for side in sides if isinstance(side, Recorded)}
    if typed.arguments or not brought:
        return typed
    if len(brought) > 1 or any(HIDDEN in word for words in brought for word in words):
        why = "differ between the two runs" if len(brought) > 1 else "hold a hidden secret"
        raise InputError(f"The script's arguments {why}.", "Give them after --.")
    return replace(typed, arguments=brought.pop())


def named_in(side: Side) -> set[str]:
    if isinstance(side, Recorded):
        return {package.name for package in side.case.moved if package.asked}
    return {pin.name for pin in side.requirements} if isinstance(side, PinsFile) else set()


def resolve_side(
    side: Side, request: EnvironmentRequest, catalog: Catalog, progress: Progress
) -> Resolution:
    """`request` is the case's own, with the options that were typed."""
    if isinstance(side, Stack):
        if request.python and not side.vendor_packages:
            raise InputError(
                f"The side {side.name} and --python each choose the environment.",
                "Give the sides as files of pins, which are laid over --python.",
            )
        request = replace(request, names_stack=True)
        return stacks.resolve(replace(request, stack=side, requirements=None), progress)
    if isinstance(side, Recorded):
        python = request.python or side.settings().environment.python
        stack = side.stack(catalog, request.stack)
        return side.resolve(replace(request, stack=stack, python=python), progress)
    if isinstance(side, Project):  # a whole environment, as for -r
        return stacks.resolve(replace(request, requirements=side.path), progress)
    return laid_over(request, side, progress)


def laid_over(request: EnvironmentRequest, pins: PinsFile, progress: Progress) -> Resolution:
    """The pins outrank every override, and add the packages that the stack lacks."""
    given, names = request.overrides, {pin.name for pin in pins.requirements} - {""}
    typed = [parse_pin(text, "--with") for text in given.with_requirements]
    added = [pin for pin in typed if pin.name not in names] + pins.requirements
    lines = [*option_lines(pins.options), *(pin.line for pin in pins.constraints)]
    if given.constraints:
        limits = read_file(given.constraints, request, progress, versions_only=True)
        lines += option_lines(limits.options)
        lines += [pin.line for pin in limits.requirements + limits.constraints]
    upgrade = tuple(t for t in given.upgrade if parse_pin(t, "--upgrade").name not in names)
    with scratch() as folder:
        write_lines(folder / "side.txt", lines)
        overrides = Overrides(tuple(pin.line for pin in added), folder / "side.txt", upgrade)
        return stacks.resolve(replace(request, overrides=overrides), progress)


@dataclass(frozen=True)
class Ends:
    good: Resolution
    bad: Resolution
    named: frozenset[str] = frozenset()  # by the user, where the others only followed

    def __post_init__(self) -> None:
        good, bad = self.good.interpreter, self.bad.interpreter
        if (good.version, good.packages) != (bad.version, bad.packages):
            raise InputError(
                f"The sides rest on different Pythons: {good.executable} and {bad.executable}.",
                "A search moves packages only. Give the sides as files of pins.",
            )
