"""Stands in front of programs that install or upload. Arguments: the program, and then its own."""

from __future__ import annotations

import os
import re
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
_CHANGING = re.compile(
    r"rm|rb|mb|mv|move|moveto|remove|purge|pipe|rcat|delete|(put|delete|copy|upload|create)-[a-z-]+"
)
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
    words = [word for word in arguments if not word.startswith("-")][:3]
    if _INSTALLING.intersection(words) and words[0] != "run":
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
    if name == "git":
        pairs = zip(["", *arguments], arguments, strict=False)
        verbs = (word for before, word in pairs if word[:1] != "-" and before not in ("-C", "-c"))
        return "a git remote" if next(verbs, "") == "push" else None
    if any(map(_CHANGING.fullmatch, arguments[:6])):
        return f"a store, through {name}"
    # An option's value may be an address too, but only azcopy names its stores so.
    remote = [word for word in arguments if re.match(r"\w[\w-]*:", word)]
    remote = [word for word in remote if name == "azcopy" or not word.startswith("http")]
    if not (remote and _COPYING.intersection(arguments)):
        return None
    following = arguments[arguments.index(remote[0]) + 1 :][:1]
    is_download = len(remote) == 1 and following and not re.match("-.", following[0])
    return None if is_download else remote[-1].partition("?")[0]
