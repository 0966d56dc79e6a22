"""A user's training script as a workload: the shipped notebook that watches it, with parameters."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kit.errors import InputError
from kit.host.planning.notebook import read_notebook
from kit.host.planning.parameters import Parameter


def is_script(text: str) -> bool:
    return text.lower().endswith(".py")


def own_parameters(script: str | None) -> dict[str, Parameter]:
    """Those that a watched notebook declares. Raises InputError for a file that cannot run."""
    if script is None:
        return {}
    if script.lower().endswith(".ipynb"):
        return read_notebook(Path(script)).parameters
    if not Path(script).is_file():
        raise InputError(f"There is no script {script}.", "Check the path.")
    return {}


def check_steps(parameters: dict[str, Any]) -> None:
    checked = parameters.get("checked_steps", 1)
    numbers = checked if isinstance(checked, list) else [checked]
    if not numbers or any(type(number) is not int or number < 1 for number in numbers):
        raise InputError(
            f"checked_steps takes a count or a list of steps, from 1 up, not {checked}.",
            "Examples: -p checked_steps=5, or -p checked_steps=[100,101].",
        )
    if parameters.get("timed_steps", 0) < 0:
        raise InputError(f"timed_steps must be at least 0, not {parameters['timed_steps']}.")
