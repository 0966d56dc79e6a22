"""What runs in each of Ray Train's workers, and what it tells the driver."""

from __future__ import annotations

import pickle
import sys
from dataclasses import dataclass
from typing import Any

from kit.devices import device_class, open_device
from kit.devices.info import DeviceInfo
from kit.launch.child import portable_error, serialize
from kit.launch.rank import Beat, Heartbeat, Rank, RankResult, join_team
from kit.launch.ray import packages as ray_packages
from kit.launch.ray.placement import node_name
from kit.launch.ray.records import RankRecords, RecordFolder


@dataclass
class RayRequest:
    function: bytes
    device: str
    ranks: int
    nodes: int
    stall_timeout: float
    is_private: bool
    import_path: list[str]  # goes at the end of each worker's
    wants_records: bool  # the caller has a report


@dataclass
class WorkerResult(RankResult):
    host: str
    address: str
    caveats: list[str]
    recorded: RankRecords


@dataclass
class Assignment:
    device: str
    packages: dict[str, str]
    import_path: list[str]
    wants_records: bool
    mailbox: Any  # a ray.util.queue.Queue of (rank, Beat | WorkerResult | KitError)


def prepare(assignment: Assignment) -> None:
    """Compare the packages and load the vendor's back end, before the process group starts."""
    rank, _, host = _whereabouts()
    assignment.mailbox.put((rank, Beat(host)))
    try:
        ray_packages.compare(assignment.packages, ray_packages.installed(), host)
        device_class(assignment.device).load()
    except Exception as error:
        assignment.mailbox.put((rank, portable_error(error, f"Rank {rank} on {host}")))
        raise


def work(assignment: Assignment, function: bytes) -> None:
    """Call the function. It never raises, so a failure that Ray sees is a death and no echo."""
    number, address, host = _whereabouts()

    def send(message: object) -> None:
        assignment.mailbox.put((number, message))

    heartbeat = Heartbeat(host, send)
    heartbeat.start()
    recording = RecordFolder(assignment.wants_records and number == 0)
    try:
        caveats = ray_packages.compare(assignment.packages, ray_packages.installed(), host)
        sys.path += [entry for entry in assignment.import_path if entry not in sys.path]
        device = open_device(assignment.device)
        from torch.distributed import get_world_size

        from kit.private.torch import default_store

        size = get_world_size()
        team = join_team(default_store(), number, size)
        # Only now, since the function's imports must follow the device's.
        run = pickle.loads(function)
        heartbeat.progress("its function")
        # At once: a rank that froze before its next beat would seem to be still starting.
        send(heartbeat.beat)
        content = serialize(run(Rank(number, size, host, device, heartbeat.progress, team)))
        info = DeviceInfo.of(device)
        send(WorkerResult(content, info, host, address, caveats, recording.collect()))
    except BaseException as error:
        send(portable_error(error, f"Rank {number} on {host}"))


def _whereabouts() -> tuple[int, str, str]:
    import ray.train

    address = ray.util.get_node_ip_address()
    host = node_name(address, ray.get_runtime_context().get_node_id())
    return ray.train.get_context().get_world_rank(), address, host
