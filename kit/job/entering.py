"""Starts the watcher in a process under `kit watch`, once that process turns out to train.

A launcher or a loader's worker imports torch too, and must not pay for the kit's imports.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from kit.imports import after_import
from kit.job.parts import FOLDER_VARIABLE

_waiting = ExitStack()
_has_started = False


def enter() -> None:
    """Enter this process. The start-up hook calls it."""
    _waiting.enter_context(after_import("torch", _wait_for_training))


def _wait_for_training(torch: Any) -> None:
    _start_before(torch.optim.Optimizer, "__init__")
    _start_before(torch.optim.Optimizer, "__setstate__")
    _start_before(torch, "compile")


def _start_before(owner: Any, name: str) -> None:
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def first(*args: Any, **kwargs: Any) -> Any:
        if _has_started:  # somebody has kept this function, or put another around it
            return usual(*args, **kwargs)
        is_outermost = getattr(owner, name) is first
        _start()
        return (getattr(owner, name) if is_outermost else usual)(*args, **kwargs)

    def restore() -> None:
        if getattr(owner, name) is first:
            setattr(owner, name, usual)

    setattr(owner, name, first)
    _waiting.callback(restore)


def _start() -> None:
    global _has_started
    _has_started = True
    try:
        _waiting.close()
        import_module("kit.live.job.watcher").watch_process(Path(os.environ[FOLDER_VARIABLE]))
    except Exception:
        print("kit watch: this process trains unwatched.", traceback.format_exc(), file=sys.stderr)
