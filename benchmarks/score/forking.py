"""Calls functions in forks of this process, so that a crash or a hang ends only its own call."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

Item = TypeVar("Item")


@dataclass
class Ended:
    value: Any  # None unless the function returned
    returncode: int
    timed_out: bool
    output: str
    processor_seconds: float


class Fork:
    """The function runs in an empty folder, which is removed afterwards."""

    def __init__(self, function: Callable[[], Any], seconds: float) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="score-")
        self._folder, self._deadline = Path(self._temporary.name), time.monotonic() + seconds
        (self._folder / "cwd").mkdir()
        (self._folder / "output").touch()
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            os._exit(self._run(function))

    def _run(self, function: Callable[[], Any]) -> int:
        try:
            log = os.open(self._folder / "output", os.O_WRONLY | os.O_APPEND)
            for number, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
                os.dup2(log, number)
                stream.reconfigure(line_buffering=True, write_through=True)
            os.chdir(self._folder / "cwd")
            tempfile.tempdir = str(self._folder)
            (self._folder / "value").write_bytes(pickle.dumps(function()))
        except BaseException:
            traceback.print_exc()
            return 1
        return 0

    def poll(self) -> Ended | None:
        if is_late := time.monotonic() > self._deadline:
            self.kill()
        pid, status, usage = os.wait4(self._pid, 0 if is_late else os.WNOHANG)
        if not pid:
            return None
        with self._temporary:
            code, answer = os.waitstatus_to_exitcode(status), self._folder / "value"
            value = pickle.loads(answer.read_bytes()) if answer.exists() and not code else None
            output = (self._folder / "output").read_text(errors="replace")
        return Ended(value, code, is_late, output, usage.ru_utime + usage.ru_stime)

    def kill(self) -> None:
        process = psutil.Process(self._pid)
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                member.send_signal(signal.SIGKILL)


def call(function: Callable[[], Any], seconds: float) -> Ended:
    fork = Fork(function, seconds)
    while not (ended := fork.poll()):
        time.sleep(0.02)
    return ended


def each(
    function: Callable[[Item], Any], items: Sequence[Item], jobs: int, seconds: float
) -> Iterator[tuple[Item, Ended]]:
    """Yield the items as their calls end."""
    waiting, running = list(items), {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                item = waiting.pop(0)
                running[item] = Fork(partial(function, item), seconds)
            time.sleep(0.02)
            for item, fork in list(running.items()):
                if ended := fork.poll():
                    del running[item]
                    yield item, ended
    finally:
        for fork in running.values():
            fork.kill()
