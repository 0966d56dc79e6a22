"""The arguments of `kit.watch`, checked before the block begins."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

from kit.allowances import Allowance, project_files
from kit.checks import table
from kit.devices import Device, device_class
from kit.errors import InputError, unknown_name
from kit.textfiles import read_text
from kit.watcher.plan import Plan

__tracebackhide__ = True
_OF_CELL = re.compile(r"<.*>|\d+")  # what IPython calls a cell's file


@dataclass(frozen=True)
class Options:
    plan: Plan
    may_be_short: bool  # one checked step is enough
    device: str | Device | None
    allow: tuple[Allowance, ...]
    name: str
    file: str  # of the call
    line: int
    out: Path | None = None  # the folder of a whole run

    @property
    def place(self) -> str:
        file = Path(self.file)
        return "a cell" if _OF_CELL.fullmatch(file.stem) else f"{file.name}:{self.line}"

    @classmethod
    def read(
        cls,
        device: str | Device | None,
        checked_steps: int | Sequence[int] | None,
        operators: bool | None,
        equivalences: bool,
        allow: str | Sequence[str],
        name: str | None,
        budget: tuple[float | None, float],
        caller: FrameType,
    ) -> Options:
        if operators not in (None, True, False) or equivalences not in (True, False):
            raise InputError("operators and equivalences are switches.", "Give True or False.")
        steps = _steps(checked_steps)
        plan = Plan(
            to_end=True,
            checked_steps=steps,
            operators=operators,
            equivalences=equivalences,
            budget_gb=budget[0],
            budget_seconds=budget[1],
        )
        file, function = Path(caller.f_code.co_filename), caller.f_code.co_name
        usual = "cell" if _OF_CELL.fullmatch(file.stem) else file.stem
        return cls(
            plan,
            checked_steps is None,
            _device(device),
            _allowances([allow] if isinstance(allow, str) else allow),
            re.sub(r"[^\w.-]+", "-", name or (usual if function == "<module>" else function)),
            str(file),
            caller.f_lineno,
        )


def _steps(given: Any) -> int | list[int]:
    if given is None:
        return Plan.checked_steps
    numbers = list(given) if isinstance(given, list | tuple | range) else [given]
    if not numbers or any(type(number) is not int or number < 1 for number in numbers):
        raise InputError(
            f"checked_steps is {given!r}.", "Give a count, or a list of steps, counted from 1."
        )
    return given if isinstance(given, int) else sorted(set(numbers))


def _device(given: Any) -> str | Device | None:
    if isinstance(given, str):
        device_class(given)
    elif given is not None and not hasattr(given, "torch_device"):
        raise InputError(
            f"device is {given!r}, which is neither a name nor an adapter.",
            "Leave it out, and the kit finds the device from the weights.",
        )
    return given


def _allowances(typed: Sequence[str]) -> tuple[Allowance, ...]:
    """Return these, and the project's. Those may be for a check that only a notebook has."""
    given = list(map(Allowance.parse, typed))
    for allowance in given:
        if allowance.check not in table.rows():
            raise unknown_name("check", allowance.check, table.rows())
    return tuple(dict.fromkeys([*map(Allowance.parse, _configured()), *given]))


def _configured() -> list[str]:
    for path in project_files():
        try:
            toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
            found = toml.loads(read_text(path)).get("tool", {}).get("kit")
        except ImportError:
            if b"tool.kit" not in path.read_bytes():
                continue
            raise InputError(f"Python 3.10 cannot read {path}.", "Install tomli.") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid TOML: {error}.") from None
        if found is not None:
            allow = found.get("allow", []) if isinstance(found, dict) else None
            if not (isinstance(allow, list) and all(isinstance(text, str) for text in allow)):
                raise InputError(
                    f"{path}: tool.kit.allow is not a list of texts.",
                    'Write it as in allow = ["gradients:head"].',
                )
            return allow
    return []
