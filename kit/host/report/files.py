"""Reading the files of a run's folder."""

from __future__ import annotations

import os
from pathlib import Path

LOG_TAIL_BYTES = 32_000


def file_inside(folder: Path, relative: str | None) -> Path | None:
    """Return the file, if it exists and neither `..` nor a link leads out of the folder."""
    if not relative or "\0" in relative or Path(relative).is_absolute():
        return None
    path = folder / relative
    if ".." in Path(relative).parts or not os.path.isfile(path):
        return None
    return path if path.resolve().is_relative_to(folder.resolve()) else None


def read_tail(path: Path) -> str:
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        text = file.read(LOG_TAIL_BYTES).decode("utf-8", errors="replace")
    return f"…{text}" if start else text
