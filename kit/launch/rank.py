"""What runs on each rank, under torchrun and Ray alike. Importing it does not import torch."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.devices import Device
from kit.devices.info import DeviceInfo
from kit.launch.channel import parent_folder

if TYPE_CHECKING:
    from kit.replay.team import Team

STACK_SIGNAL = signal.SIGUSR2
_BEAT_SECONDS = 0.5
_BUSY = 0.2  # of a core. A rank that waits for another uses far less.
_FOREVER = timedelta(days=30)  # the launcher keeps the deadlines, and its errors say more


@dataclass
class Rank:
    """What a function gets on each rank.

    def train(rank):
        model = rank.device.prepare_model(make_model())
        rank.progress("step 1")  # shown if the job hangs or dies, and counts as progress
        return rank.team.gather(rank.host)
    """

    rank: int
    world_size: int
    host: str
    device: Device
    progress: Callable[[str], None]
    team: Team  # a gloo group of the kit's own, which outlives the function's
    kept: dict[str, Any] = field(default_factory=dict)  # from one call to the next

    @property
    def is_first_here(self) -> bool:
        """Whether it is the first rank of its node."""
        return os.environ["LOCAL_RANK"] == "0"


@dataclass
class RankResult:
    content: bytes  # pickled, since a Ray driver must not import what it needs
    device: DeviceInfo


@dataclass
class Beat:
    host: str
    progress: str = "starting"
    reports: int = 0  # grows with each sign of progress; 0 while the rank starts
    collectives: int | None = None  # started so far, where the back end counts them
    code: str = ""


class Heartbeat:
    """Tell the launcher, twice a second, how far the thread that made this has come."""

    def __init__(self, host: str, send: Callable[[Beat], None]) -> None:
        self.beat, self._send = Beat(host), send
        self._thread = threading.get_ident()
        self._processor_seconds, self._busy_beats = time.process_time(), 0
        self._places: set[tuple[int, int]] = set()

    def progress(self, text: str) -> None:
        self.beat.progress = text
        self.beat.reports += 1

    def count_work(self, store: Any) -> None:
        """Count this rank's computing as progress, and with a store any rank's. Call it each beat.

        A rank may honestly wait for one on another node, whose beats its kernel never hears.
        """
        before, self._processor_seconds = self._processor_seconds, time.process_time()
        is_busy = self._processor_seconds - before > _BUSY * _BEAT_SECONDS
        # NCCL spins while it waits, so there a rank must also have moved on in its Python.
        places, self._places = self._places, _places_of_threads()
        is_busy &= not (places == self._places and _waits_by_spinning())
        earlier = self._busy_beats
        if store:
            self._busy_beats = store.add("kit/busy", int(is_busy))
        self.beat.reports += is_busy or self._busy_beats > earlier

    def start(self, before_beat: Callable[[], None] = lambda: None) -> None:
        threading.Thread(target=self._run, args=(before_beat,), daemon=True).start()

    def _run(self, before_beat: Callable[[], None]) -> None:
        with suppress(OSError, RuntimeError):  # the launcher or the store has gone
            while True:
                time.sleep(_BEAT_SECONDS)
                before_beat()
                self._update()
                self._send(self.beat)

    def _update(self) -> None:
        # Not imported here: a device's variables must be set before torch is.
        distributed: Any = sys.modules.get("torch.distributed")
        with suppress(AttributeError, RuntimeError):  # no group yet; the counter is private
            self.beat.collectives = distributed.group.WORLD._get_sequence_number_for_group()
        frame = sys._current_frames().get(self._thread)
        self.beat.code = " < ".join(
            f"{entry.f_code.co_name} ({Path(entry.f_code.co_filename).name}:{line})"
            for entry, line in (list(traceback.walk_stack(frame))[:3] if frame else [])
        )


def _places_of_threads() -> set[tuple[int, int]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {(id(frame.f_code), frame.f_lasti) for frame in frames.values()}


def _waits_by_spinning() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    with suppress(AttributeError, RuntimeError, ValueError):  # no group yet
        return str(distributed.get_backend()) != "gloo"
    return False


def allow_stack_dump() -> None:
    """Write this process's stacks for `dump_stacks` at STACK_SIGNAL, even if Python is stuck."""
    faulthandler.register(STACK_SIGNAL, (parent_folder() / f"stack-{os.getpid()}").open("w"))


def join_team(store: Any, rank: int, world_size: int) -> Team:
    from kit.replay.team import Team

    return Team(join_group(store, rank, world_size))


def join_group(store: Any, rank: int, world_size: int) -> Any:
    """Start the kit's own process group, on the host. Call it on every rank."""
    from torch import distributed

    own = distributed.PrefixStore("kit", store)
    return distributed.ProcessGroupGloo(own, rank, world_size, _FOREVER)
