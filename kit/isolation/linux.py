"""Calls into the C library that Python's `os` lacks."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """Call a C function that returns -1 on failure, and raise OSError for that."""
    converted = [
        os.fsencode(a) if isinstance(a, str) else ctypes.c_ulong(a) if isinstance(a, int) else a
        for a in arguments
    ]
    if (result := getattr(_libc, name)(*converted)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def works(attempt: Callable[[], object]) -> bool:
    """Try something that cannot be undone, in a forked process."""
    if not (child := os.fork()):
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def is_below(path: str, folder: str) -> bool:
    """Whether `path` is `folder`, or lies in it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))
