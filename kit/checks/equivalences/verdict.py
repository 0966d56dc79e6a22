"""From an equivalence's pairs to its check."""

from __future__ import annotations

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from kit.checks.equivalences import decoding, losses, masking, paths, saving, traits
from kit.checks.equivalences.judging import Measured, NotComparedError, measure
from kit.checks.equivalences.pairs import DoesNotApplyError, LeftOut, Pair, Way
from kit.checks.equivalences.rows import LONGEST_WINDOW
from kit.checks.equivalences.subject import Subject
from kit.checks.judge import judge, not_applicable, switched_off
from kit.errors import headline, unknown_name
from kit.records import record_traceback, write_record
from kit.replay import compiled, draws
from kit.replay.state import Tensors
from kit.results import COMPARED, NOT_COMPARED, Check, Finding, Status, share_of_limit

Equivalence = Callable[[Subject], Iterator[Pair | LeftOut]]
_FUNCTIONS: dict[str, Equivalence] = {
    function.__name__: function
    for function in (
        masking.causal, masking.padding, paths.attention, paths.checkpointing, decoding.cache,
        masking.packing, losses.loss, saving.reload, saving.merge,
    )
}  # fmt: skip
EQUIVALENCES = tuple(_FUNCTIONS)
_NEED_LONG_ROWS = ("causal", "padding", "attention", "cache")


@dataclass
class Failure:
    pair: Pair
    tensor: str  # or nothing, where a way raises
    limit: float


@dataclass
class Outcome:
    """Of one equivalence, on one subject or on several."""

    name: str
    findings: list[Finding] = field(default_factory=list)  # one for each pair that was compared
    failing: list[Failure] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what does not apply

    def add(self, other: Outcome) -> None:
        for name in ("findings", "failing", "not_compared", "notes"):
            getattr(self, name).extend(getattr(other, name))

    def check(self) -> Check:
        missed = [f"Not compared: {reason}" for reason in dict.fromkeys(self.not_compared)]
        notes = " ".join([*missed, *dict.fromkeys(self.notes)])
        if not self.findings and not missed:
            return not_applicable(self.name, notes)
        if self.findings:
            names = dict.fromkeys(finding.where.rpartition(", ")[2] for finding in self.findings)
            check = judge(
                self.name, self.findings, f"They agree: {', '.join(names)}. {notes}".strip()
            )
        else:
            check = Check(self.name, Status.SKIPPED, detail=notes)
        check.evidence = {COMPARED: len(self.findings), NOT_COMPARED: len(self.not_compared)}
        return check


class HasSubject(Protocol):
    """An experiment of any kind."""

    equivalences: bool

    @property
    def subject(self) -> Subject | None: ...


def equivalence_checks(experiment: HasSubject, *names: str) -> list[Check]:
    """Those of EQUIVALENCES that are named, or all."""
    for name in (name for name in names if name not in _FUNCTIONS):
        raise unknown_name("equivalence", name, EQUIVALENCES)
    names = names or EQUIVALENCES
    if not experiment.equivalences:
        return equivalences_off(names)
    try:
        subject = experiment.subject
    except Exception as error:  # which the step's own checks report
        detail = f"The step does not reach its model on the CPU: {headline(error)}"
        return [Check(name, Status.SKIPPED, detail=detail) for name in names]
    if subject is None:
        reason = "The step trains no model of transformers or diffusers."
        return [not_applicable(name, reason) for name in names]
    subject.tokens_per_second = None
    checks = [examine(name, subject).check() for name in names]
    if subject.tokens_per_second:
        write_record("decoding", subject.tokens_per_second)
    return checks


def equivalences_off(names: Sequence[str] = EQUIVALENCES) -> list[Check]:
    return [switched_off(name, "It was off. -p equivalences=true turns it on.") for name in names]


def examine(name: str, subject: Subject) -> Outcome:
    outcome, runner = Outcome(name), _Runner(subject)
    write_record("progress", f"{subject.label}: {name}")
    with apart():
        try:
            for pair in _FUNCTIONS[name](subject):
                _add_pair(outcome, runner, pair)
        except DoesNotApplyError as reason:
            outcome.notes.append(str(reason))
        except Exception as error:  # on a batch of a form that the kit does not foresee
            outcome.not_compared.append(f"The kit cannot ask it of this model ({headline(error)}).")
        if name == "cache" and outcome.findings and not outcome.failing:
            with suppress(Exception):  # which its pair has met and reported already
                subject.tokens_per_second = decoding.tokens_per_second(subject)
    window = traits.window(subject.model) or 0
    if name in _NEED_LONG_ROWS and outcome.findings and window > LONGEST_WINDOW:
        outcome.notes.append(f"No row reaches the edge of its window of {window} tokens.")
    return outcome


def _add_pair(outcome: Outcome, runner: _Runner, pair: Pair | LeftOut) -> None:
    if isinstance(pair, LeftOut):
        outcome.notes.append(f"Without {pair.name}: {pair.reason}")
        return
    try:
        finding, tensor = runner.measured(pair)
    except NotComparedError as reason:
        outcome.not_compared.append(f"{pair.name}. {reason}")
        return
    finding.where = f"{runner.subject.label}, {pair.name}"
    outcome.findings.append(finding)
    if share_of_limit(finding) > 1:
        outcome.failing.append(Failure(pair, tensor, finding.limit or 0))


class _Runner:
    """Keeps the last pair's model and first result, which the next may share."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._last: Pair | None = None
        self._model: nn.Module = subject.model
        self._first: Tensors = {}

    def measured(self, pair: Pair) -> Measured:
        subject, last, self._last = self.subject, self._last, None
        if not (last and last.prepare is pair.prepare):
            try:
                self._model = (
                    pair.prepare(copy.deepcopy(subject.model)) if pair.prepare else subject.model
                )
            except Exception as error:
                raise NotComparedError(f"It raises {headline(error)}") from error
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
        finding, tensor = measure(subject, self._model, pair, self._first, second)
        if share_of_limit(finding) > 1 and not finding.evidence and not self._is_on_cpu:
            # No float64 has vouched for the ways, and a device may let an index out of range pass.
            for way in (pair.first, pair.second):
                if problem := self._raises_on_cpu(way):
                    raise NotComparedError(f"On the CPU it raises {problem}")
        return finding, tensor

    @property
    def _is_on_cpu(self) -> bool:
        return self.subject.device.torch_device.type == "cpu"

    def _raises_on_cpu(self, way: Way) -> str:
        try:
            way.run(way.model_on(None, self._model), lambda batch: batch)
        except Exception as error:
            return headline(error)
        return ""

    def _raised(self, pair: Pair, way: Way, error: Exception) -> Finding:
        """What raises on the CPU too is loud, and is a fault only where the library promises it."""
        problem = headline(error)
        if not (self._is_on_cpu or self._raises_on_cpu(way)):
            detail = f"It runs on the CPU, and on the device it raises {problem}"
            return Finding(pair.name, exception=problem, detail=detail)
        if pair.promised and way is pair.second:
            return Finding(
                pair.name, exception=problem, detail=f"On any device it raises {problem}"
            )
        raise NotComparedError(f"On the CPU it raises {problem}") from error


@contextmanager
def apart() -> Iterator[None]:
    """From the caller's modes and generators, without the libraries' advice and progress bars."""
    with ExitStack() as stack:
        stack.callback(draws.set_host_random_state, draws.host_random_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        for context in (
            torch.random.fork_rng(devices=[]), torch.enable_grad(), torch._C._DisableAutocast(),
            compiled.eagerly(), warnings.catch_warnings(), redirect_stderr(io.StringIO()),
            redirect_stdout(io.StringIO()),
        ):  # fmt: skip
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        yield
