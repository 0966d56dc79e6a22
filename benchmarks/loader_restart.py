"""How long four DataLoader workers take to start again. Run it inside a stack:

    PYTHONPATH=. "$(kit build stock)" benchmarks/loader_restart.py

Exits 1 unless the kit's loader takes at most a tenth of spawn's time.
"""

from __future__ import annotations

import statistics
import sys
import time

from kit.data import make_loader

WORKERS = 4
RESTARTS = 5
TARGET = 0.1


def restart_seconds(start_method: str | None) -> float:
    """The median time from a later epoch's start until every worker has given a batch."""
    loader = make_loader(list(range(WORKERS)), 1, workers=WORKERS, start_method=start_method)
    seconds = []
    for _ in range(1 + RESTARTS):
        started = time.perf_counter()
        arrivals = [time.perf_counter() for _ in loader]
        seconds.append(arrivals[-1] - started)
    return statistics.median(seconds[1:])


def main() -> int:
    kit, spawn, fork = (restart_seconds(method) for method in (None, "spawn", "fork"))
    print(f"kit (forkserver) {kit:.3f} s, spawn {spawn:.3f} s, fork {fork:.3f} s")
    print(f"{kit / spawn:.3f} of spawn's time; the target is at most {TARGET}")
    return 0 if kit <= TARGET * spawn else 1


if __name__ == "__main__":
    sys.exit(main())
