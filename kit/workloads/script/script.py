"""A user's script as a watched loop. Nothing here imports torch."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from kit.checks.outcome import Outcome
from kit.errors import InputError, ScriptError
from kit.imports import import_meanwhile
from kit.isolation import listing
from kit.launch.command.messages import Request
from kit.launch.command.starting import Starter
from kit.launch.process import log_end
from kit.records import record_traceback, write_record
from kit.results import Check, Status
from kit.workloads.watched import WatchedLoop

_OF_THE_END = ("checked steps", "ending", listing.TITLE)
_LOGGED_CHARACTERS = 8000


class Script(WatchedLoop):
    """Run a script, or a `module` or `command`, under the watcher, with its writes held back.

        script = Script("train.py", ["--lr", "3e-4"], "cpu", checked_steps=[100, 101])
        script.train()
        checks.run(script, "gradients")

    The options are the parameters of notebooks/script.ipynb.
    """

    plan: Request

    def __init__(self, script: str, arguments: list[Any], device: str, **options: Any) -> None:
        if options.get("module") or options.get("command"):
            script = ""
        elif not os.path.isfile(script):
            raise InputError(f"There is no script {script!r}.", "Set `script` to its path.")
        request = Request(script, list(map(str, arguments)), device, **options)
        self._starter = Starter(request)
        self._is_real = False  # the first run was the start for `to_end`
        super().__init__(request, lambda request: self._starter.run(request)[0])

    def first_run(self) -> Outcome:
        import_meanwhile("matplotlib.figure")
        rehearsed = self._start_and_show(replace(self.plan, to_end=False))
        # The real start can be judged where a write cut the rehearsal short.
        self._is_real = bool(self.plan.to_end and self._starter.refusal and rehearsed.error)
        return self._start_and_show(self.plan) if self._is_real else rehearsed

    def run_to_end(self) -> list[Check]:
        """Under `to_end`, start the script for real, and return what that start judged.

        It comes last, so that every other start sees the files as they were.
        """
        if not self.plan.to_end or self._is_real:
            return []
        real = self._start_and_show(replace(self.plan, equivalences=False))
        write_record(
            "observed", {key: real.observed[key] for key in _OF_THE_END if key in real.observed}
        )
        self.outcome.error = self.outcome.error or real.error
        return [c for c in real.checks if c.name in self.names and c.status is not Status.SKIPPED]

    def _start_and_show(self, request: Request) -> Outcome:
        write_record("progress", f"Starting {'the command' if request.command else request.name}")
        outcome, output = self._starter.run(request)
        print(output, end="")
        if outcome.error:
            record_traceback(outcome.error)
        if isinstance(outcome.error, ScriptError):
            log_end(output, _LOGGED_CHARACTERS)
        return outcome
