"""Pay for the imports once, and fork for each row, whose crash or hang ends only itself."""

from __future__ import annotations

import gc
import importlib
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

import psutil
import torch

from kit.checks.judge import judge
from kit.devices import device_class, open_device
from kit.devices.info import DeviceInfo
from kit.errors import InputError
from kit.launch.child import send_error, send_result
from kit.records import FILES_VARIABLE, write_record
from kit.results import Architecture, Finding, Status
from kit.supervision import Exit
from kit.watcher.operators.confirming import sharing_imports
from kit.workloads.sweep.messages import BUILT, PLACE, RUNS, ChosenRows, SavedRow, SweepRequest

_FORK = multiprocessing.get_context("fork")


def run_sweep(request: SweepRequest, noun: str, rows: ModuleType) -> None:
    """Send the parent the `ChosenRows`, and then run them.

    The module `rows` has `select`, the `LATE_IMPORTS`, and a `RowProcess` named Row.
    """
    types, named = rows.select(request.types)
    index, parts = request.part
    types = types[index - 1 :: parts]
    for name in (*device_class(request.device).vendor_modules, *rows.LATE_IMPORTS):
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    probe = _FORK.Process(target=_probe, args=(request.device, types, named))
    probe.start()
    probe.join()
    if probe.exitcode:
        raise InputError(
            f"The process that opened {request.device} {Exit(probe.exitcode).describe()}."
        )
    with sharing_imports():
        _run_rows(request, types, rows.Row.run, f"{noun}s")


def _probe(device: str, types: list[str], named: list[str]) -> None:
    """Open the device in a fork of its own, since one that is open does not survive a fork."""
    try:
        send_result(ChosenRows(DeviceInfo.of(open_device(device)), types, named))
    except Exception as error:
        send_error(error, f"The process that opened {device}", prefix=False)
        sys.exit(1)


def _run_rows(
    request: SweepRequest, types: list[str], examine: Callable[..., None], scripts: str
) -> None:
    adapter = device_class(request.device)
    is_shared = adapter.ray_resource is None and not adapter.serves_one_process
    width = torch.get_num_threads() if is_shared else 1
    earlier = (SavedRow.read(request.folder, name) for name in types)
    waiting = [saved.row.model_type for saved in earlier if saved.doing or saved.was_cut]
    for name in (name for name in types if name not in waiting):
        _publish(request, SavedRow.read(request.folder, name), scripts)
    running: dict[str, tuple[BaseProcess, float]] = {}
    while waiting or running:
        while waiting and len(running) < width:
            name = waiting.pop(0)
            SavedRow(Architecture(name)).write(request.folder)
            process = _FORK.Process(target=examine, args=(request, name))
            process.start()
            running[name] = process, time.monotonic()
            write_record("progress", f"{name}, {len(types) - len(waiting)} of {len(types)}")
        wait([process.sentinel for process, _ in running.values()], 0.25)
        for name, (child, started) in [*running.items()]:
            seconds = time.monotonic() - started
            if (ending := _ending(request, child, seconds)) is not None:
                del running[name]
                _publish(request, _closed(request, name, ending, seconds), scripts)


def _ending(request: SweepRequest, process: BaseProcess, seconds: float) -> str | None:
    """Return how the row's process ended, and end one that is over a limit. None if it goes on."""
    if not process.is_alive():
        return Exit(process.exitcode).describe()
    try:
        memory = psutil.Process(process.pid).memory_info()
    except psutil.Error:
        return None
    if seconds > request.row_seconds:
        ending = f"took over {request.row_seconds:g} s (-p row_seconds)"
    elif memory.rss - getattr(memory, "shared", 0) > request.row_gigabytes * 1e9:
        ending = f"took over {request.row_gigabytes:g} GB (-p row_gigabytes)"
    else:
        return None
    process.kill()
    process.join()
    return ending


def _closed(request: SweepRequest, name: str, ending: str, seconds: float) -> SavedRow:
    saved = SavedRow.read(request.folder, name)
    row = saved.row
    if saved.doing == BUILT:
        row.unbuilt = f"While it was built, its process {ending}."
    elif saved.doing:
        detail = f"In the check {saved.doing}, its process {ending}."
        with suppress(OSError):
            detail = f"{detail} {(request.folder / name / PLACE).read_text('utf-8')}".strip()
        finding = Finding(f"{name}: {saved.doing}", exception=f"ProcessError: it {ending}")
        finding.detail = detail
        earlier = [f for check in row.checks if check.name == RUNS for f in check.findings]
        # A pass so far covers only some of the row's models.
        others = [c for c in row.checks if c.name != RUNS and c.status is not Status.PASSED]
        row.checks = [judge(RUNS, [finding, *earlier], detail), *others]
    saved.was_cut, saved.doing, row.seconds = bool(saved.doing), "", round(seconds, 2)
    saved.write(request.folder)
    return saved


def _publish(request: SweepRequest, saved: SavedRow, scripts: str) -> None:
    """Report a row at once, so that an interrupted run still has its finished rows."""
    row, files = saved.row, os.environ.get(FILES_VARIABLE)
    for name, script in row.reproducers.items() if files else ():
        path = Path(scripts, script)
        target = Path(files or "", path.parent)
        shutil.copytree((request.folder / script).parent, target, dirs_exist_ok=True)
        row.reproducers[name] = path.as_posix()
    for sentence in saved.workarounds:
        write_record("workaround", sentence)
    write_record("architecture", row)
