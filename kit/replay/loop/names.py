"""What a loop's modules and weights are called, though nobody hands them to the kit."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from kit.replay import compiled, optimizers, state
from kit.replay.recording import numbered

PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Names:
    """A name is a path in the largest model that holds the thing.

    It starts with that model's class, unless the model has every weight that is trained.
    """

    def __init__(self, met: Callable[[str, nn.Module], None]) -> None:
        self.met = met  # hears of each model, with its prefix, before it is first used
        self.optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self._names = WeakIdKeyDictionary()
        self._prefixes = WeakIdKeyDictionary()
        self._living: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def held(self) -> set[Tensor]:
        return {w for optimizer in self.optimizers.values() for w in optimizers.held(optimizer)}

    def of(self, thing: nn.Module | Tensor) -> str:
        if thing not in self._names:
            holders = [m for m in _models() if any(part is thing for _, part in _parts(m))]
            if holders:
                self._name_parts(max(holders, key=lambda model: len(list(_parts(model)))))
        if thing not in self._names:
            self._name(thing, "tensor" if isinstance(thing, Tensor) else type(thing).__name__)
        name: str = self._names[thing]
        return name

    def _name_parts(self, model: nn.Module) -> None:
        is_new = model not in self._prefixes
        if is_new:
            taken, held = set(self._prefixes.values()), self.held()
            is_main = held and held <= set(model.parameters()) and "" not in taken
            self._prefixes[model] = "" if is_main else numbered(type(model).__name__, taken)
        prefix = self._prefixes[model]
        for path, part in _parts(model):
            if part not in self._names:
                self._name(part, ".".join(filter(None, [prefix, state.plain_name(path)])))
        if is_new and next(model.parameters(), None) is not None:
            self.met(prefix, model)

    def _name(self, thing: Any, name: str) -> None:
        if isinstance(thing, nn.Module) and compiled.is_wrapper(thing):
            self._names[thing] = name  # it stands for the module inside
        else:
            self._names[thing] = name = numbered(name, self._living)
            self._living[name] = thing


def _parts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from model.named_modules()
    yield from model.named_parameters()


def _models() -> list[nn.Module]:
    """The modules that no other holds. A wrapper for data parallelism does not count."""
    modules = [
        found
        for found in gc.get_objects()
        if issubclass(type(found), nn.Module)
        and "_modules" in vars(found)
        and not (isinstance(found, PARALLEL) or compiled.is_wrapper(found))
    ]
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]
