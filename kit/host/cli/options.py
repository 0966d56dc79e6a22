"""The options that choose and change an environment, which several commands share."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from kit.host.planning.options import EnvironmentOptions

Requirements = Annotated[
    Path | None,
    Option("-r", "--requirements", metavar="FILE", help="Use your own pins in place of a stack."),
]
Python = Annotated[
    Path | None,
    Option("--python", metavar="EXE", help="Use this interpreter, and install nothing in it."),
]
With = Annotated[
    list[str] | None,
    Option(
        "--with", metavar="REQUIREMENT", help="Add or replace: a version, wheel, folder or URL."
    ),
]
Constraints = Annotated[
    Path | None, Option("--constraints", metavar="FILE", help="Pins that outrank the stack's.")
]
Upgrade = Annotated[
    list[str] | None, Option("--upgrade", metavar="PACKAGE", help="Take its newest release.")
]
Index = Annotated[str | None, Option("--index", metavar="URL", help="The package index to use.")]
FindLinks = Annotated[
    list[str] | None, Option("--find-links", metavar="DIR", help="Also take wheels from here.")
]
Offline = Annotated[bool, Option("--offline", help="Contact no package index.")]
StackName = Annotated[str | None, Option("--stack", metavar="NAME", help="Use this stack.")]
RayAddress = Annotated[
    str | None, Option("--ray-address", metavar="ADDRESS", help="Use this existing Ray cluster.")
]
DeviceName = Annotated[str | None, Option("--device", metavar="NAME", help="Run on this device.")]
Parameters = Annotated[
    list[str] | None,
    Option("-p", "--parameter", metavar="NAME=VALUE", help="Set it wherever it is declared."),
]
Timeout = Annotated[
    float | None, Option("--timeout", metavar="SECONDS", help="The deadline of each case.")
]
Out = Annotated[
    Path | None,
    Option("--out", metavar="DIR", help="The folder to write. Default: a new one under outputs/."),
]
Measure = Annotated[
    bool | None,
    Option(
        "--measure/--no-measure",
        show_default=False,
        help="To compare speed, run every case again, or none. Default: those in doubt.",
    ),
]


def environment_options(
    requirements: Path | None,
    python: Path | None,
    with_: list[str] | None,
    constraints: Path | None,
    upgrade: list[str] | None,
    index: str | None,
    find_links: list[str] | None,
    offline: bool,
) -> EnvironmentOptions:
    from kit.host.planning.options import EnvironmentOptions
    from kit.host.stacks import Overrides, Sources

    if python and not python.exists():
        python = Path(shutil.which(python) or python.expanduser())
    return EnvironmentOptions(
        requirements,
        python,
        Overrides(tuple(with_ or ()), constraints, tuple(upgrade or ())),
        Sources(index, tuple(find_links or ()), offline),
    )
