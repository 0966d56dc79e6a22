"""The helper processes that unlink semaphores and shared memory once their users have gone."""

from __future__ import annotations

import psutil


def is_cleaner(process: psutil.Process) -> bool:
    """Such a one ends by itself, and killing it would leave those behind."""
    command = " ".join(process.cmdline())
    return "resource_tracker import main" in command or "torch_shm_manager" in command
