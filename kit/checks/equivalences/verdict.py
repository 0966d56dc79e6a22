"""From an equivalence's pairs to its check."""

from __future__ import annotations

import copy
import io
import linecache
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import NoReturn

import torch
from torch import nn

from kit.checks.equivalences import decoding, losses, masking, paths, saving, traits
from kit.checks.equivalences.judging import BlindSpotError, Measured, UnjudgedError, measure
from kit.checks.equivalences.own_call.perturbing import PATH, own_call
from kit.checks.equivalences.pairs import DoesNotApplyError, LeftOut, Way, WayPair
from kit.checks.equivalences.rows import LONGEST_WINDOW
from kit.checks.equivalences.subject import Subject, subject_of
from kit.checks.judge import judge, not_applicable, unjudged
from kit.errors import AbsentError, headline
from kit.private.torch import DisableAutocast
from kit.records import record_traceback, write_record
from kit.replay import compiled, draws
from kit.replay.loop.playback import Playback
from kit.replay.loop.step import apart as in_own_thread
from kit.replay.loop.tape import UnreplayableError
from kit.replay.state import Tensors
from kit.results import COMPARED, NOT_COMPARED, Check, Finding, Status, share_of_limit
from kit.watcher.evidence import Evidence
from kit.watcher.probes.driver import Driver
from kit.watcher.ranks.recorder import as_one_process

Equivalence = Callable[[Subject], Iterator[WayPair | LeftOut]]
_FUNCTIONS: dict[str, Equivalence] = {
    function.__name__: function
    for function in (
        masking.causal, masking.padding, paths.attention, paths.checkpointing, decoding.cache,
        masking.packing, losses.loss, saving.reload, saving.merge,
    )
}  # fmt: skip
EQUIVALENCES = tuple(_FUNCTIONS)
_NEED_LONG_ROWS = ("causal", "padding", "attention", "cache")
_NO_MODEL = "The step trains no whole model of transformers or diffusers."
_NOTHING_SHOWN = {
    "padding": "No mask hides anything in the step's first batch.",
    "packing": "The step's first batch shows no packed documents.",
}
_REMEDY = "-p equivalences=false leaves these checks out."


class _RefusedError(BlindSpotError):
    """A library says that this model has no such path."""


@dataclass
class Failure:
    pair: WayPair
    tensor: str  # or nothing, where a way raises
    limit: float


@dataclass
class PairResults:
    """What one equivalence found, on one subject or on several."""

    name: str
    findings: list[Finding] = field(default_factory=list)  # one for each pair that was compared
    failing: list[Failure] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # for a stated blind spot
    errors: list[Finding] = field(default_factory=list)  # where the kit could not judge
    notes: list[str] = field(default_factory=list)  # on what does not apply
    warnings: list[str] = field(default_factory=list)  # of faults on paths that are not taken

    def add(self, other: PairResults) -> None:
        for name in ("findings", "failing", "not_compared", "errors", "notes", "warnings"):
            getattr(self, name).extend(getattr(other, name))

    def check(self) -> Check:
        missed = [f"Not compared: {reason}" for reason in dict.fromkeys(self.not_compared)]
        notes = " ".join([*missed, *dict.fromkeys(self.notes), *self.warnings])
        if not (self.findings or missed or self.errors):
            return not_applicable(self.name, notes)
        if self.findings:
            names = dict.fromkeys(finding.where.rpartition(", ")[2] for finding in self.findings)
            check = judge(
                self.name, self.findings, f"They agree: {', '.join(names)}. {notes}".strip()
            )
        else:
            check = Check(self.name, Status.SKIPPED, detail=notes)
        if self.errors and check.status is not Status.FAILED:
            check = unjudged(self.name, f"{self.errors[0].detail} {_REMEDY}")
            check.where = self.errors[0].where
        check.findings += self.errors  # so that no known fault beside them hides them
        left_out = len(self.not_compared) + len(self.errors)
        check.evidence = {COMPARED: len(self.findings), NOT_COMPARED: left_out}
        return check


def judge_equivalence(name: str, evidence: Evidence) -> Check | None:
    """Pass if the two ways of each pair agree. It is about the model alone, so rank 0 runs it."""
    with as_one_process() if evidence.has("spread") else nullcontext():
        return _judge_alone(name, evidence)


def _judge_alone(name: str, evidence: Evidence) -> Check | None:
    if not evidence.is_gathered("subject"):
        evidence.add(subject=find_subject(evidence))
    subject = evidence.subject
    if evidence.team.rank:
        return None
    if isinstance(subject, str):
        return unjudged(name, subject)
    outcome = PairResults(name, notes=[_NO_MODEL])
    if subject:
        subject.tokens_per_second = None
        outcome = examine(name, subject)
        if subject.tokens_per_second:
            write_record("decoding", subject.tokens_per_second)
    # A fault that the kit's own calls show is told once, so that its known entry explains all.
    if name in _NOTHING_SHOWN and all(share_of_limit(f) <= 1 for f in outcome.findings):
        _add_own_call(outcome, evidence)
    for warning in outcome.warnings:
        evidence.warn(warning)
    return outcome.check()


def _add_own_call(outcome: PairResults, evidence: Evidence) -> None:
    """Add what the call that a script really made shows. A recipe has no tape of it."""
    step, name = evidence.step, outcome.name
    if not isinstance(step.program, Playback):
        return
    if len(evidence.team.peers) > 1:
        outcome.notes.append(f"Without {PATH}: no rank can repeat it alone.")
        return
    driver = evidence.driver if evidence.has("driver") else Driver()
    try:
        with apart():
            own = in_own_thread(lambda: own_call(name, step, driver))
    except Exception as error:
        if evidence.team.size > 1:  # its loss may gather from the other ranks
            outcome.not_compared.append(f"{PATH}. On one rank alone it raises {headline(error)}")
        else:
            outcome.errors.append(_error(PATH, error))
        return
    notes = own.notes or [_NOTHING_SHOWN[name]] * (not (own.findings or own.warnings))
    if own.findings:
        outcome.notes = [note for note in outcome.notes if note != _NO_MODEL]
    outcome.add(PairResults(name, own.findings, notes=notes, warnings=own.warnings))


CHECKS = SimpleNamespace(**{name: partial(judge_equivalence, name) for name in _FUNCTIONS})


def find_subject(evidence: Evidence) -> Subject | str | None:
    """Return the step's model, or why it cannot be reached. Call it on every rank."""
    try:
        with evidence.team.together():
            step = evidence.step
            search = partial(subject_of, step.twin, step.program, step.start, evidence.device)
            return in_own_thread(lambda: search(step.under))
    except AbsentError:
        raise
    except Exception as error:
        traceback.print_exception(error)
        cause = error if isinstance(error, UnreplayableError) else headline(error)
        return f"The kit's copy of the step does not reach its model: {cause}"


def examine(name: str, subject: Subject) -> PairResults:
    outcome, runner = PairResults(name), _Runner(subject)
    on_cpu, spared = _Runner(subject.on_cpu) if subject.spares_compiler else runner, []
    write_record("progress", f"{subject.label}: {name}")
    with apart():
        try:
            for pair in _FUNCTIONS[name](subject):
                if name in _NEED_LONG_ROWS and subject.rows.is_cramped:
                    raise BlindSpotError("The model has too few positions to vary its rows.")
                is_spared = isinstance(pair, WayPair) and not pair.needs_device
                spared += [pair.name] * (is_spared and subject.spares_compiler)
                _add_pair(outcome, on_cpu if is_spared else runner, pair)
            if any(finding.where.endswith(decoding.TIMED) for finding in outcome.findings):
                subject.tokens_per_second = None if outcome.failing else decoding.speed(subject)
        except DoesNotApplyError as reason:
            outcome.notes.append(str(reason))
        except BlindSpotError as reason:
            outcome.not_compared.append(str(reason))
        except Exception as error:
            outcome.errors.append(_error(f"{subject.label}, {name}", error))
    if outcome.findings and spared:
        outcome.notes.append(f"On the CPU, as only library code differs: {', '.join(spared)}.")
    if outcome.findings and subject.caveat:
        outcome.notes.append(subject.caveat)
    window = traits.window(subject.model) or 0
    if name in _NEED_LONG_ROWS and outcome.findings and window > LONGEST_WINDOW:
        outcome.notes.append(f"No row reaches the edge of its window of {window} tokens.")
    return outcome


def _add_pair(outcome: PairResults, runner: _Runner, pair: WayPair | LeftOut) -> None:
    if isinstance(pair, LeftOut):
        outcome.notes.append(f"Without {pair.name}: {pair.reason}")
        return
    where = f"{runner.subject.label}, {pair.name}"
    try:
        finding, tensor = runner.measured(pair)
    except BlindSpotError as reason:
        if runner.subject.of_script and isinstance(reason, _RefusedError):
            outcome.notes.append(f"Without {pair.name}: {reason}")
        else:
            outcome.not_compared.append(f"{pair.name}. {reason}")
        return
    except Exception as error:
        outcome.errors.append(_error(where, error))
        return
    finding.where, unused = where, runner.subject.unused
    if share_of_limit(finding) > 1 and (why := unused.get(outcome.name) or unused.get(pair.name)):
        fault = f"`{outcome.name}` finds a fault at {where}. {finding.detail.rstrip('.')}."
        outcome.warnings.append(f"{fault} {why} So it fails nothing.")
        return
    outcome.findings.append(finding)
    if share_of_limit(finding) > 1:
        outcome.failing.append(Failure(pair, tensor, finding.limit or 0))


def _error(where: str, error: Exception) -> Finding:
    traceback.print_exception(error, file=sys.__stderr__)
    problem = headline(error)
    detail = f"The kit's own call of the model raises {problem.rstrip('.')}."
    if isinstance(error, UnjudgedError):
        detail = str(error)
    return Finding(where, exception=problem, detail=detail)


def _reraise(error: Exception) -> NoReturn:
    """Raise it again, or a refusal if a library says in so many words that it cannot."""
    frame, line = [*traceback.walk_tb(error.__traceback__)][-1]
    library = frame.f_globals.get("__name__", "").partition(".")[0]
    statement = linecache.getline(frame.f_code.co_filename, line).strip()
    is_meant = statement.startswith(("raise NotImplementedError", "raise ValueError"))
    is_meant |= library == "peft" and statement.startswith("raise RuntimeError")
    if is_meant and library in ("transformers", "diffusers", "peft"):
        raise _RefusedError(f"{library} refuses it: {headline(error)}") from error
    raise error


class _Runner:
    """Run pairs on the device, and keep the last model and first result for the next to share."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._last: WayPair | None = None
        self._model: nn.Module = subject.model
        self._first: Tensors = {}

    def measured(self, pair: WayPair) -> Measured:
        subject, last, self._last = self.subject, self._last, None
        if not (last and last.prepare is pair.prepare):
            try:
                self._model = (
                    pair.prepare(copy.deepcopy(subject.model)) if pair.prepare else subject.model
                )
            except Exception as error:
                _reraise(error)
        way = pair.first
        try:
            if not (last and last.first is way):
                self._first = {}  # first, to make room
                self._first = subject.results(way, self._model)
            self._last = pair
            second = subject.results(way := pair.second, self._model)
        except Exception as error:
            finding = self._raised(pair, way, error)
            record_traceback(error)
            return finding, ""
        return measure(subject, self._model, pair, self._first, second)

    def _raised(self, pair: WayPair, way: Way, error: Exception) -> Finding:
        """Return the fault of the device, or of a library that promises this way."""
        problem = headline(error)
        try:
            way.on_cpu(self._model)
        except Exception as on_cpu:
            if not (pair.promised and way is pair.second):
                if pair.may_raise and re.search(pair.may_raise, str(on_cpu)):
                    raise BlindSpotError(f"On the CPU it raises {headline(on_cpu)}") from error
                if way is pair.first:  # the model as it is, which the step could call
                    raise
                _reraise(on_cpu)
            detail = f"On any device it raises {problem}"
        else:
            detail = f"It runs on the CPU, and on the device it raises {problem}"
        return Finding(pair.name, exception=problem, detail=detail)


@contextmanager
def apart() -> Iterator[None]:
    """Run apart from the caller's modes and generators, and silence the libraries."""
    with ExitStack() as stack:
        stack.callback(draws.set_host_random_state, draws.host_random_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        for context in (
            torch.random.fork_rng(devices=[]), torch.enable_grad(), DisableAutocast(),
            compiled.eagerly(), warnings.catch_warnings(), redirect_stderr(io.StringIO()),
            redirect_stdout(io.StringIO()),
        ):  # fmt: skip
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        yield
