"""One of torchrun's ranks: it calls each function that its kernel sends."""

from __future__ import annotations

import faulthandler
import os
import pickle
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from kit.devices import Device, device_class, open_device
from kit.devices.info import DeviceInfo
from kit.imports import after_import
from kit.launch.channel import Parent
from kit.launch.child import portable_error, serialize
from kit.launch.rank import Heartbeat, Rank, RankResult, allow_stack_dump, join_team
from kit.records import FILES_VARIABLE, RECORDS_VARIABLE

_here: Rank | None = None


@dataclass
class Hello:
    pid: int


def device_here() -> Device:
    """Return this rank's device, which a kernel's `Ranks` turns into when it reaches a rank."""
    assert _here
    return _here.device


def main() -> None:
    """Serve as a rank. Arguments: the device, and modules to import."""
    number, host, parent = int(os.environ["RANK"]), socket.gethostname(), Parent()

    def send(message: object) -> None:
        parent.send((number, message))

    faulthandler.enable()
    allow_stack_dump()
    for name in () if os.environ["LOCAL_RANK"] == "0" else (RECORDS_VARIABLE, FILES_VARIABLE):
        os.environ.pop(name, None)
    send(Hello(os.getpid()))
    try:
        # Each rank sees all its node's GPUs, and needs one of them: NCCL refuses to share.
        has_gpus = device_class(sys.argv[1]).ray_resource == "GPU"
        device = open_device(sys.argv[1], int(os.environ["LOCAL_WORLD_SIZE"]) if has_gpus else 1)
        os.environ.setdefault("DS_ACCELERATOR", device.torch_device.type)
        with after_import("deepspeed", device.prepare_deepspeed):
            heartbeat = Heartbeat(host, send)
            _serve(_join(device, heartbeat), sys.argv[2:], parent, heartbeat)
    except BaseException as error:
        with suppress(EOFError, OSError):
            send(portable_error(error, f"Rank {number} on {host}"))
            while parent.receive():  # its end would make the others fail, and hide who was first
                pass
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)  # a library's exit handler may wait for ranks that have left


def _join(device: Device, heartbeat: Heartbeat) -> Rank:
    from torch import distributed

    store, number, size = next(distributed.rendezvous("env://"))
    team = join_team(store, number, size)
    heartbeat.progress("starting")
    heartbeat.start(partial(heartbeat.count_work, store))
    return Rank(number, size, heartbeat.beat.host, device, heartbeat.progress, team)


def _serve(rank: Rank, preload: list[str], parent: Parent, heartbeat: Heartbeat) -> None:
    from torch import distributed

    global _here
    _here = rank
    for name in preload:
        import_module(name)
    distributed.init_process_group(rank.device.process_group_backend)
    while function := parent.receive():
        parent.send((rank.rank, heartbeat.beat))  # so that an early death too is told with its host
        # Unpickled only now, since the function's imports must follow the device's.
        content = serialize(pickle.loads(function)(rank))
        # Gathered, so that the kernel of each node gets them all.
        results = rank.team.gather(RankResult(content, DeviceInfo.of(rank.device)), "the results")
        parent.send((rank.rank, results if rank.is_first_here else []))
