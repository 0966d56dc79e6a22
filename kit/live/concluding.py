"""Replays a block's steps at its end, and leaves the user's process as the block left it."""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kit.checks.judge import unjudged
from kit.checks.outcome import Outcome
from kit.checks.shortfall import too_few_steps
from kit.devices.info import DeviceInfo
from kit.errors import KitError
from kit.live.devices import generators_kept
from kit.live.options import Options
from kit.live.watcher import BlockWatcher
from kit.records import FILES_VARIABLE, RECORDS_VARIABLE, read_evidence
from kit.replay import draws
from kit.replay.loop.variables import variables_kept
from kit.replay.operation import Operation
from kit.results import Operators
from kit.watcher.patching import wrapped
from kit.watcher.replays import cause_of

_HIDDEN_AUTOCAST = (
    "Code that was compiled before the block lowers its precision inside, where the kit cannot "
    "see to what. Call torch.compile inside the block, or enter autocast around the compiled call."
)


@dataclass
class Concluded:
    outcome: Outcome
    operators: Operators | None = None
    files: Path | None = None  # a private folder, with the reproducers that `operators` names
    excerpts: list[str] = field(default_factory=list)  # of the user's text


def conclude(watcher: BlockWatcher, options: Options) -> Concluded:
    """Run the table of checks. Call it on every rank, once the watcher is closed."""
    problem: KitError | None = None
    if watcher.failure or not (options.may_be_short and watcher.has_evidence):
        problem = too_few_steps(watcher, "The block", "Put the training inside it.")
    found, team = Concluded(Outcome()), watcher.sharding.team
    try:
        if len(set(team.gather(watcher.taken, "the end"))) > 1:
            problem = KitError("The ranks took different numbers of steps in the block.")
        elif watcher.has_evidence:
            with _without_trace(watcher), _records_in(found):
                found.outcome = _checked(watcher, options.place)
        found.outcome.device = DeviceInfo.of(watcher.device)
    except Exception as failure:
        team.leave()
        problem = problem or KitError(cause_of(failure))
    found.outcome.error = problem
    return found


def _checked(watcher: BlockWatcher, place: str) -> Outcome:
    lowered = []

    def entering(call: Operation) -> Any:
        lowered.append(call.args[0]._enabled)
        return call.run()

    with wrapped(torch.autocast, "__enter__", entering):
        outcome = watcher.conclude(place)
    if watcher.precompiled.was_called and any(lowered) and outcome.precision == "float32":
        unsure = set(outcome.failing) - {"updates"}
        outcome.checks = [
            unjudged(check.name, _HIDDEN_AUTOCAST) if check.name in unsure else check
            for check in outcome.checks
        ]
    return outcome


@contextmanager
def _without_trace(watcher: BlockWatcher) -> Iterator[None]:
    place = watcher.device.torch_device
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the loop has given them once, and one may be an error
        undo.enter_context(torch.inference_mode(False))  # the block may stand in such a context
        undo.enter_context(torch.enable_grad())
        for kind in filter(torch.amp.is_autocast_available, {"cpu", place.type}):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        undo.enter_context(generators_kept(place))
        undo.callback(draws.set_host_random_state, draws.host_random_state())
        undo.enter_context(variables_kept(watcher.watched.steps))
        yield


@contextmanager
def _records_in(found: Concluded) -> Iterator[None]:
    """Give the checks a private folder for their files, which stays only if they write any."""
    folder = Path(tempfile.mkdtemp(prefix="kit-watch-"))
    records = folder / "records.jsonl"
    try:
        with mock.patch.dict(os.environ):
            os.environ |= {FILES_VARIABLE: str(folder), RECORDS_VARIABLE: str(records)}
            yield
        written = read_evidence(records)
        found.operators, found.excerpts = written.operators, written.excerpts
    finally:
        records.unlink(missing_ok=True)
        if found.operators and any(folder.iterdir()):
            found.files = folder
        else:
            shutil.rmtree(folder)
