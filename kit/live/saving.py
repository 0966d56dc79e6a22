"""Writes a block's results as a run's folder, with the standard library alone."""

from __future__ import annotations

import json
import re
import shutil
from copy import deepcopy
from datetime import datetime
from importlib import metadata
from pathlib import Path

import torch

from kit import __version__
from kit.errors import InputError
from kit.machine import describe_machine
from kit.results import CaseResult, RunResult, to_json
from kit.secrets import Secrets


def save(case: CaseResult, started: datetime, files: Path | None, folder: Path) -> None:
    """Write results.json and the reproducers. Nothing that exists is ever replaced."""
    __tracebackhide__ = True
    case, secrets = deepcopy(case), Secrets()
    case.packages = installed_packages()
    own = Path("cases", case.id.replace("/", "@"))
    has_files = bool(files and files.is_dir())
    for fault in case.reproduced():
        fault.reproducer = f"{own}/{fault.reproducer}" if fault.reproducer and has_files else None
    run = run_of(case, started)
    text = json.dumps(to_json(secrets.hide_within(run)), indent=1, allow_nan=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        # Of two processes that save here at once, one fails at this line.
        with (folder / "results.json").open("x", encoding="utf-8") as results:
            results.write(text)
        if files and has_files:
            shutil.copytree(files, folder / own, copy_function=shutil.copyfile)
            shutil.copymode(folder, folder / own)  # the original is private
            secrets.hide_in_files(folder / own)
    except FileExistsError:
        raise InputError(f"{folder} is not an empty folder.", "Choose a new one.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}.", "Save the run in another folder."
        ) from None


def run_of(case: CaseResult, started: datetime) -> RunResult:
    return RunResult(
        kit_version=__version__,
        started=started.isoformat(timespec="seconds"),
        seconds=case.seconds,
        machine=describe_machine(),
        cases=[case],
    )


def installed_packages() -> dict[str, str]:
    """Return the installed versions. Of two on the path, the first is the one that is imported."""
    found: dict[str, str] = {}
    for package in metadata.distributions():
        if name := package.name:
            found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), package.version)
    return dict(sorted(({"torch": str(torch.__version__)} | found).items()))
