"""Stands in front of programs that install or upload. Arguments: the program, and then its own."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from kit.isolation.uploads import refuse_upload
from kit.records import write_record

# An install would change the pinned environment, for every later run too.
INSTALLERS = (
    "pip", "pip3", "uv", "conda", "mamba", "micromamba", "poetry", "pipenv", "apt", "apt-get",
)  # fmt: skip
_INSTALLING = {"install", "uninstall", "add", "remove", "sync", "update", "upgrade"}
_UPLOADERS = ("git", "aws", "gsutil", "gcloud", "s5cmd", "rclone", "azcopy")
_COPYING = {"cp", "copy", "copyto", "sync", "rsync"}
_REMOVING = {"rm", "rb", "mb", "mv", "move", "moveto", "delete", "purge", "put-object"}
_FOLDER = "programs"


def intercepted(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables, with this module in front of those programs on PATH."""
    (programs := folder / _FOLDER).mkdir()
    path = variables.get("PATH", os.defpath)
    present = [name for name in _UPLOADERS if shutil.which(name, path=path)]
    start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); import {__name__}"
    for name in [*INSTALLERS, *present]:
        code = f"{start}; {__name__}.main()"
        words = [sys.executable, "-IS", "-c", code, shutil.which(name, path=path) or name]
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (programs / name).chmod(0o700)
    return {**variables, "PATH": f"{programs}{os.pathsep}{path}"}


def leave_out_install(arguments: list[str]) -> None:
    """End this process, as if it had succeeded, where an installer's arguments change packages."""
    if _INSTALLING.intersection([word for word in arguments if not word.startswith("-")][:3]):
        write_record("warning", "Commands that install packages were left out. Use --with.")
        print("The kit left this install out.", flush=True)
        os._exit(0)


def main() -> None:
    program, *arguments = sys.argv[1:]
    if (name := os.path.basename(program)) in INSTALLERS:
        leave_out_install(arguments)
    elif target := _upload_target(name, arguments):
        refuse_upload(target)
    if not os.path.isabs(program):
        sys.exit(f"{program}: command not found")
    os.execv(program, [program, *arguments])


def _upload_target(name: str, arguments: list[str]) -> str | None:
    words = [word for word in arguments if not word.startswith("-")]
    if name == "git":
        return "a git remote" if "push" in words[:3] else None
    # An option's value may be an address too, but only azcopy names its stores so.
    remote = [w for w in words if ":" in w and (name == "azcopy" or not w.startswith("http"))]
    if verbs := [place for place, word in enumerate(words) if word in _COPYING]:
        is_download = len(remote) == 1 and words[verbs[0] + 1 :][-1:] != remote
        is_download &= not any(map(os.path.exists, words[verbs[0] + 1 :][:1]))
        return remote[-1].partition("?")[0] if remote and not is_download else None
    return f"a store, through {name}" if _REMOVING.intersection(words[:4]) else None
