"""One rank: it calls each function that its kernel sends, and says how far it has come."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import Client
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from kit.devices import Device, open_device
from kit.imports import after_import
from kit.launch.torchrun.leaving import Departures
from kit.launch.watch import BEAT_SECONDS, Beat, explain, update_beat
from kit.records import FILES_VARIABLE, RECORDS_VARIABLE

if TYPE_CHECKING:
    from kit.replay.team import Team

STACK_SIGNAL = signal.SIGUSR2
_BUSY = 0.2  # of a core. A rank that waits for another uses far less.
_FOREVER = timedelta(days=30)  # the kernel keeps the deadlines, and its errors say more
_here: Member | None = None


@dataclass
class Hello:
    rank: int
    pid: int


@dataclass
class Answer:
    result: bytes
    description: dict[str, str]
    workarounds: list[str]


@dataclass
class Member:
    """What a rank's function gets. `kept` lasts from one call to the next."""

    rank: int
    world_size: int
    host: str
    folder: Path  # of this node's ranks, and gone with them
    kept: dict[str, Any] = field(default_factory=dict)
    device: Device = field(init=False)
    _is_asked: bool = field(init=False, default=False)
    team: Team = field(init=False)

    @property
    def is_first_here(self) -> bool:
        return os.environ["LOCAL_RANK"] == "0"

    def progress(self, text: str) -> None:
        self._beat.progress = text

    def answer(self, result: Any) -> None:
        """For a function that never returns. Every rank must."""
        if self._is_asked:
            self._is_asked, device = False, self.device
            own = Answer(cloudpickle.dumps(result), device.describe(), device.workarounds)
            answers = self.team.gather(own, "the answers")
            self._send(answers if self.is_first_here else [])

    def serve(self, device: str, preload: list[str]) -> None:
        self._kernel, self._lock = Client(str(self.folder / "socket")), threading.Lock()
        self._beat = Beat(self.host, reports=1)
        self._send(Hello(self.rank, os.getpid()))
        try:
            self._join(device)
            for name in preload:
                import_module(name)
            while function := self._kernel.recv_bytes():
                self._is_asked = True
                # Only now, since the function's imports must follow the device's.
                self.answer(pickle.loads(function)(self))
        except BaseException as error:
            with suppress(OSError):
                self._send(explain(error, self.rank, self.host))
            # Its end would make the others fail too, and hide who was first.
            with suppress(EOFError, OSError):
                self._kernel.recv_bytes()
            os._exit(1)

    def _join(self, device: str) -> None:
        self.device = open_device(device)
        os.environ.setdefault("DS_ACCELERATOR", self.device.torch_device.type)
        self._deepspeed = after_import("deepspeed", self.device.prepare_deepspeed)
        self._deepspeed.__enter__()
        from torch import distributed

        from kit.replay.team import Team

        # A group of the kit's own, which outlives the script's and works on the host.
        store = distributed.PrefixStore("kit", next(distributed.rendezvous("env://"))[0])
        self.team = Team(distributed.ProcessGroupGloo(store, self.rank, self.world_size, _FOREVER))
        self.departures = Departures(store, self.rank)
        watched = store, threading.get_ident()
        threading.Thread(target=self._send_beats, args=watched, daemon=True).start()

    def _send(self, message: object) -> None:
        with self._lock:
            self._kernel.send(message)

    def _send_beats(self, store: Any, thread: int) -> None:
        """Work on any rank, of any node, is progress: the others may honestly wait for it."""
        with suppress(OSError, RuntimeError):
            while True:
                used = time.process_time()
                time.sleep(BEAT_SECONDS)
                is_busy = time.process_time() - used > _BUSY * BEAT_SECONDS
                self._beat.reports = 1 + store.add("busy", int(is_busy))
                update_beat(self._beat, thread)
                self._send(self._beat)
                if error := self.departures.awaited_in_vain():
                    self._send(error)


def device_here() -> Device:
    """What a kernel's `Ranks` turns into, in a function that reaches a rank."""
    assert _here
    return _here.device


def main() -> None:
    global _here
    folder, device, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, (folder / f"stack-{rank}").open("w"))
    _here = Member(rank, int(os.environ["WORLD_SIZE"]), socket.gethostname(), folder)
    for name in () if _here.is_first_here else (RECORDS_VARIABLE, FILES_VARIABLE):
        os.environ.pop(name, None)
    _here.serve(device, sys.argv[3:])
    sys.stdout.flush()
    os._exit(0)  # a library's exit handler may wait for ranks that have left
