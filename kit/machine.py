"""The machine that a run is on."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any


def cores() -> int:
    """Count the cores that this process may use: a container often has fewer than the host."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count


def memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_memory() -> int:
    """Return the bytes that this process could still take."""
    free = memory()
    with suppress(OSError, TypeError, ValueError):
        found: Any = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        free = min(free, int(found[1]) * 1024)
        used = re.search(r"(?m)^anon (\d+)", Path("/sys/fs/cgroup/memory.stat").read_text())
        free = min(free, memory() - int(used[1] if used else 0))
    return free


def describe_machine() -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    return {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": processor,
        "cores": str(cores()),
        "memory": f"{memory() / 2**30:.0f} GiB",
    }
