"""Follow which weights get a gradient, which an optimizer holds, and whether updates move them."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from kit.replay import optimizers, threads
from kit.replay.loop.step import apart
from kit.replay.loop.update import Update
from kit.replay.updates import true_updates
from kit.tensors import is_distributed, thinned
from kit.watcher.probes.probe import Probe
from kit.watcher.probes.sites import Site

_SHORT = (torch.bfloat16, torch.float16)


@dataclass
class Held:
    """The weights of an optimizer that has stepped."""

    made_at: Site | None  # none, if that was before the watching began
    made_as: int  # in the order of all that was made
    weights: set[Tensor]
    rounded_away: float = 0  # the share of a true update, in its squared norm
    stuck: list[str] = field(default_factory=list)  # the weights that lose most of theirs


@dataclass
class Weights:
    names: dict[Tensor, str]
    optimizers: list[Held]
    starved: set[Tensor]  # held and trainable, with no gradient in any step
    unheld: set[Tensor]  # with a gradient, and in no optimizer
    beside_held: set[Tensor]  # of those, the ones whose model has others that are in one
    orphans: set[Tensor]  # held, and no model has them any more
    made: dict[Tensor, tuple[int, Site]]  # of the unheld ones, as far as is known
    thawed: set[Tensor]  # likewise: they were frozen when the last optimizer was made
    hidden: dict[Tensor, str]  # likewise: by the attribute in which `parameters()` misses them
    by_hand: set[Tensor]  # they change, though no optimizer moves them
    is_one_layer: bool  # the unheld ones are that, in training mode
    remade: list[Site]  # where a model's call makes a layer anew each time, with other values


class WeightUse(Probe):
    part = "weights"

    def start(self) -> None:
        self._made, self._count = WeakIdKeyDictionary(), 0
        self._frozen = WeakIdKeyDictionary()
        self._optimizers = WeakKeyDictionary[Optimizer, Held]()
        self._stepped: dict[int, Held] = {}
        self._of_calls: set[Tensor] = set()  # that were made while a model ran
        self._fed: set[int] = set()  # the ids of weights that got a gradient
        hook = threads.only_here(lambda *given: self.tell(self._register, given[2]))
        self.enter_context(register_module_parameter_registration_hook(hook))

    def made_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer] = Held(Site.here(), self._count, set())
        self._frozen = WeakIdKeyDictionary({w: True for w in self._made if not w.requires_grad})

    def after_backward(self) -> None:
        self._fed.update(id(w) for w in self.loop.names.held() if w.grad is not None)

    def before_compare(self, update: Update) -> None:
        held = self._optimizers.setdefault(update.optimizer, Held(None, 0, set()))
        is_short = any(update.weights[name].dtype in _SHORT for name in update.gradients)
        # Another library's may keep what rounding loses, or round at random.
        is_plain = not update.obstacle and optimizers.is_per_tensor(update.optimizer)
        if is_short and is_plain and not (update.is_sharded or update.problem or held.weights):
            held.rounded_away, held.stuck = apart(lambda: _rounded_away(update))

    def after_update(self, optimizer: Optimizer) -> None:
        if step := self.loop.step:
            held = self._optimizers.setdefault(optimizer, Held(None, 0, set()))
            held.weights = {w for w in self.loop.names.held_by(optimizer) if w.requires_grad}
            self._stepped[id(held)] = held
            self._fed.update(id(u.weights[name]) for u in step.updates for name in u.gradients)

    def result(self) -> Weights:
        watched = self.loop.watched  # type: ignore[attr-defined]
        live = {n: w for step in watched.steps for n, w in step.stage.live.weights.items()}
        modules = {m for step in watched.steps for m in step.stage.live.members.values()}
        held = {weight for known in self._stepped.values() for weight in known.weights}
        starved = {w for w in held if id(w) not in self._fed and w.requires_grad}
        unheld = {live[name] for name in watched.unheld if name in live} - self._of_calls
        names = {weight: self.loop.names.of(weight) for weight in starved | unheld}
        orphans = starved - set(live.values()) if unheld else set()
        first = {n: w for step in watched.steps[::-1] for n, w in step.stage.before.weights.items()}
        local = self.loop.sharding.local
        return Weights(
            names,
            list(self._stepped.values()),
            starved,
            unheld,
            unheld & _beside(modules, self.loop.names.held()) if unheld else set(),
            orphans and {w for w in orphans - _owned() if isinstance(w, nn.Parameter)},
            {weight: self._made[weight] for weight in unheld if weight in self._made},
            {weight for weight in unheld if weight in self._frozen},
            dict(_hidden(modules, unheld)) if unheld else {},
            {w for w, n in names.items() if n in first and _has_moved(first[n], local(w))},
            any(m.training and set(m.parameters(recurse=False)) == unheld for m in modules),
            self._remade(),
        )

    def _remade(self) -> list[Site]:
        by_place: dict[tuple[Site, torch.Size], list[Tensor]] = defaultdict(list)
        for weight in self._of_calls - self.loop.names.held():
            if weight.grad is not None:
                by_place[self._made[weight][1], weight.shape].append(weight)
        found = (site for (site, _), made in by_place.items() if _differ(made) and site.file)
        return sorted(set(found), key=str)

    def _register(self, weight: Tensor | None) -> None:
        if weight is not None and weight not in self._made:
            self._count += 1
            # Most are made before any optimizer, and their lines would never be named.
            self._made[weight] = self._count, Site.here() if self._optimizers else Site()
            if (step := self.loop.step) and step.writer.open and not is_distributed(weight):
                self._of_calls.add(weight)


def _rounded_away(update: Update) -> tuple[float, list[str]]:
    """Return how much of a true update 16 bits lose, at the rate that a warm-up leads to."""
    groups = [
        group | {"lr": max(group["lr"], group.get("initial_lr", 0), group.get("max_lr", 0))}
        for group in update.groups
    ]
    sizes = {}
    for name, true, _ in true_updates(update.twin(), update.before, update.unscaled(), groups):
        if name not in update.compared:
            continue
        before = update.before.weights[name]
        change = (true - before).square()
        sizes[name] = float(change[true.to(before.dtype) == before].sum()), float(change.sum())
    lost, whole = map(sum, zip(*sizes.values(), strict=True))
    return lost / (whole or 1), [name for name, (part, own) in sizes.items() if part > 0.99 * own]


def _differ(weights: list[Tensor]) -> bool:
    """Return whether each is drawn anew, as a fixed filter is not."""
    return (
        len({float(weight.detach().cpu().double().sum()) for weight in weights}) == len(weights) > 2
    )


def _has_moved(first: Tensor, now: Tensor) -> bool:
    now = now if first.shape == now.shape else thinned(now)  # as an outline keeps it
    is_alike = type(first) is Tensor and (first.shape, first.dtype) == (now.shape, now.dtype)
    return is_alike and not torch.equal(first, now.detach().cpu())


def _beside(modules: set[nn.Module], held: set[Tensor]) -> set[Tensor]:
    families = (set(module.parameters()) for module in modules)
    return {weight for family in families if not held.isdisjoint(family) for weight in family}


def _owned() -> set[Any]:
    with threads.alone():
        modules = (found for found in gc.get_objects() if issubclass(type(found), nn.Module))
        return {w for module in modules for w in vars(module).get("_parameters", {}).values()}


def _hidden(modules: set[nn.Module], unheld: set[Tensor]) -> Iterator[tuple[Tensor, str]]:
    """Yield the weights that a module keeps in a plain list, tuple or dict."""
    for module in modules:
        registered = set(module.parameters())
        for name, value in vars(module).items():
            if name in ("_modules", "_parameters") or not isinstance(value, list | tuple | dict):
                continue
            for item in _items(value):
                own = item.parameters() if isinstance(item, nn.Module) else [item]
                for weight in unheld.intersection(own) - registered:
                    yield weight, f"{type(module).__name__}.{name}"


def _items(value: Any) -> Iterator[nn.Module | Tensor]:
    if isinstance(value, nn.Module | Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items(item)
