"""What runs in each of Ray Train's workers, and what it tells the driver."""

from __future__ import annotations

import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from kit.devices import Device, device_class, open_device
from kit.errors import DeviceBrokenError, DeviceUnavailableError, InputError, KitError
from kit.launch.ray import packages as ray_packages
from kit.launch.ray.placement import node_name

BEAT_SECONDS = 0.5


@dataclass
class Worker:
    """What a rank's function gets. `progress(text)` also shows that the rank is not stuck."""

    rank: int
    world_size: int
    host: str
    device: Device
    progress: Callable[[str], None]


@dataclass
class Beat:
    host: str
    progress: str = "starting"
    reports: int = 0
    collectives: int | None = None  # started so far, where the back end counts them
    code: str = ""


@dataclass
class Outcome:
    result: bytes
    host: str
    address: str
    description: dict[str, str]
    workarounds: list[str]
    caveats: list[str]


@dataclass
class Assignment:
    device: str
    packages: dict[str, str]
    import_path: list[str]
    mailbox: Any  # a ray.util.queue.Queue of (rank, Beat | Outcome | KitError)


def prepare(assignment: Assignment) -> None:
    """Before the process group starts: it needs the vendor's back end, and equal versions."""
    rank, _, host = _whereabouts()
    assignment.mailbox.put((rank, Beat(host)))
    try:
        ray_packages.compare(assignment.packages, ray_packages.installed(), host)
        device_class(assignment.device).load()
    except Exception as error:
        assignment.mailbox.put((rank, _explain(error, rank, host)))
        raise


def work(assignment: Assignment, function: bytes) -> None:
    """Never raises, so that a failure that Ray sees is a death and not one of its echoes."""
    rank, address, host = _whereabouts()
    beat, done = Beat(host), threading.Event()
    watched = (assignment.mailbox, rank, beat, threading.get_ident(), done)
    threading.Thread(target=_send_beats, args=watched, daemon=True).start()

    def progress(text: str) -> None:
        beat.progress, beat.reports = text, beat.reports + 1

    answer: Outcome | KitError
    try:
        caveats = ray_packages.compare(assignment.packages, ray_packages.installed(), host)
        sys.path += [entry for entry in assignment.import_path if entry not in sys.path]
        device = open_device(assignment.device)
        from torch import distributed

        # Only now, since the function's imports must follow the device's.
        run = pickle.loads(function)
        progress("its function")
        # At once: a rank that froze before its next beat would seem to be still starting.
        assignment.mailbox.put((rank, beat))
        worker = Worker(
            distributed.get_rank(), distributed.get_world_size(), host, device, progress
        )
        result = cloudpickle.dumps(run(worker))
        answer = Outcome(result, host, address, device.describe(), device.workarounds, caveats)
    except BaseException as error:
        answer = _explain(error, rank, host)
    done.set()
    assignment.mailbox.put((rank, answer))


def _whereabouts() -> tuple[int, str, str]:
    import ray.train

    address = ray.util.get_node_ip_address()
    host = node_name(address, ray.get_runtime_context().get_node_id())
    return ray.train.get_context().get_world_rank(), address, host


def _explain(error: BaseException, rank: int, host: str) -> KitError:
    if isinstance(error, KitError):
        kind = next(
            k
            for k in (DeviceBrokenError, DeviceUnavailableError, InputError, KitError)
            if isinstance(error, k)
        )
        return kind(f"Rank {rank} on {host}: {error.cause}", error.remedy)
    trace = "".join(traceback.format_exception(error))
    return KitError(f"Rank {rank} on {host} raised {type(error).__name__}: {error}\n\n{trace}")


def _send_beats(mailbox: Any, rank: int, beat: Beat, thread: int, done: threading.Event) -> None:
    from torch import distributed

    while not done.wait(BEAT_SECONDS):
        with suppress(AttributeError, RuntimeError):
            world: Any = distributed.group.WORLD  # None until it starts; the counter is private
            beat.collectives = world._get_sequence_number_for_group()
        frame = sys._current_frames().get(thread)
        beat.code = " < ".join(
            f"{entry.f_code.co_name} ({Path(entry.f_code.co_filename).name}:{line})"
            for entry, line in (list(traceback.walk_stack(frame))[:3] if frame else [])
        )
        mailbox.put((rank, beat))
