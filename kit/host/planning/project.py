"""Starts a user's project: a catalog, a stack and an example notebook."""

from __future__ import annotations

import os
from pathlib import Path

from kit.errors import InputError
from kit.host.planning.catalog import SHIPPED

_STARTER = Path(__file__).parent / "starter"


def start_project(folder: Path) -> list[Path]:
    """The files written. The folder may hold others, but none of these."""
    files = {
        folder / path.relative_to(_STARTER): path.read_bytes()
        for path in sorted(_STARTER.rglob("*"))
        if path.is_file()
    }
    # The shipped pins are known to work together, and need no index to copy.
    pins = (SHIPPED / "constraints/xla.txt").read_bytes().partition(b"\n")[2]
    files[folder / "constraints/project.txt"] = b"# `kit lock project` rewrites this.\n" + pins
    try:
        for path in (path for path in files if os.path.lexists(path)):
            raise InputError(f"{path} exists already.", "Choose another folder.")
        if not os.path.lexists(folder / ".gitignore"):
            files[folder / ".gitignore"] = b"outputs/\n.ipynb_checkpoints/\n"
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}.", "Choose another folder."
        ) from None
    return list(files)
