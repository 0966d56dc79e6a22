"""Follow each backward pass's gradients, until an update uses them or the loop clears them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kit.replay.loop import operations
from kit.replay.operation import Operation
from kit.watcher.probes.lapses import Lapse, LapseProbe
from kit.watcher.probes.sites import Site, call_path

_CLEARING = {"zero_", "_foreach_zero_", "detach_", "requires_grad_"}  # which read no gradient
Mark = tuple[int, int] | None


@dataclass(eq=False)
class _Pass:
    site: Site
    path: Any
    weights: list[Tensor] = field(default_factory=list)
    is_used: bool = False  # by an update, or by the loop's own code
    cleared_at: Site | None = None


@dataclass
class _Sum:
    """What a weight's `.grad` holds."""

    mark: Mark
    passes: list[_Pass] = field(default_factory=list)  # that no update of this weight has used
    is_stale: bool = False  # it also has some that one has


class Clearing(LapseProbe):
    """Tell gradients apart by their identity and version, which costs no reading of values."""

    part = "clearing"

    def start(self) -> None:
        self._sums: dict[Tensor, _Sum] = {}
        self._offered: dict[Tensor, _Sum] = {}  # to the update under way, which may clear them
        self._before: dict[Tensor, Mark] = {}
        self._passes: list[_Pass] = []  # since the last update
        self._owners: dict[int, Tensor] = {}  # of the gradients that they made, by address
        self._is_read: dict[Any, bool] = {}  # by the path of a pass, as the checked steps show
        self._has_read = self._is_updating = False
        self._updates: Counter[Any] = Counter()  # by the path of their last pass
        self._losses: dict[Any, list[tuple[_Pass, int, int]]] = defaultdict(list)  # likewise
        self.wrap(Optimizer, "zero_grad", lambda c: self._zero(self.loop.names.held_by(c.args[0])))
        self.wrap(nn.Module, "zero_grad", lambda call: self._zero(call.args[0].parameters()))
        # A step that the scaler skips is cleared on purpose.
        self.wrap(torch.amp.GradScaler, "update", lambda _: self._passes.clear())
        self.callback(self._forget)

    def after_function(self, call: Operation, result: Any) -> None:
        if not self._passes or getattr(call.func, "__name__", "") in _CLEARING:
            return
        reads = operations.attribute(call.func) in ("", "data")
        owners = ((t, self._owners.get(t._cdata)) for t in operations.tensors_of(call))
        if reads and any(owner is not None and owner.grad is t for t, owner in owners):
            self._is_read |= {made.path: True for made in self._passes}

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        self._look()
        manages = self.loop.sharding.manages_gradient
        self._before = {w: _mark(w) for w in self.loop.names.held() if not manages(w)}
        self._sums = {w: held for w, held in self._sums.items() if w in self._before}
        if stale := [w for w, held in self._sums.items() if held.is_stale and not held.passes]:
            self._confirm(stale)

    def after_backward(self) -> None:
        made = _Pass(Site.here(), call_path(), is_used=self._is_updating)
        for weight, before in self._before.items():
            if (mark := _mark(weight)) and mark != before:
                held = self._sums.setdefault(weight, _Sum(mark))
                held.mark = mark
                held.passes.append(made)
                made.weights.append(weight)
                self._owners[mark[0]] = weight
        self._before, self._offered = {}, {}
        if made.weights:
            self._passes.append(made)
            if self.loop.hears_loop:
                self._is_read.setdefault(made.path, False)

    def before_update(self, optimizer: Optimizer) -> None:
        self._look()
        self._is_updating, self._offered = True, dict(self._sums)

    def after_update(self, optimizer: Optimizer) -> None:
        own, self._is_updating = self.loop.names.held_by(optimizer), False
        known, self._offered = self._offered | self._sums, {}
        sums = {w: held for w in own if (held := known.get(w)) and held.passes}
        kept = list({made: None for held in sums.values() for made in held.passes})
        if stale := [weight for weight, held in sums.items() if held.is_stale]:
            self.note("never cleared", kept[-1].site, stale)
        for made in kept[:-1]:
            if made not in self._passes and made.is_used and made.path != kept[-1].path:
                self.note("another loss", made.site, own.intersection(made.weights))
        for made in kept:
            made.is_used = True
        self._count_losses(own, kept)
        for weight, held in sums.items():
            held.mark, held.passes, held.is_stale = _mark(weight), [], True
        self._passes, self._owners = [], {}

    def result(self) -> list[Lapse]:
        for path, losses in self._losses.items():
            # One skipped batch, or what is left over at an epoch's end, is no habit.
            if len(losses) >= max(2, self._updates[path] / 2) and not self._is_read[path]:
                made, lost, kept = losses[0]
                kind = "cleared early" if kept else "cleared before the step"
                self.note(kind, made.cleared_at or made.site, lost=lost, all=lost + kept)
        return super().result()

    def _count_losses(self, own: set[Tensor], kept: list[_Pass]) -> None:
        """Count the passes of this update's own line that no gradient holds any more."""
        mine = [made for made in self._passes if not own.isdisjoint(made.weights)]
        if not mine or (path := mine[-1].path) not in self._is_read:
            return
        self._updates[path] += 1
        alive = {made for held in self._sums.values() for made in held.passes}
        lost = [m for m in mine if m.path == path and not m.is_used and m not in alive]
        if lost and len(lost) >= len(kept):
            lost[0].weights = []
            self._losses[path].append((lost[0], len(lost), len(kept)))

    def _zero(self, weights: Iterable[Tensor]) -> None:
        if cleared := [self._sums.pop(w) for w in weights if w in self._sums]:
            for made in {made for held in cleared for made in held.passes}:
                made.cleared_at = Site.here()

    def _look(self) -> None:
        """Catch up with what the loop has done to the gradients by itself."""
        for weight, held in list(self._sums.items()):
            mark, is_unknown = _mark(weight), not (held.passes or self.loop.hears_loop)
            if mark is None or (mark != held.mark and is_unknown):
                del self._sums[weight]
            elif held.mark and mark[0] != held.mark[0]:  # replaced, by who knows what
                for made in self._sums.pop(weight).passes:
                    made.is_used = True

    def _confirm(self, stale: list[Tensor]) -> None:
        """Drop the sums that are zero, since `grad.data.zero_()` leaves no mark."""
        may_read, self._has_read = self.loop.hears_loop or not self._has_read, True
        if may_read:
            self.loop.finish()
        for weight in stale:
            if not (may_read and _is_nonzero(self.loop.sharding.local(weight.grad))):  # type: ignore[arg-type]
                del self._sums[weight]

    def _forget(self) -> None:
        self._sums, self._offered, self._before, self._owners, self._passes = {}, {}, {}, {}, []


def _mark(weight: Tensor) -> Mark:
    return None if (gradient := weight.grad) is None else (gradient._cdata, gradient._version)


def _is_nonzero(gradient: Tensor) -> bool:
    gradient = gradient.detach().cpu()
    return bool((gradient._values() if gradient.is_sparse else gradient).any())
