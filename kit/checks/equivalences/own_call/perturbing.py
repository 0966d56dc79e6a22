"""Changes what lies under a mask, or in an earlier document, and sees what moves."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from kit.checks.equivalences import honest, traits
from kit.checks.equivalences.own_call import reading as read
from kit.checks.equivalences.own_call.reading import Reading
from kit.checks.equivalences.own_call.rerun import (
    Call,
    Change,
    Listener,
    Run,
    first_pass,
    is_embedding_of,
    rerun,
)
from kit.checks.equivalences.own_call.spreading import Spread, Stations, first_spread
from kit.replay.loop.playback import Playback
from kit.replay.loop.tape import Constant, Op, call_module
from kit.replay.operation import Operation
from kit.replay.twin import Repeatable
from kit.results import Finding
from kit.tensors import named_tensors
from kit.watcher.probes.driver import Driver

PATH = "the script's own call"
# In float64 nothing at all moves. An untrained model's loss follows its inputs only faintly.
LIMIT = 1e-9
_OPTIONS, _UNMARKED = "the options", "the options, though its positions count through"
Find = Callable[[nn.Module, dict[str, Tensor]], Iterator[list[Reading]]]
_STACKED = 7  # frames of padding that may share a stack with a signal's last
_MOST_ARGUMENTS, _MOST_READINGS = 6, 6  # each takes a forward pass


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class _Shown:
    """One argument of one call, with its readings."""

    call: Call
    module: nn.Module
    readings: list[Reading]
    given: dict[str, Tensor]
    embedded: set[str] = field(default_factory=set)

    @property
    def usable(self) -> list[Reading]:
        """Those whose input can be changed. Segments that are embedded are types of tokens."""
        return [
            r
            for r in self.readings
            if self.given[r.name].is_floating_point() or r.name in self.embedded
            if not (r.argument in self.embedded and not read.has_positions({r.argument: r.hidden}))
        ][:_MOST_READINGS]

    @property
    def label(self) -> str:
        return f"{self.call[0] or type(self.module).__name__}: {self.readings[0].argument}"


class _NothingShownError(Exception):
    """Ends a survey before the model computes anything."""


class _Survey(Listener):
    """Find the outermost calls that show something. Of a class's layers, the first will do."""

    def __init__(self, find: Find, has_one_call: bool) -> None:
        self.find, self._has_one_call = find, has_one_call
        self.found: dict[Any, _Shown] = {}
        self._open: list[list[_Shown]] = []

    def before_call(self, call: Call, module: nn.Module, given: Callable[[], Any]) -> None:
        tensors = {} if self._is_covered() or not torch.is_grad_enabled() else given()
        self._open.append([_Shown(call, module, r, tensors) for r in self.find(module, tensors)])
        # A library's model makes its inner masks from its arguments, as the kit's own rows try.
        is_all = self._has_one_call and self._open == [[]] and traits.is_library_model(module)
        if is_all and not traits.is_users_own(module):
            raise _NothingShownError

    def before_function(self, call: Operation) -> None:
        for shown in (shown for outer in self._open for shown in outer):
            tokens = {name: t for name, t in shown.given.items() if not t.is_floating_point()}
            shown.embedded |= {name for name, t in tokens.items() if is_embedding_of(call, t)}

    def after_call(self, call: Call, module: nn.Module, result: Any) -> None:
        for shown in self._open.pop():
            is_trained = any(t.requires_grad for _, t in named_tensors(result))
            if shown.usable and is_trained and not self._is_covered():
                self.found.setdefault((type(module), shown.readings[0].argument), shown)

    def _is_covered(self) -> bool:
        return any(shown.usable for outer in self._open for shown in outer)


def own_call(name: str, step: Repeatable, driver: Driver) -> Outcome:
    """Run `padding` or `packing` on the step's first micro-batch."""
    outcome = Outcome()
    if not (isinstance(step.program, Playback) and _may_show(step.program)):
        return outcome

    def find(module: nn.Module, given: dict[str, Tensor]) -> Iterator[list[Reading]]:
        if name == "padding":
            return chain(read.paddings(given), read.unmasked_paddings(module, given))
        return iter([*read.packings(given)][:1] or _asked_for(module, given, driver))

    calls = [op for op in first_pass(step.program) if getattr(op, "func", None) is call_module]
    survey = _Survey(find, len(calls) == 1)
    try:
        plain = rerun(step, survey)
    except _NothingShownError:
        return outcome
    for shown in [*survey.found.values()][:_MOST_ARGUMENTS]:
        if name == "padding":
            _padding(step, shown, plain, outcome)
        else:
            _packing(step, shown, outcome)
    return outcome


def _may_show(playback: Playback) -> bool:
    """Return whether any call may have a mask or documents, which spares most models a pass."""
    ops = [event for event in first_pass(playback) if isinstance(event, Op)]
    given = [r.tensor for op in ops for r in op.arguments.references if isinstance(r, Constant)]
    if any(t.dim() > 1 and not t.is_floating_point() for t in given):
        return True
    members = playback.stage.hollow.members.values()
    kinds = {type(m) for m in members if not isinstance(m, torch.jit.ScriptModule)}
    names = {name for kind in kinds for name in inspect.signature(kind.forward).parameters}
    return bool(ops) and any(read.may_show(n) or n in ("batch", "features", "data") for n in names)


def _asked_for(module: nn.Module, given: dict[str, Tensor], driver: Driver) -> list[list[Reading]]:
    """Return the documents between ends of text, where the options promise to keep them apart."""
    options, tokens = driver.options, given.get("input_ids")
    by_document = str(options.get("packing_strategy")).startswith(("bfd", "ffd"))
    has_positions = read.has_positions(given)
    asks = by_document if options.get("packing") else options.get("padding_free")
    if not asks or tokens is None or tokens.dim() != 2 or not isinstance(driver.end_token, int):
        return []
    if has_positions and not options.get("packing"):  # one text, of several turns
        return []
    is_end = tokens == driver.end_token
    starts = is_end.roll(1, 1) & ~is_end & (torch.arange(tokens.shape[1]) > 1)
    found = read.documents(_UNMARKED if has_positions else _OPTIONS, starts, given)
    return [[replace(r, is_sure=not has_positions) for r in found]] if found else []


def _padding(step: Repeatable, shown: _Shown, plain: Run, outcome: Outcome) -> None:
    where, moves = f"{shown.label}, {PATH}", []
    for reading in shown.usable:
        run = rerun(step, Listener(), Change(shown.call, reading))
        if run.is_changed:
            moves.append((reading, run, _distance(run.loss, plain.loss)))
            if moves[-1][2] <= LIMIT:
                outcome.findings.append(Finding(where, moves[-1][2], LIMIT))
                return
    if not moves:
        return
    (reading, run, moved), before, after = moves[0], Stations(), Stations()
    if _distance(rerun(step, before).loss, plain.loss) > LIMIT:
        outcome.notes.append(f"Without {PATH}: its loss differs from one run to the next.")
        return
    rerun(step, after, Change(shown.call, reading))
    spread = first_spread(before, after, reading.hidden)
    padding = "The padding" if reading.is_unmasked else f"What lies under `{reading.argument}`"
    what = (
        f"{padding} in `{reading.name}` moves the loss by {moved:.2g} "
        f"of it, in the call of {type(shown.module).__name__} ({run.site})."
    )
    if spread is None:
        outcome.findings.append(Finding(where, 0, LIMIT))
        # On the left, the last padding token predicts the first of the text.
        if moved > 1e-6 and reading.hidden[:, -1].any():
            outcome.warnings.append(
                f"{what} It reaches no other position, but the loss counts the padded ones. "
                "Leave them out of it, unless that is meant."
            )
    elif reason := _excuse(shown.module, reading, spread) or _at_the_edge(
        step, shown, plain, reading
    ):
        outcome.warnings.append(f"{what} {reason} So `padding` does not fail.")
    else:
        cure = "Give the mask to each attention, and leave the padding out of any pooling."
        if reading.is_inverted:
            cure = "torch takes True for padding, and this mask has it at the text: invert it."
        elif reading.is_unmasked:
            cure = f"`{reading.argument}` is all ones: make it 0 at the pad tokens."
        harm = "A row is then learnt otherwise than it is read alone, or with other padding."
        detail = f"{what} It first reaches other positions at {spread.place}. {harm} {cure}"
        outcome.findings.append(Finding(where, moved, LIMIT, detail=detail))


def _excuse(module: nn.Module, reading: Reading, spread: Spread | None) -> str:
    """Return why a right model may do so too."""
    if spread and spread.mixer:
        return f"It passes through {spread.mixer}, at {spread.place}, as in many right models."
    if not reading.is_sure:
        return "The argument may mean something else."
    models = [m for m in module.modules() if traits.is_library_model(m)]
    return next(filter(None, map(honest.reads_padding_by_design, models[:1])), "")


def _at_the_edge(step: Repeatable, shown: _Shown, plain: Run, reading: Reading) -> str:
    """Return an excuse if only the frames next to a signal count, as where frames are stacked."""
    hidden = reading.hidden
    far = hidden & (hidden.cumsum(1) > _STACKED)
    if not (shown.given[reading.name].is_floating_point() and far.any()):
        return ""
    run = rerun(step, Listener(), Change(shown.call, replace(reading, hidden=far)))
    is_local = _distance(run.loss, plain.loss) <= LIMIT
    return "Only the first frames of the padding count, as where frames are stacked." * is_local


class _LastStates(Listener):
    """Keep the last values by position that a call computes and the loss depends on."""

    def __init__(self, call: Call, reading: Reading) -> None:
        self.call, self.reading, self.is_open = call, reading, False
        self._states: list[Tensor] = []
        self.values: Tensor | None = None
        self.counts: Tensor | None = None  # the positions that reach the loss

    def before_call(self, call: Call, module: nn.Module, given: Callable[[], Any]) -> None:
        self.is_open |= call == self.call

    def after_call(self, call: Call, module: nn.Module, result: Any) -> None:
        tensors = (t for _, t in named_tensors(result) if self.is_open and t.requires_grad)
        self._states += [t for t in tensors if self._by_position(t) is not None][:1]
        self.is_open &= call != self.call

    def at_loss(self, losses: list[Tensor]) -> None:
        total = torch.stack([loss.sum() for loss in losses]).sum()
        while self._states and self.values is None:
            states = self._states.pop()
            (slopes,) = torch.autograd.grad(total, states, retain_graph=True, allow_unused=True)
            if slopes is not None and (rows := self._by_position(slopes)) is not None:
                self.values, self.counts = self._by_position(states.detach()), rows.any(2)
        self._states.clear()

    def _by_position(self, tensor: Tensor) -> Tensor | None:
        fitting = read.layouts(tensor, self.reading.hidden.shape)
        fitting.sort(key=lambda axes: axes != self.reading.axes)
        views = (read.by_row(tensor, axes) for axes in fitting)
        return next((view for view in views if view.dim() == 3), None)


def _packing(step: Repeatable, shown: _Shown, outcome: Outcome) -> None:
    where, moves = f"{shown.label}, {PATH}", []
    for reading in shown.usable:
        if found := _moved_later(step, shown, reading):
            moves.append((reading, *found))
            if moves[-1][2] <= LIMIT:
                outcome.findings.append(Finding(where, moves[-1][2], LIMIT))
                return
    if not moves:
        outcome.notes.append(f"Without {PATH}: no later document's states reach the loss.")
        return
    (reading, run, moved), before, after = moves[0], Stations(), Stations()
    rerun(step, before)
    rerun(step, after, Change(shown.call, reading))
    if (spread := first_spread(before, after, reading.hidden)) is None:
        outcome.findings.append(Finding(where, 0, LIMIT))
        return
    if reading.argument in (_OPTIONS, _UNMARKED):
        told = "The script's options ask to keep packed documents apart, but the trainer's call"
        told += " shows no boundaries"
        cure = "Use an attention that the trainer gives boundaries to, or switch packing off."
    else:
        told = f"`{reading.argument}` shows several documents in a row of the call"
        cure = (
            "Give the attention a block mask, or a kind of attention that reads these boundaries. "
            "A cache or a mask of ones may switch that off."
        )
    what = (
        f"{told} ({type(shown.module).__name__}, {run.site}). A row's first document moves "
        f"the later ones by {moved:.2g}, first at {spread.place}."
    )
    if reason := _excuse(nn.Module(), reading, spread) or _is_a_pair(step, shown, reading):
        outcome.warnings.append(f"{what} {reason} So `packing` does not fail.")
    else:
        harm = "So each document is learnt with an unrelated one as its context."
        outcome.findings.append(Finding(where, moved, LIMIT, detail=f"{what} {harm} {cure}"))


def _is_a_pair(step: Repeatable, shown: _Shown, reading: Reading) -> str:
    """Return an excuse for two segments that see each other, as BERT's two sentences do."""
    if "seg" not in reading.argument or shown.given[reading.argument].max() > 1:
        return ""
    back = replace(reading, hidden=~reading.hidden, later=reading.hidden)
    moved = _moved_later(step, shown, back)
    return "Two segments that see each other may be a pair." if moved and moved[1] > LIMIT else ""


def _moved_later(step: Repeatable, shown: _Shown, reading: Reading) -> tuple[Run, float] | None:
    """Return how far the later documents move, where they reach the loss."""
    old, new = (_LastStates(shown.call, reading) for _ in range(2))
    rerun(step, old)
    run = rerun(step, new, Change(shown.call, reading))
    if old.values is None or new.values is None or old.counts is None or reading.later is None:
        return None
    later = old.counts & reading.later
    is_tried = run.is_changed and later.any()
    return (run, _distance(new.values[later], old.values[later])) if is_tried else None


def _distance(new: Tensor, old: Tensor) -> float:
    if new.shape != old.shape:
        return math.inf
    is_finite = old.isfinite()  # or `finite` fails
    error = float((new - old)[is_finite].norm()) / (float(old[is_finite].norm()) or 1)
    return error if math.isfinite(error) else math.inf
