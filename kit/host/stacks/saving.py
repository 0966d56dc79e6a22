"""Gathers a resolution's wheels for machines with no network. uv cannot download, so pip does."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from kit.errors import InputError
from kit.host.stacks import cache
from kit.host.stacks.model import BuildError, Progress, Resolution
from kit.host.stacks.settings import Settings, clean_environment, load_settings
from kit.host.stacks.tools import run, scratch, write_lines


def save_wheels(resolution: Resolution, folder: Path, progress: Progress) -> None:
    """Adds to what the folder holds, so that one folder can serve several stacks."""
    if resolution.existing:
        raise InputError("The interpreter of --python has no wheels to save.", "Name a stack.")
    if find_spec("pip") is None:
        raise BuildError("Saving wheels needs pip.", "Install pip beside the kit.")
    settings = load_settings(resolution.request.sources, resolution.options)
    progress(f"Saving {len(resolution.packages)} wheels in {folder}")
    with cache.writing(), scratch() as temporary:
        folder.mkdir(parents=True, exist_ok=True)
        pins = temporary / "pins.txt"
        write_lines(pins, [package.requirement for package in resolution.packages.values()])
        command = [sys.executable, "-m", "pip", "--python", str(resolution.interpreter.executable)]
        command += ["wheel", "--no-deps", "--no-input", "--disable-pip-version-check"]
        command += ["--wheel-dir", str(folder), "--requirement", str(pins)]
        run(command, pip_environment(settings), "save the wheels", progress)


def pip_environment(settings: Settings) -> dict[str, str]:
    """The sources that uv resolved from, in pip's terms."""
    uv = settings.uv_environment()
    extras = f"{uv.get('UV_INDEX', '')} {uv.get('UV_EXTRA_INDEX_URL', '')}".split()
    variables = {
        "PIP_INDEX_URL": uv.get("UV_DEFAULT_INDEX") or uv.get("UV_INDEX_URL"),
        # uv's indexes may be written NAME=URL.
        "PIP_EXTRA_INDEX_URL": " ".join(
            url.partition("=")[2] if "=" in url.partition("://")[0] else url for url in extras
        ),
        "PIP_FIND_LINKS": uv.get("UV_FIND_LINKS", "").replace(",", " "),
        "PIP_TRUSTED_HOST": uv.get("UV_INSECURE_HOST"),
        "PIP_NO_INDEX": "1" if settings.no_index or settings.offline else None,
        "PIP_CONSTRAINT": os.devnull,  # the resolution has met them
    }
    return clean_environment() | {name: value for name, value in variables.items() if value}
