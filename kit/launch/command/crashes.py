"""Say why a watched program crashed, and where."""

from __future__ import annotations

import os
import re
import sys
import traceback
from pathlib import Path

from kit.errors import KitError, ScriptError, headline, passes_on
from kit.imports import is_local
from kit.isolation.listing import refuse_if_not_taken
from kit.launch.command.messages import OWN_NEED
from kit.records import traceback_of

_KIT = str(Path(__file__).parents[2]) + os.sep
_PACKAGES = {
    "PIL": "pillow", "sklearn": "scikit-learn", "skimage": "scikit-image", "yaml": "pyyaml",
    "cv2": "opencv-python", "bs4": "beautifulsoup4", "dotenv": "python-dotenv",
    "hydra": "hydra-core", "absl": "absl-py", "google": "protobuf", "git": "gitpython",
}  # fmt: skip


def crash(name: str, error: BaseException, is_caught: bool = False) -> ScriptError:
    """Return the error that stands for a program's exception, with its place in the user's code."""
    refuse_if_not_taken(error)
    frames = traceback.extract_tb(error.__traceback__)
    if not isinstance(error, KitError) and _is_the_kits(frames):
        cause = f"The kit raised {headline(error)} as it watched {name}."
        told = ScriptError(cause, "That shows nothing against the script.")
        told.raised = traceback_of(error)
        return told
    own = [frame for frame in frames if is_local(frame.filename)]
    place = f" at {os.path.basename(own[-1].filename)}, line {own[-1].lineno}" if own else ""
    message = " ".join(str(error).split())
    cause = f"{name} raised {type(error).__name__}{place}: {message}".removesuffix(": ")
    told = ScriptError(f"{cause.rstrip('.')}. It caught that, and ended." if is_caught else cause)
    if package := _missing_package(error):
        told = ScriptError(f"It lacks {package}: add it with --with {package}.", cause)
    told.raised = traceback_of(error)
    return told


def for_lack_of_memory(error: KitError) -> KitError:
    """Return a crash of a checked step as the kit's own need, if memory ran out."""
    if not re.search(r"MemoryError|out of memory|can't allocate memory", error.cause):
        return error
    return ScriptError(f"Memory ran out in a step that the kit checked. {error.cause}", OWN_NEED)


def print_traceback(error: BaseException) -> None:
    """Print it as Python would without the kit, unless the kit raised it."""
    report = traceback.TracebackException.from_exception(error)
    if isinstance(error, KitError) or not _is_the_kits(report.stack):
        frames = [frame for frame in report.stack if not frame.filename.startswith(_KIT)]
        report.stack = traceback.StackSummary.from_list(frames)
    print("".join(report.format()), file=sys.stderr)


def _is_the_kits(stack: traceback.StackSummary) -> bool:
    """Return whether the kit's watching raised, and not a call that it passed on."""
    known = (f for f in reversed(stack) if f.filename.startswith(_KIT) or is_local(f.filename))
    last = next(known, None)
    watches = last and last.filename.startswith(
        (_KIT + "replay", _KIT + "watcher", _KIT + "checks")
    )
    return bool(last and watches and not passes_on(last.name, last.line))


def _missing_package(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name:
        top = error.name.partition(".")[0]
        # A part that is missing from an installed package is another release's.
        return None if top in sys.modules else _PACKAGES.get(top, top)
    advised = re.search(r"pip install (?:-\S+ )*['\"]?([\w.\[\]-]+[\w\]])", str(error))
    return advised[1] if advised and isinstance(error, ImportError) else None
