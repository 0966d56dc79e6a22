"""Watch one process from its import of torch, to its end or until the watcher has seen enough."""

from __future__ import annotations

import atexit
import faulthandler
import multiprocessing
import os
import sys
import threading
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any, NoReturn, cast
from unittest import mock

import torch
from torch.utils.data import DataLoader

from kit.checks.outcome import Outcome
from kit.checks.purposes import watcher_for
from kit.checks.shortfall import too_few_steps
from kit.devices import Device, device_class, open_device
from kit.devices.info import DeviceInfo
from kit.errors import KitError, ScriptError
from kit.isolation import ENTER_VARIABLE, listing
from kit.launch.child import portable_error
from kit.launch.command import rank_libraries, trackers
from kit.launch.command.crashes import crash, for_lack_of_memory, print_traceback
from kit.launch.command.entering import LOADER_VARIABLE, EnteredProcess
from kit.launch.command.late_device import LateDevice
from kit.launch.command.leaving import ended_early
from kit.launch.command.membership import Membership, place_in_variables
from kit.launch.command.messages import Ended, TrainingBegan
from kit.launch.process import seconds_left
from kit.private.torch import DisableTorchFunction, default_store
from kit.replay import threads
from kit.replay.operation import Operation
from kit.replay.team import TeamError
from kit.watcher.patching import wrapped
from kit.watcher.replays import cause_of

_RANK_VARIABLE = "KIT_RANK"  # so that a rank's helpers, which inherit RANK, are not taken for it
_IF_NONE = "Give it the arguments that make it train, after --."
_SECONDS_TO_DUMP = 4  # before the kernel's deadline


class Session:
    def __init__(self, process: EnteredProcess) -> None:
        self.process, self.request = process, process.request
        self._late = LateDevice(self.request.device, self._open_device)
        self.device = cast(Device, self._late)
        self.member: Membership | None = None
        self._is_training = self._is_deaf = False
        self._patches = ExitStack()

    def start(self) -> None:
        faulthandler.dump_traceback_later(max(seconds_left(_SECONDS_TO_DUMP), 0.1))
        self.watcher = watcher_for(self.request, self.device, self._stop)
        self.watcher.__enter__()
        patches = [
            wrapped(torch.autograd, "_engine_run_backward", self._backward),
            wrapped(DataLoader, "_get_iterator", _start_workers),
            rank_libraries.prepared(self.device, lambda: bool(self.member or place_in_variables())),
        ]
        if torch.distributed.is_available():
            groups = torch.distributed.distributed_c10d
            patches.append(wrapped(groups, "_update_default_pg", self._change_group))
        for patch in patches:
            self._patches.enter_context(patch)
        self._load_vendor()
        place = place_in_variables()
        if place and "LOCAL_RANK" in os.environ and os.environ.get(_RANK_VARIABLE) != str(place):
            os.environ[_RANK_VARIABLE] = str(place)
            self._join(*place)

    @property
    def has_work(self) -> bool:
        """Whether its end concerns the verdict, unlike a launcher's or a loader worker's."""
        return not self._is_deaf and bool(self._is_training or self.member or self.watcher.taken)

    def forked(self) -> None:
        self._is_deaf, self.member = self._is_deaf or self.watcher.has_begun, None

    def leave(self) -> None:
        """Watch no more, since each replica in this process gets a session of its own."""
        self._is_deaf = True
        self.watcher.close()

    def end(self, error: KitError | None) -> None:
        """Conclude, now that the program has ended, with `error` if it crashed."""
        watcher = self.watcher
        if not error and (swallowed := watcher.swallowed.error):
            print_traceback(swallowed)
            error = crash(self.process.program, swallowed, is_caught=True)
        if error and watcher.is_observing:
            error = for_lack_of_memory(error)
        if not error:
            watcher.end_if_over()
        elif watcher.is_past_plan and not self.member:
            # It may be the final save or upload, which the plan never meant to reach.
            watcher.warnings.append(f"After the checked and timed steps: {error.cause}")
            self._stop()
        if error and self.member:
            self._fail(watcher.compiler.refusal or error)
        if self.member:
            self.member.announce_end()
        if watcher.taken or (watcher.step and watcher.step.writer.backwards) or error:
            ending = "The script crashed." if error else "The script ran to its end."
            self._send(Ended(self.process.program, self._conclude(ending, error)))
        else:
            self._send(
                Ended(
                    self.process.program,
                    error=too_few_steps(watcher, self.process.program, _IF_NONE),
                )
            )
        if self.member and not self.request.to_end:
            atexit.register(os._exit, 0)  # a library's exit handler may wait for ranks that left

    # Becoming a rank, and a process that trains.

    def _load_vendor(self) -> None:
        """Import what a program may count on, and take no device."""
        with suppress(Exception):  # opening the device says what is wrong
            device_class(self.request.device).load()
            for name in self.process.setup.vendor_modules:
                import_module(name)

    def _open_device(self) -> Device:
        try:
            with self.watcher.pause_recording():
                return open_device(self.request.device, full_precision=False)
        except KitError as error:
            self._send(Ended(self.process.program, Outcome(error=error), is_stopped=True))
            self._await_end()

    def _change_group(self, call: Operation) -> None:
        group, member = call.args[0], self.member
        if member and group is None:
            member.departures.count()
            if not self._is_training:  # a later group may need its port
                member.store = None
        call.run()
        if group is not None and not (self._is_training or self._is_deaf):
            # A rank that makes a group of its own is still one of those that were started.
            places = filter(None, [(group.rank(), group.size()), place_in_variables()])
            self._join(*max(places, key=lambda place: place[1]))
            if self.member and self.member.size == group.size():
                self.member.store = default_store()

    def _join(self, rank: int, size: int) -> None:
        is_known = self.member and (self.member.rank, self.member.size) == (rank, size)
        if not is_known and (size > 1 or self.request.ranks):
            self.member = Membership(rank, size, self.process.send)
            self.watcher.join_ranks(rank, size, self.member.connect)
            self.member.announce()

    def _backward(self, call: Operation) -> Any:
        if not (self._is_training or self._is_deaf):
            with self.watcher.pause_recording():
                self._begin_training()
        return call.run()

    def _begin_training(self) -> None:
        if not self.member and (place := place_in_variables()):
            self._join(*place)
        self._late.open()
        self._is_training, self.process.endings.last_exit = True, None
        self.watcher.timer.clear()  # with the device's counters
        held = self.watcher.names.held()
        self.process.send(TrainingBegan(any(map(_is_in_shared_memory, held))))

    # Concluding.

    def _stop(self) -> NoReturn:
        """Conclude at once: an exception would run the program's `finally` blocks and handlers."""
        try:
            self.process.endings.has_ended = True
            for kind in {"cpu", self.device.torch_device.type}:  # the next step may have begun
                if torch.amp.is_autocast_available(kind):
                    torch.set_autocast_enabled(kind, False)
            outcome = self._conclude(
                f"The kit stopped the script after step {self.watcher.number}."
            )
            self._send(Ended(self.process.program, outcome, is_stopped=True))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        self._await_end()

    def _conclude(self, ending: str, error: KitError | None = None) -> Outcome:
        watcher, name, outcome = self.watcher, self.process.program, Outcome()
        problem = error or self._in_other_environment() or too_few_steps(watcher, name, _IF_NONE)
        observed = {"ending": ending, "trackers": trackers.NOTICE} | listing.held_back()
        with suppress(RuntimeError):  # for a mode that another thread has entered
            watcher.close()
        try:
            if self.member:
                self._end_together()
            if watcher.has_evidence:
                # The variable is for a reproducer's trial.
                with threads.alone(), mock.patch.dict(os.environ, {ENTER_VARIABLE: ""}):
                    outcome = watcher.conclude(name)
        except Exception as failure:
            if self.member:
                self._fail(failure)
            problem = problem or ScriptError(cause_of(failure))
        outcome.observed |= observed
        outcome.device = DeviceInfo.of(self.device)
        outcome.error, outcome.crashed = watcher.compiler.refusal or problem, error is not None
        if error and not watcher.compiler.refusal and watcher.compiler.account.backends:
            outcome.account = watcher.compiler.account
        return self._of_all_ranks(outcome) if self.member else outcome

    def _in_other_environment(self) -> ScriptError | None:
        """Return an error if the report's packages are not those that trained."""
        own = os.path.join(os.path.realpath(self.process.setup.prefix), "")
        paths = (os.path.join(os.path.realpath(path), "") for path in [sys.prefix, *sys.path])
        if any(path.startswith(own) for path in paths):
            return None
        return ScriptError(
            f"{self.process.program} trained in {sys.prefix}, and not in the case's environment.",
            f"Give --python {sys.executable}, or let the command use the `python` on its PATH.",
        )

    def _end_together(self) -> None:
        """Raise unless all ranks have taken the same steps."""
        team, taken = self.watcher.watched.team, self.watcher.taken
        try:
            counts = team.gather(taken, "the end")
        except TeamError:
            counts = None  # another rank is in a checked step
        if counts is None or min(counts) == taken < max(counts):
            raise ended_early(team.rank)
        if len(set(counts)) > 1:
            threading.Event().wait()  # for the error of the rank that ended first

    def _of_all_ranks(self, own: Outcome) -> Outcome:
        """Return rank 0's, on every rank, so that each node's kernel gets it."""
        assert self.member
        team, self.member.is_over = self.watcher.watched.team, True
        mine = None if team.rank else own, own.device
        outcomes, devices = zip(*team.gather(mine, "the outcome"), strict=True)
        outcome: Outcome = outcomes[0]
        outcome.device = DeviceInfo.merge(devices)
        return outcome

    def _fail(self, error: BaseException) -> NoReturn:
        """Report a rank's error, and stay: its end would fail the others, and hide the cause."""
        assert self.member
        told, account = portable_error(error, self.member.name), self.watcher.compiler.account
        if isinstance(told, ScriptError) and account.backends:
            told.account = account
        self.process.send(told)
        self._await_end()

    def _send(self, ended: Ended) -> None:
        is_worker = multiprocessing.parent_process() is not None
        ended.outermost = self.process.outermost
        ended.is_main = not is_worker and threading.current_thread() is threading.main_thread()
        self.process.send(ended)

    def _await_end(self) -> NoReturn:
        with suppress(BaseException):  # a loader raises when its workers are killed
            while self.process.parent().receive() != str(os.getpid()).encode():
                pass
            os._exit(0)  # the shell goes on to its next training
        os._exit(1)


def _start_workers(call: Operation) -> Any:
    os.environ[LOADER_VARIABLE] = "1"
    try:
        return call.run()
    finally:
        os.environ.pop(LOADER_VARIABLE, None)


def _is_in_shared_memory(weight: torch.Tensor) -> bool:
    with DisableTorchFunction():
        return type(weight) is torch.nn.Parameter and weight.is_cpu and weight.is_shared()
