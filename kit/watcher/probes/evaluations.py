"""Tell an evaluation from the other calls that need no gradient, and hear whether it drops out.

Targets, pseudo-labels, samples and actions are rightly made in training mode. An evaluation's
result is measured, and feeds no backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from kit.private.torch import BaseDataLoaderIter
from kit.replay import compiled, draws
from kit.replay.loop import operations
from kit.replay.operation import Operation
from kit.watcher.probes.lapses import Lapse, LapseProbe
from kit.watcher.probes.listening import Listening
from kit.watcher.probes.sites import Site, call_path

_MOST_CALLS, _MOST_FUNCTIONS = 16, 20_000  # that are followed of one evaluation
_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}


@dataclass
class _Suspect:
    """A model's calls from one line, up to the next update."""

    model: nn.Module
    site: Site
    has_gradient: bool
    is_training: bool
    results: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # and what follows
    inputs: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    effects: set[str] = field(default_factory=set)
    calls: int = 0
    batches: int = 0  # calls that got a new one from a loader
    is_measured: bool = False
    is_read: bool = False
    is_harmless: bool = False  # it feeds the training, or samples one input on purpose


class Evaluations(LapseProbe):
    """Follow the first calls from each line that the training itself does not use."""

    part = "evaluations"

    def start(self) -> None:
        self._suspects: dict[Any, _Suspect] = {}
        self._known: set[Any] = set()  # the paths that need no more following
        self._running: _Suspect | None = None
        self._mode: Listening | None = None  # where no tape hears the functions
        self._has_batch, self._heard = False, 0
        self.wrap(BaseDataLoaderIter, "__next__", lambda _: setattr(self, "_has_batch", True))
        self.callback(self._conclude)

    def before_call(self, call: Operation) -> None:
        model, has_batch = call.args[0], self._has_batch
        if self._mode and (self._is_spent() or self._compiles()):
            self._conclude()
        if next(model.parameters(), None) is None:
            return
        self._has_batch, path = False, call_path()
        if not (suspect := self._suspects.get(path)):
            is_training = torch.is_grad_enabled() and self.loop.number == 1
            is_new = path not in self._known
            self._known.add(path)
            if is_training or not is_new or not self._can_follow(model):
                return
            suspect = _Suspect(model, Site.here(), torch.is_grad_enabled(), model.training)
            # Monte Carlo dropout switches single layers back on.
            suspect.is_harmless = not model.training and any(m.training for m in model.modules())
            self._suspects[path] = suspect
        suspect.calls += 1
        suspect.batches += has_batch
        for given in operations.tensors_in(call.args[1:2]):
            suspect.is_harmless |= given in suspect.inputs and not has_batch
            suspect.inputs[given] = True
        self._running = suspect
        if not (self.is_checked or self._mode):
            self._mode = Listening(partial(self.tell, self.after_function))
            operations.put_below(self._mode)

    def after_call(self, call: Operation, result: Any) -> None:
        running, self._running = self._running, None
        self._follow(call, result, running)

    def after_function(self, call: Operation, result: Any) -> None:
        if not self._suspects:
            return
        self._heard += 1
        name = getattr(call.func, "__name__", "")
        is_loss = getattr(call.func, "__module__", "") == F.__name__ and (
            "loss" in name or "entropy" in name
        )
        if running := self._running:
            running.is_measured |= is_loss
            running.effects.update(_effects(call, running.is_training))
            return
        tensors = operations.tensors_of(call)
        for suspect in self._suspects.values():
            if any(follows := [tensor in suspect.results for tensor in tensors]):
                suspect.is_measured |= is_loss or (name in ("eq", "__eq__") and not all(follows))
                suspect.is_read |= name in _READS
        self._follow(call, (result, operations.targets(call)))

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        for suspect in self._suspects.values():
            suspect.is_harmless |= any(root in suspect.results for root in roots)

    def after_update(self, optimizer: Optimizer) -> None:
        self._conclude()

    def result(self) -> list[Lapse]:
        self._conclude()
        return super().result()

    def _follow(self, call: Operation, result: Any, source: _Suspect | None = None) -> None:
        for suspect in self._suspects.values():
            if suspect is source or any(t in suspect.results for t in operations.tensors_of(call)):
                suspect.results.update((t, True) for t in operations.tensors_in(result))

    def _compiles(self) -> bool:
        """A mode would have the compiler trace its code anew."""
        return compiled.was_used() or bool(self.loop.compiler.account.backends)

    def _can_follow(self, model: nn.Module) -> bool:
        # A mode takes attention off its fast path, which rounds otherwise.
        is_fast = any(
            isinstance(m, nn.MultiheadAttention) and not m.training for m in model.modules()
        )
        is_trained = not self.loop.names.held().isdisjoint(model.parameters())
        return is_trained and (self.is_checked or not (is_fast or self._compiles()))

    def _is_spent(self) -> bool:
        calls = max(suspect.calls for suspect in self._suspects.values())
        return calls >= _MOST_CALLS or (calls > 1 and self._heard > _MOST_FUNCTIONS)

    def _conclude(self) -> None:
        mode, self._mode, self._heard = self._mode, None, 0
        if mode:
            operations.take_off(mode)
        suspects, self._suspects, self._running = self._suspects.values(), {}, None
        for found in suspects:
            goes_through_data = found.batches > 1 and (found.is_read or found.is_measured)
            is_evaluation = goes_through_data or (found.is_measured and not found.has_gradient)
            if is_evaluation and found.effects and not found.is_harmless:
                kind = "evaluates in training mode" if found.is_training else "dropout stays on"
                self.note(kind, found.site, [found.model], effects=found.effects)


def _effects(call: Operation, is_training: bool) -> list[str]:
    func = call.func
    if func in (F.batch_norm, F.instance_norm):
        learns = call.kwargs.get("training") or call.kwargs.get("use_input_stats")
        return ["statistics"] * bool(learns and call.argument(1, "running_mean") is not None)
    drops = func in draws.DROPOUTS and draws.Dropout.of_function(call)
    is_fused = func in draws.FUSED_DROPOUTS and draws.without_fused_dropout(call)
    is_inside = is_training and (draws.draws_inside(call) or func is Tensor.bernoulli_)
    return ["dropout"] * bool(drops or is_fused or (is_inside and func is not F.gumbel_softmax))
