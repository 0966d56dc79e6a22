"""Ray's driver: joins or starts a cluster, carries out one order, and leaves nothing behind."""

from __future__ import annotations

import logging
import os
import shutil
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn
from urllib.parse import urlsplit

import psutil

from kit.devices import device_class
from kit.errors import InputError, KitError
from kit.launch.ray.process import PACKAGE, Order, kill_all

_CONNECT_SECONDS = 10


def main() -> None:
    os.set_inheritable(int(sys.argv[1]), False)
    caller = Connection(int(sys.argv[1]))
    order: Order = caller.recv()
    threading.Thread(target=_leave_with_caller, args=(order,), daemon=True).start()
    try:
        answer = "result", _carry_out(order, caller)
    except KitError as error:
        answer = "error", error
    except Exception as error:
        traceback.print_exc()
        answer = "error", KitError(f"Ray failed: {type(error).__name__}: {error}")
    caller.send(answer)
    threading.Event().wait()


def _carry_out(order: Order, caller: Connection) -> Any:
    if order.address is None:
        caller.send(("progress", "Starting a private Ray"))
        _start_private(order)
    else:
        caller.send(("progress", f"Joining Ray at {order.address}"))
        _join(order, order.address)
    if order.function is None:
        from kit.launch.ray.doctor import examine_nodes

        return examine_nodes(order)
    from kit.launch.ray.job import run_job

    return run_job(order, lambda text: caller.send(("progress", text)))


def _start_private(order: Order) -> None:
    adapter = device_class(order.device)
    # This host is the only node, so a missing vendor package is named before Ray starts.
    adapter.load()
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=order.ranks,  # a count for the scheduler: ranks may share cores
        resources={"TPU": 0},  # on finding a TPU, Ray asks the cloud's metadata service about it
        logging_level=logging.WARNING,
        runtime_env={"env_vars": order.variables},
        _temp_dir=order.folder,
    )


def _join(order: Order, address: str) -> None:
    own_address = None if address == "auto" else _reach(address)
    import ray

    try:
        ray.init(
            address=address,
            logging_level=logging.WARNING,
            runtime_env={"py_modules": [str(PACKAGE)], "env_vars": order.variables},
            _node_ip_address=own_address,
        )
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot join Ray at {address}: {error}",
            "Run the kit on one of the cluster's nodes, in the stack that started Ray there.",
        ) from error


def _reach(address: str) -> str | None:
    """This host's address as the head sees it. Ray would retry a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not (parts.hostname and parts.port):
            raise ValueError(address)
    except ValueError as error:
        raise InputError(
            f"{address!r} is not the address of a Ray head.",
            "Use HOST:PORT as `ray start --head` prints it, or auto; not ray:// or http://.",
        ) from error
    try:
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as line:
            own: str = line.getsockname()[0]
    except OSError as error:
        raise InputError(
            f"Nothing answers at {address}: {error}.", "Check it with `ray status --address`."
        ) from error
    # A head that is reached through loopback may still go by another address.
    return None if own.startswith("127.") or own == "::1" else own


def _leave_with_caller(order: Order) -> NoReturn:
    """A cluster ends a job's workers when its driver goes. A private one goes with the driver."""
    os.read(0, 1)
    for _ in range(2):  # Ray may be starting a process just now
        family = psutil.Process().children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.suspend()
    kill_all(family)
    shutil.rmtree(order.folder, ignore_errors=True)
    os._exit(0)
