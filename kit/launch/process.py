"""A supervised child process: its output is kept, it has a deadline, and nothing outlives it.

The command runs under a supervisor, which is this file run as a script. On Linux the supervisor
adopts every orphan, so it finds a process however that detached, and can end no stranger's.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

DEADLINE_SECONDS = 3600.0
TEARDOWN_SECONDS = 120.0
# A forkserver or a resource tracker notices its parent's end, and leaves unasked.
GRACE_SECONDS = 5.0
_PR_SET_CHILD_SUBREAPER = 36
_KIT_FOLDER = str(Path(__file__).resolve().parents[2])


@dataclass(frozen=True)
class Ended:
    status: int | None  # None if it was stopped at its deadline; negative for a signal
    output: str  # standard output and error, as they came
    leftovers: list[str]  # processes that outlived it, since ended


def run_supervised(
    command: Sequence[str | Path],
    *,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    seconds: float = DEADLINE_SECONDS,
    work_is_done: Callable[[], bool] = lambda: False,
    teardown_seconds: float = TEARDOWN_SECONDS,
) -> Ended:
    """Once `work_is_done()`, the command has `teardown_seconds` left. It can import this kit."""
    variables = dict(os.environ if environment is None else environment)
    paths = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)), _KIT_FOLDER]
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    variables["PYTHONUNBUFFERED"] = "1"  # or a crash loses the last lines
    deadline = time.monotonic() + seconds
    # A file, since a process that is left behind would hold a pipe open.
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, command)],
            env=variables,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as supervisor:
            assert supervisor.stdin and supervisor.stdout
            try:
                while time.monotonic() < deadline and not _readable(supervisor.stdout.fileno()):
                    if work_is_done():
                        deadline = min(deadline, time.monotonic() + teardown_seconds)
            finally:
                # The end of its input tells it to stop: at the deadline, on Ctrl-C, or if we die.
                supervisor.stdin.close()
                report = supervisor.stdout.read()
        log.seek(0)
        output = log.read().decode(errors="replace")
    status, leftovers = json.loads(report) if report else (supervisor.returncode or 1, [])
    return Ended(status, output, leftovers)


def _readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(100))


def _supervise(command: list[str]) -> tuple[int | None, list[str]]:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    seen: set[psutil.Process] = set()

    def living() -> list[psutil.Process]:
        # Where orphans cannot be adopted, they are known from having been seen earlier.
        seen.update(psutil.Process().children(recursive=True))
        return [process for process in seen if _is_alive(process)]

    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    while child.poll() is None and not _readable(sys.stdin.fileno()):
        if sys.platform != "linux":
            living()
    status, leftovers = child.returncode, []
    if status is not None:
        _wait_until(lambda: not living(), GRACE_SECONDS)
        leftovers = sorted(map(_describe, living()))

    def kill_all() -> bool:
        remaining = living()
        for process in remaining:
            with suppress(psutil.Error):
                process.kill()
        return not remaining

    _wait_until(kill_all, GRACE_SECONDS)  # again and again, since one may fork meanwhile
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return status, leftovers


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # One whose main thread has ended shows as a zombie while its other threads run on.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


def _describe(process: psutil.Process) -> str:
    """By name only: a command line can hold a secret."""
    with suppress(psutil.Error):
        return process.name()
    return "unnamed"


if __name__ == "__main__":
    print(json.dumps(_supervise(sys.argv[1:])))
