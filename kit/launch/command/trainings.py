"""Make one outcome of a command's trainings, of which there may be none, or several."""

from __future__ import annotations

import re
import shlex
import signal
from dataclasses import replace

from kit.checks.outcome import Outcome
from kit.errors import DeviceUnavailableError, InputError, KitError, ScriptError
from kit.launch.command.following import Follower
from kit.launch.command.messages import OWN_NEED, Ended, Request
from kit.launch.command.remainder import Remainder, remainder_after
from kit.results import Status
from kit.supervision import Exit

_GRAVEST_FIRST = (Status.FAILED, Status.ERROR)
_ECHO = re.compile(r"raised \w*(Process|Child)|exited with")  # a launcher's, of its worker's crash
_TO_END = "Check each by itself, or give -p to_end=true, which runs the whole command for real."


class Trainings:
    """With `may_go_on`, a shell may pass from a training that was stopped to the next one."""

    def __init__(self, request: Request, follower: Follower, may_go_on: bool) -> None:
        self._request, self._follower, self._may_go_on = request, follower, may_go_on
        self._went_on = False

    def wants_another(self) -> bool:
        """Return whether another follows, with nothing on the way that could do harm."""
        rest, last = self._remainder(), self._ended[-1]
        is_safe = self._may_go_on and rest.is_harmless and last.is_main
        goes_on = is_safe and bool(rest.trainings) and not self._has_one_reference
        self._went_on |= goes_on
        return goes_on

    def worst(self) -> int:
        """Return the place of the training with the gravest result, or else of the first."""
        outcomes = [ended.outcome for ended in self._ended if ended.outcome]
        ranks = [
            (*(any(c.status is s for c in o.checks) for s in _GRAVEST_FIRST), bool(o.error))
            for o in outcomes
        ]
        return ranks.index(max(ranks)) if ranks else 0

    def outcome(self, place: int, ending: Exit) -> Outcome:
        """Return that training's, with whatever went wrong in the others or in the command."""
        ended = self._ended
        outcomes = [one.outcome for one in ended if one.outcome]
        found = outcomes[0 if self._has_one_reference else place :][:1]
        outcome = replace(found[0]) if found else Outcome()
        if failed := next((one for one in [outcome, *outcomes] if one.error), None):
            outcome.error, outcome.crashed = failed.error, failed.crashed
        elif error := self._error(ending, bool(found)):
            outcome.error, outcome.account = error, getattr(error, "account", outcome.account)
            outcome.crashed = bool(self._follower.error or error.raised or ending.returncode)
        if self._went_on and outcome.error and outcome.crashed:
            cause = f"{outcome.error} The kit had stopped an earlier training before its end."
            outcome.error, outcome.crashed = ScriptError(cause, _TO_END), False
        if len(outcomes) > 1 and outcome.scope:
            covers = " and ".join(one.scope.covers for one in outcomes if one.scope)
            shown = f"The command trains {len(outcomes)} times. This is the result of number "
            shown += f"{place + 1}, {ended[place].program}: no other has a worse one."
            outcome.scope = replace(
                outcome.scope, covers=covers, caveats=[shown, *outcome.scope.caveats]
            )
            outcome.warnings = list(dict.fromkeys(w for one in outcomes for w in one.warnings))
        if ended and ended[-1].is_stopped and outcome.scope and self._request.command:
            self._note_remainder(outcome, ended[-1].program)
        return outcome

    @property
    def _ended(self) -> list[Ended]:
        return [ended for _, ended in sorted(self._follower.ended.items())]

    @property
    def _has_one_reference(self) -> bool:
        """Whether the start is for `matches-pinned`, which compares the first training."""
        return self._request.purpose in ("save", "match")

    def _remainder(self) -> Remainder:
        command = f"{self._request.command} {shlex.join(self._request.arguments)}"
        programs = [(ended.program, ended.outermost) for ended in self._ended]
        return remainder_after(command if self._request.command else "", programs)

    def _note_remainder(self, outcome: Outcome, last: str) -> None:
        assert outcome.scope
        rest, ended = self._remainder(), f"The kit ended the command in {last}"
        if rest.commands:
            outcome.scope.caveats.append(f"{ended}. Nothing that comes after it has run.")
        if others := [name for name in rest.trainings if name != last]:
            cause = f"{ended}, and so did not reach {', '.join(others)}, which trains too."
            outcome.error = outcome.error or ScriptError(cause, _TO_END)
        elif rest.trainings or rest.is_in_loop:
            outcome.warnings.append(f"{ended}, which it would have started again. {_TO_END}")

    def _crash(self) -> KitError | None:
        """Return the last that a shell met, or the first rank's. A program may survive its own."""
        crashes = self._follower.crashes
        firsts = [pid for pid, crash in crashes.items() if crash.parent is None]
        if not firsts:
            return None
        blamed = firsts[0 if self._request.ranks else -1]
        while _ECHO.search(crashes[blamed].error.cause) and (
            workers := [pid for pid, crash in crashes.items() if crash.parent == blamed]
        ):
            blamed = workers[0]
        return crashes[blamed].error

    def _error(self, ending: Exit, has_trained: bool) -> KitError | None:
        follower, name = self._follower, self._request.name
        if isinstance(error := follower.error, DeviceUnavailableError | InputError | ScriptError):
            return error
        if error:
            told = ScriptError(error.cause, error.remedy)
            told.raised = error.raised
            return told
        if ending.timed_out:
            return ScriptError(f"{name} timed out.", "--timeout sets the deadline.")
        if follower.was_cut_short:
            return None
        if error := self._crash():
            return error
        if ending.returncode == -signal.SIGKILL:
            return ScriptError(f"{name} {ending.describe()}.", OWN_NEED)
        if ending.returncode:
            return ScriptError(f"{name} {ending.describe()}.", ending.last_words())
        if has_trained:
            return None
        return follower.idle or ScriptError(
            f"{name} exited, and took no optimizer step.",
            "Give it the arguments that make it train, after --. A Python that is started with -I, "
            "-E or -S, in a container or on another machine cannot be watched.",
        )
