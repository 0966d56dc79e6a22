"""Keeps a failure of the kit's own out of the user's step, and out of the verdict on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kit.errors import headline
from kit.replay.loop.tape import UnreplayableError


def kits_failure(task: str, error: Exception) -> str:
    """Return the cause for a check that cannot be judged. `task` follows "failed to"."""
    return f"The kit failed to {task}, which shows nothing against the script: {headline(error)}"


@contextmanager
def guarded(task: str, note: Callable[[str], object]) -> Iterator[None]:
    """Run the kit's own work. An exception ends the block, and `note` gets its cause."""
    try:
        yield
    except UnreplayableError as error:
        note(str(error))
    except Exception as error:
        note(kits_failure(task, error))
