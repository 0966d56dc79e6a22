"""Says, from inside an isolation, what the user's code has tried to write so far."""

from __future__ import annotations

import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kit.isolation import journal
from kit.isolation.linux import is_below

TITLE = "writes held back"
_MOST_LISTED = 30
_MODES = {
    "overlay": "They went to a copy-on-write overlay, which was thrown away.",
    "guard": "This system allows no overlay, so new files were removed afterwards, and a change "
    "to an existing one would have stopped the code.",
}
# Native code gives words, and no number.
_NOT_TAKEN = (*map(os.strerror, (errno.EROFS, errno.EOVERFLOW, errno.EXDEV)), "readonly database")


def held_back(only_if_any: bool = False) -> dict[str, str]:
    """Return a row for the report's table of what was observed."""
    if not (modes := journal.noted("mode")):
        return {TITLE: "none: this start ran in place"}
    here = os.path.realpath("/proc/self/cwd")  # which the code may have deleted
    made = ((path, "") for path in journal.noted("made") if os.path.lexists(path))
    found = {
        path.removeprefix(os.path.join(here, "")) + remark
        for path, remark in [*made, *_in_layers()]
        if not _is_temporary(path, here)
    }
    uploads = [f"a push to {target}" for target in sorted(set(journal.noted("upload")))]
    names = [*uploads, *sorted(found, key=lambda name: (os.path.isabs(name), name))]
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    listed = ", ".join(names[:_MOST_LISTED]) + more
    if not names:
        return {} if only_if_any else {TITLE: f"none, behind the {modes[0]}"}
    return {TITLE: f"{listed}. {_MODES[modes[0]]}"}


def refuse_if_not_taken(error: BaseException) -> None:
    """An exception that isolation caused is the kit's limit, and no crash of the user's."""
    if type(error).__name__ == "RepositoryNotFoundError" and journal.noted("upload"):
        cause = "where it reads a repository of the Hub whose making was held back"
    elif journal.noted("mode") and any(words in str(error) for words in _NOT_TAKEN):
        cause = f"at a write that cannot be held back here: {error}"
    else:
        return
    journal.refuse(f"The kit stopped your code {cause}.", os.getpid())


def _in_layers() -> Iterator[tuple[str, str]]:
    for upper, covered, prepared in journal.noted("layer"):
        for folder, inner, names in os.walk(upper):
            shown = os.path.normpath(os.path.join(covered, os.path.relpath(folder, upper)))
            if not (inner or names or shown == covered or shown in prepared):
                yield shown, "/"
            for name in names:
                is_whiteout = Path(folder, name).is_char_device()
                yield os.path.join(shown, name), " (deleted)" * is_whiteout


def _is_temporary(path: str, here: str) -> bool:
    """What Python and libraries write for themselves."""
    own = rf"/dev/shm/|{re.escape(tempfile.gettempdir())}/(tmp|pymp-|torch|kit-)"
    is_cached = is_below(path, os.path.expanduser("~/.cache")) or re.match(own, path)
    return "/__pycache__" in path or bool(is_cached and not is_below(path, here))
