"""Finds the folders of other owners on the way to where code may write.

An overlay in a user namespace cannot copy such a folder up, so it must have one made beforehand.
"""

from __future__ import annotations

import os
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

_SYSTEM = ("/usr", "/etc")
_MOST_ENTRIES = 3000  # looked at, from each start


def likely_folders(named: list[str]) -> set[str]:
    """Return them with all that lie above. `named` are texts that may be paths."""
    texts = [text.rpartition("=")[2] for text in named]
    texts += [text for text in os.environ.values() if text.startswith("/")]
    paths = [".", "~", tempfile.gettempdir(), *texts]
    for start in (".", "/") if os.geteuid() else ():
        paths += filter(None, islice(_search(start), _MOST_ENTRIES))
    real = (Path(os.path.realpath(os.path.expanduser(path))) for path in paths)
    return {str(p) for path in real for p in (path, *path.parents) if os.path.isdir(p)}


def _search(start: str) -> Iterator[str | None]:
    """Go through others' folders on one disk, and yield each entry's path if it is writable."""
    waiting, disk = deque([start]), os.stat(start).st_dev
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False) and entry.path not in _SYSTEM
                yield entry.path if is_folder and os.access(entry, os.W_OK) else None
                if is_folder and (found := entry.stat()).st_dev == disk:
                    is_own = (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid())
                    waiting += [] if is_own else [entry.path]
