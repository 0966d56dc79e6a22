"""The kernel's side: starts torchrun, has its ranks call functions, and says who is to blame."""

from __future__ import annotations

import json
import os
import pickle
import socket
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from kit.devices import Device, device_class, open_device
from kit.errors import InputError, KitError
from kit.isolation import Isolation
from kit.launch import watch
from kit.launch.process import start_supervised
from kit.launch.torchrun.member import STACK_SIGNAL, Answer, Hello, Member, device_here
from kit.launch.torchrun.rendezvous import Rendezvous
from kit.records import DEADLINE_VARIABLE, write_record
from kit.supervision import Exit, private_folder

_HERE = Path(__file__).parent
_SECONDS_TO_REPORT = 6  # before the kernel's own deadline
_SECONDS_TO_NOTICE = 2  # for torchrun, that a rank has died
_SECONDS_TO_LEAVE = 30
_LOGGED_CHARACTERS = 16000


class Ranks:
    """They start at once, and stay until `close`, an error or the kernel's end.

    `rendezvous` has torchrun's options for joining other nodes; None keeps to this one. It is an
    error if, for `stall_timeout` seconds, no rank computes or starts a collective. Inside a
    function that the ranks call, this object is that rank's own device. The ranks import the
    modules in `preload` while the kernel does its own imports.
    """

    def __init__(
        self,
        device: str,
        ranks: int = 2,
        rendezvous: Mapping[str, Any] | None = None,
        stall_timeout: float = 300,
        process_group: bool = True,
        preload: Sequence[str] = (),
        isolation: Isolation | None = None,
    ) -> None:
        self.adapter = device_class(device)
        if not self.adapter.runs_under_torchrun:
            raise InputError(
                f"The kit does not run {device} under torchrun.",
                "bert-multi and llama-fsdp check its own ways to use several devices.",
            )
        self.name, self.size = self.adapter.name, ranks
        self.stall_timeout = watch.checked_timeout(stall_timeout)
        self.rendezvous = Rendezvous(ranks, rendezvous)
        self.workarounds: list[str] = []
        self.output = ""  # of the ranks on this node, once they have ended
        self._description: dict[str, str] = {}
        self._lines: dict[Connection, Hello] = {}
        self._wants_group = process_group
        self._start(device, preload, isolation)

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return device_here, ()

    def __repr__(self) -> str:
        return f"{self.size} rank(s) of {self.name} on {self.rendezvous.nodes} node(s)"

    def call(self, function: Callable[[Member], Any]) -> list[Any]:
        """What it returns on each rank, of every node, in order."""
        if not self._end.alive:
            raise KitError("The ranks have ended.", "Run the cell that starts them again.")
        if self._wants_group:
            self._wants_group = False
            self.call(_start_group)
        pickled = watch.pickled(function)
        try:
            answers = self._answers(pickled)
        except BaseException:
            self._stop()
            if sys.__stderr__:  # the case's page opens the end of the log
                lines = self.output[-_LOGGED_CHARACTERS:].split("\n")
                print(
                    *lines[len(self.output) > _LOGGED_CHARACTERS :], sep="\n", file=sys.__stderr__
                )
            raise
        self._description = watch.merged([answer.description for answer in answers])
        for sentence in (sentence for answer in answers for sentence in answer.workarounds):
            if sentence not in self.workarounds:
                self.workarounds.append(sentence)
                write_record("workaround", sentence)
        return [pickle.loads(answer.result) for answer in answers]

    def close(self) -> None:
        if self._end.alive and len(self._lines) == self.rendezvous.ranks_here:
            for line in self._lines:
                with suppress(OSError):
                    line.send_bytes(b"")
            if self.rendezvous.nodes > 1:  # the others may still need this node's store
                self._torchrun.wait(_SECONDS_TO_LEAVE)
        self._stop()

    def describe(self) -> dict[str, str]:
        if not self._description:
            self.call(lambda _: None)
        return self._description | {
            "ranks": f"{self.size} on {self.rendezvous.nodes} node(s), under torchrun",
            "process group": self.adapter.process_group_backend,
        }

    def own_memory(self) -> float | None:
        return self._memory

    @cached_property
    def _memory(self) -> float | None:
        return min(filter(None, self.call(lambda rank: rank.device.own_memory())), default=None)

    def _start(self, device: str, preload: Sequence[str], isolation: Isolation | None) -> None:
        held = ExitStack()
        self._end = weakref.finalize(self, held.close)
        self._folder = folder = held.enter_context(private_folder())
        self._door = held.enter_context(socket.socket(socket.AF_UNIX))
        self._door.bind(str(folder / "socket"))
        self._door.listen()
        command: list[str | Path] = [sys.executable, _HERE / "agent.py", folder / "death"]
        command += [*self.rendezvous.arguments(), f"--log-dir={folder / 'logs'}"]
        command += [_HERE / "rank.py", folder, device, *preload]
        environment = self.rendezvous.environment() | self.adapter.environment()
        if isolation:
            alone = self.rendezvous.nodes == 1  # other nodes may share the working folder
            writable = [*isolation.writable, folder]
            isolation = replace(isolation, writable=writable, takes_turns=alone)
        started = start_supervised(command, environment, 1e7, isolation=isolation)
        self._torchrun = held.enter_context(started)

    def _stop(self) -> Exit:
        ended = self._torchrun.stop()
        self.output = ended.output
        self._end()
        return ended

    def _answers(self, function: bytes) -> list[Answer]:
        deadline = float(os.environ.get(DEADLINE_VARIABLE) or "inf") - _SECONDS_TO_REPORT
        self._await_ranks(deadline)
        first = min(hello.rank for hello in self._lines.values())
        seen = watch.Watch(len(self._lines), self.stall_timeout, time.monotonic(), first)
        lines = dict(self._lines)
        for line in lines:
            with suppress(OSError):
                line.send_bytes(function)
        while True:
            has_ended = self._torchrun.wait(0)
            ready = wait(list(lines), 0.1)
            for line in [line for line in lines if line in ready]:
                try:
                    while line.poll():
                        seen.hear(lines[line].rank, line.recv(), time.monotonic())
                except (EOFError, OSError):
                    del lines[line]
            if not (seen.running or seen.errors):
                answers: list[Answer] = seen.outcomes[first]
                return answers
            # An error may be the echo of a death.
            if has_ended or (seen.errors and self._torchrun.wait(_SECONDS_TO_NOTICE)):
                raise self._death(seen)
            if seen.errors:
                raise seen.first_error(time.monotonic() - _SECONDS_TO_NOTICE)
            if stall := seen.stall(time.monotonic(), is_late=time.time() > deadline):
                raise KitError(f"{stall}\n\n{self._stacks()}")

    def _await_ranks(self, deadline: float) -> None:
        while len(self._lines) < self.rendezvous.ranks_here:
            if wait([self._door], 0.1):
                line = Connection(self._door.accept()[0].detach())
                self._lines[line] = line.recv()
            elif self._torchrun.wait(0):
                raise self._death(None)
            elif time.time() > deadline:
                raise KitError(
                    "torchrun started no ranks before the deadline.",
                    "With several nodes, run the same command on each.",
                )

    def _death(self, seen: watch.Watch | None) -> KitError:
        note = self._folder / "death"
        if seen and note.exists():
            rank, status = json.loads(note.read_text())
            return seen.death({rank: f"It {Exit(status).describe()}."})
        if seen and seen.running and not self._torchrun.stop().returncode:
            return seen.death(dict.fromkeys(seen.running, "It left with status 0."))
        if seen and seen.errors:
            return next(iter(seen.errors.values()))
        ended = self._torchrun.stop()
        last = ended.output.strip().rpartition("\n")[2]
        return KitError(f"torchrun {ended.describe()}: {last}", "The log has its output.")

    def _stacks(self) -> str:
        hellos = sorted(self._lines.values(), key=lambda hello: hello.rank)
        for hello in hellos:
            with suppress(OSError):
                os.kill(hello.pid, STACK_SIGNAL)
        time.sleep(0.5)
        texts = {h.rank: (self._folder / f"stack-{h.rank}").read_text() for h in hellos}
        # The main thread's comes last.
        return "\n".join(
            f"Rank {rank}: {text.rpartition(chr(10) * 2)[2] or 'no stack'}"
            for rank, text in texts.items()
        )


def open_target(
    device: str, ranks: int | None, rendezvous: Mapping[str, Any] | None = None
) -> Device | Ranks:
    """The device itself, unless a number of ranks is given."""
    return open_device(device) if ranks is None else Ranks(device, ranks, rendezvous)


def _start_group(rank: Member) -> None:
    from torch import distributed

    distributed.init_process_group(rank.device.process_group_backend)
