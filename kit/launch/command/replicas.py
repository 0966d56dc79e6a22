"""Give each replica of `torch_xla.launch` a session, whether it is a process or a thread."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from kit.checks.outcome import Outcome
from kit.checks.purposes import watcher_for
from kit.devices import open_device
from kit.errors import KitError, ScriptError
from kit.launch.channel import parent_folder
from kit.launch.command.endings import Endings
from kit.launch.command.entering import LAUNCH_VARIABLE, EnteredProcess
from kit.launch.command.leaving import ended_early
from kit.launch.command.membership import Membership
from kit.launch.command.messages import Ended, TrainingBegan
from kit.launch.command.session import Session
from kit.launch.xla.replicas import thread_settings
from kit.replay.team import TeamError
from kit.watcher.replica import Replica

_STUCK = ScriptError(
    "XLA's all-reduce of one number never completed, so the replicas cannot train together.",
    "On the CPU runtime, torch_xla 2.5.1 has that fault and 2.9.0 does not.",
)
_ONE_GENERATOR = (
    "The replicas are threads, which share torch's generator on the host. So one seed does not "
    "give them equal weights: xm.broadcast_master_param does."
)


class ReplicaSession(Session):
    def __init__(self, process: EnteredProcess) -> None:
        super().__init__(process)
        assert process.session
        process.session.leave()
        self.device = open_device(self.request.device, full_precision=False)
        store = parent_folder() / f"replicas-{os.environ[LAUNCH_VARIABLE]}"
        self.replica = Replica(self.device, store, partial(process.send, _STUCK))
        self.member = Membership(self.replica.rank, self.replica.size, process.send)

    def run(self, program: Callable[[], Any]) -> Any:
        """Watch the replica's function, and conclude before its thread is joined."""
        with self.replica as replica:
            self.watcher = watcher_for(self.request, self.device, self._stop, replica.team)
            if replica.threads > 1:
                self.watcher.caveats.append(_ONE_GENERATOR)
                self.device.report_workaround(thread_settings(replica.threads)[1])
            if replica.is_first_here:
                self.process.send(TrainingBegan(has_shared_weights=False))
            replica.watch(self.watcher.__enter__())
            return Endings(lambda: self.process.program, self.end).run_to_end(program)

    def end(self, error: KitError | None) -> None:
        if not error:
            self._meet()
        super().end(error)

    def _conclude(self, ending: str, error: KitError | None = None) -> Outcome:
        self._meet()  # or closing the watcher takes a hook from under another thread's optimizer
        return super()._conclude(ending, error)

    def _meet(self) -> None:
        try:
            self.replica.team.gather(None, "the last step")
        except TeamError:
            self._fail(ended_early(self.replica.rank))

    def _send(self, ended: Ended) -> None:
        """Send one ending for each process, and one outcome for all."""
        if self.replica.is_first_here:
            super()._send(replace(ended, outcome=None) if self.replica.rank else ended)

    def _await_end(self) -> NoReturn:
        if not self.replica.is_first_here:
            threading.Event().wait()
        super()._await_end()
