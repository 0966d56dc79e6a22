"""Keeps the user's code from changing the user's files, uploading or installing.

    isolated ──► enter ──► overlay, or else guard ──► the command
                                                        └─ startup: uploads, commands

They all report through `journal`. Standard library only.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kit.isolation import caches, commands, journal
from kit.records import FILES_VARIABLE, KEPT_VARIABLE, PRIVATE_VARIABLE, RECORDS_VARIABLE

IN_PLACE_VARIABLE = "KIT_IN_PLACE"  # set in a kernel under --in-place
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Isolation:
    """One start of the user's code. `folder` is the kit's own, and is thrown away afterwards."""

    folder: Path
    in_place: bool = False  # then only installs are left out
    optional: bool = False  # run in place where the system has no way to hold writes back
    takes_turns: bool = False  # under the guard, where starts in one folder see each other's files
    writable: Sequence[Path] = ()  # folders of the kit's, beside those that its variables name
    named: Sequence[str] = ()  # arguments, any of which may be a path that gets written to

    @contextmanager
    def command(
        self, argv: Iterable[object], variables: Mapping[str, str]
    ) -> Iterator[tuple[list[object], dict[str, str]]]:
        """Yield the command line and the variables that start `argv` in isolation."""
        variables = commands.intercepted(self.folder, variables)
        paths = filter(None, [str(_HERE / "startup"), variables.get("PYTHONPATH")])
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        if self.in_place:
            yield list(argv), variables
            return
        own = [variables.get(name) for name in (FILES_VARIABLE, KEPT_VARIABLE, PRIVATE_VARIABLE)]
        own.append(os.path.dirname(variables.get(RECORDS_VARIABLE, "")))
        wanted = [self.folder, *self.writable, *filter(None, own), *caches.folders(variables)]
        with _made([Path(os.path.realpath(str(path))) for path in wanted]) as writable:
            order = vars(self) | {"folder": None, "writable": writable}
            (self.folder / "order.json").write_text(json.dumps(order))
            yield [sys.executable, "-IS", _HERE / "enter.py", self.folder, *argv], variables

    @property
    def refusal(self) -> journal.Refusal | None:
        """Why the command was stopped or not started, if it was."""
        return journal.refusal(self.folder)


@contextmanager
def _made(folders: list[Path]) -> Iterator[list[str]]:
    """Only a folder that exists can be kept writable. Those that stay empty go again."""
    absent = {path for folder in folders for path in (folder, *folder.parents) if _is_absent(path)}
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    try:
        yield [str(folder) for folder in folders if os.path.isdir(folder)]
    finally:
        for folder in sorted(absent, reverse=True):
            with suppress(OSError):
                folder.rmdir()


def _is_absent(path: Path) -> bool:
    return not os.path.lexists(path)
