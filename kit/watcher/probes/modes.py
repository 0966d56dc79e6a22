"""Follow whether the modules that train are in training mode."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kit.private.torch import NormBase
from kit.replay.draws import dropout_rates
from kit.replay.operation import Operation
from kit.watcher.probes.lapses import LapseProbe
from kit.watcher.probes.sites import Site


@dataclass
class _Switch:
    """The call of `eval` that a module last got."""

    site: Site
    has_evaluated: bool = False


class Modes(LapseProbe):
    part = "modes"

    def start(self) -> None:
        # By model: the layers whose mode matters. Weak, as one may be the model itself.
        self._layers = weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]]()
        self._switches = weakref.WeakKeyDictionary[nn.Module, _Switch]()
        # The models that were called with a gradient, each with its parts in evaluation mode.
        self._called = weakref.WeakKeyDictionary[nn.Module, tuple[Site, list[int]]]()
        self._right = weakref.WeakSet[nn.Module]()  # called in training mode too
        self._judged: set[tuple[int, ...]] = set()
        self.matter = False  # a model that trains has a layer whose mode does
        self.last_switch: int | None = None  # the step in which `eval` was last called
        self.wrap(nn.Module, "eval", self._switch)

    def before_call(self, call: Operation) -> None:
        model = call.args[0]
        if not torch.is_grad_enabled():
            if switch := self._switches.get(model):
                switch.has_evaluated = True
            return
        if (layers := self._layers.get(model)) is None:
            layers = self._layers[model] = list(map(weakref.ref, _sensitive_layers(model)))
        self.matter |= bool(layers)
        idle = [
            id(layer) for known in layers if (layer := known()) is not None and not layer.training
        ]
        if not idle:
            self._right.add(model)
        elif model not in self._called or len(idle) < len(self._called[model][1]):
            self._called[model] = Site.here(), idle

    def after_update(self, optimizer: Optimizer) -> None:
        held = self.loop.names.held_by(optimizer)
        for model in [m for m in {*self._called, *self._right} if _holds(m, held)]:
            site, idle = self._called.pop(model, (None, []))
            key = (id(model), *idle)
            if site and model not in self._right and key not in self._judged:
                self._judged.add(key)
                self._judge(model, site, set(idle), self._trained(model, held))
            self._right.discard(model)

    def _trained(self, model: nn.Module, held: set[Tensor]) -> set[Tensor]:
        step, own = self.loop.step, held & {w for w in model.parameters() if w.requires_grad}
        if step and step.updates:  # an adapter may have cleared the gradients by now
            return own & {u.weights[name] for u in step.updates for name in u.gradients}
        return {weight for weight in own if weight.grad is not None}

    def _judge(self, model: nn.Module, site: Site, idle: set[int], trained: set[Tensor]) -> None:
        frozen_norms = []
        for part in _topmost_idle(model, idle):
            layers = [layer for layer in _sensitive_layers(part) if id(layer) in idle]
            if not (layers and (own := trained.intersection(part.parameters()))):
                continue
            switch, drops = self._switches.get(part), not all(map(_keeps_statistics, layers))
            is_meant = not switch or not (switch.site.library or switch.has_evaluated)
            is_wrong = (own == trained and drops) or not (is_meant or _keeps_statistics(part))
            if is_wrong and (own == trained or (switch and switch.site.library)):
                where = switch.site if switch else None
                self.note("evaluation mode", site, [part], switch=where, drops=drops)
            elif drops:
                self.note("part in evaluation mode", site, [part])
            else:
                frozen_norms.append(part)
        if frozen_norms:
            self.note("frozen norm", site, frozen_norms)

    def _switch(self, call: Operation) -> None:
        switch, self.last_switch = _Switch(Site.here()), self.loop.number
        self._switches.update(dict.fromkeys(call.args[0].modules(), switch))


def _keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, NormBase) and module.track_running_stats


def _sensitive_layers(model: nn.Module) -> list[nn.Module]:
    dropouts = {module for module, _ in dropout_rates(model)}
    return [module for module in model.modules() if module in dropouts or _keeps_statistics(module)]


def _holds(model: nn.Module, weights: set[Tensor]) -> bool:
    return any(weight in weights for weight in model.parameters())


def _topmost_idle(module: nn.Module, idle: set[int]) -> Iterator[nn.Module]:
    """Yield the largest parts that were in evaluation mode, as their sensitive layers show."""
    layers = [id(layer) in idle for layer in _sensitive_layers(module)]
    if not module.training and any(layers):
        yield module
    elif any(layers):
        for child in module.children():
            yield from _topmost_idle(child, idle)
