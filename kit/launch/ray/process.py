"""Starting Ray's driver as a process of its own, and ending it.

Ray reads its settings when it is imported, and a private Ray needs a HOME of its own. A job that
is stuck can also be left behind this way, which `TorchTrainer.fit` does not allow.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import secrets
import site
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import kit
from kit.devices import device_class
from kit.errors import InputError, KitError
from kit.records import RECORDS_VARIABLE, write_record
from kit.supervision import private_folder

PACKAGE = Path(kit.__file__).parent
_EXIT_SECONDS = 30
_DYING_SECONDS = 10
# Ray puts sockets some 70 characters below its folder, and their paths end at 107 (macOS: 103).
_LONGEST_TEMP_PATH = 16


@dataclass
class Order:
    device: str
    address: str | None  # None: a private Ray
    function: bytes | None = None  # None: only look at each node
    ranks: int = 1
    nodes: int = 1
    stall_timeout: float = 300
    # Filled in by `call_driver`.
    folder: str = ""
    variables: dict[str, str] = field(default_factory=dict)  # for the workers
    import_path: list[str] = field(default_factory=list)  # of the caller, for a private Ray


def call_driver(order: Order) -> Any:
    if importlib.util.find_spec("ray") is None:
        raise InputError("Ray is not installed in this stack.", "Add it: --with 'ray[train]'.")
    with private_folder(_LONGEST_TEMP_PATH) as folder:
        order.folder = str(folder)
        order.variables = device_class(order.device).environment()
        variables = _driver_variables(order.variables)
        if order.address is None:
            variables |= private_variables(folder)
            # Workers find the user's caches and tokens as usual.
            order.variables = order.variables | {"HOME": str(Path.home())}
            order.import_path = [os.path.abspath(entry) for entry in sys.path]
        return _converse(order, variables)


def _driver_variables(device_variables: dict[str, str]) -> dict[str, str]:
    withheld = (RECORDS_VARIABLE, "RAY_ADDRESS")
    variables = {name: value for name, value in os.environ.items() if name not in withheld}
    paths = filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")])
    return variables | {
        **device_variables,
        "PYTHONPATH": os.pathsep.join(paths),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_TRAIN_V2_ENABLED": "1",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, for retries that we refuse
        "RAY_COLOR_PREFIX": "0",
    }


def private_variables(home: Path) -> dict[str, str]:
    """What keeps a Ray on loopback, closed to other users, and from contacting anything."""
    # Without this file Ray's head asks each cloud's metadata service which cloud it is in.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def _converse(order: Order, variables: dict[str, str]) -> Any:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        # -c would put the current folder first on the path, where it could hide a package.
        code = "import sys; del sys.path[0]; from kit.launch.ray.driver import main; main()"
        driver = subprocess.Popen(
            [sys.executable, "-c", code, str(theirs.fileno())],
            env=variables,
            stdin=subprocess.PIPE,  # its end tells the driver to leave, also if we are killed
            stdout=2,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        ours.send(order)
        while (message := ours.recv())[0] == "progress":
            write_record("progress", message[1])
    except (EOFError, ConnectionError):
        message = "error", KitError("Ray's driver ended without a word.", "The log has its output.")
    finally:
        _stop(driver)
        ours.close()
    if message[0] == "error":
        raise message[1]
    return message[1]


def _stop(driver: subprocess.Popen[bytes]) -> None:
    process = psutil.Process(driver.pid)
    family = [process, *process.children(recursive=True)]
    assert driver.stdin
    driver.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        driver.wait(_EXIT_SECONDS)
    kill_all(family)
    driver.wait()


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    # A killed worker keeps its card and memory until the system has taken it down.
    give_up = time.monotonic() + _DYING_SECONDS
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < give_up:
                time.sleep(0.01)
