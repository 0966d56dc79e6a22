"""Keeps a failure of the kit's own out of the user's step, and out of the verdict on it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakIdRef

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


def allowing_swaps() -> AbstractContextManager[Any]:
    """Let torch swap a tensor's contents though the kit's weak dictionaries know that tensor.

    `Module.to` swaps quantized weights. A swap keeps the object, so those entries stay right.
    """

    def others(tensor: torch.Tensor) -> list[Any]:
        entries = (WeakIdRef, weakref.KeyedRef)
        return [ref for ref in weakref.getweakrefs(tensor) if not isinstance(ref, entries)]

    return mock.patch.object(torch.utils, "weakref", SimpleNamespace(getweakrefs=others))
