"""What moving a model to the device did to it. A script moves its own, with a plain `.to()`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from kit.replay import state
from kit.replay.layout import Placement, read_layout
from kit.replay.operation import Operation
from kit.tensors import is_dense, is_ordinary

Place = tuple[weakref.ref[nn.Module], str]


class Moves:
    def __init__(self) -> None:
        self.damaged = WeakIdKeyDictionary()  # weights whose values changed on the way
        self.prepared = Placement({}, {})  # by an adapter
        self._places = WeakIdKeyDictionary()  # of each weight on the host
        self._untied: list[set[Place]] = []

    def around(self, call: Operation) -> Any:
        """Make a call of a method that moves its module, and note what that did to the weights."""
        model: nn.Module = call.args[0]
        before = {}
        for owner in model.modules():
            for name, weight in owner._parameters.items():
                if weight is not None and weight.device.type == "cpu":
                    place = weakref.ref(owner), name
                    self._places.setdefault(weight, set()).add(place)
                    before[place] = self._places[weight], weight.data
        result = call.run()
        for place, (tied, value) in before.items():
            if len(_weights(tied)) > 1 and tied not in self._untied:
                self._untied.append(tied)
            for moved in _weights({place}):
                if not moved.is_cpu and _differs(moved, value):
                    self.damaged[moved] = True
        return result

    def around_adapter(self, call: Operation, model: nn.Module) -> Any:
        """Hold what an adapter's `prepare_model` returns against the host's model."""
        before, weights = read_layout(model), state.weights(model)
        if not all(is_ordinary(w) and is_dense(w) and w.is_cpu for w in weights.values()):
            return call.run()
        values = {name: weight.detach().clone() for name, weight in weights.items()}
        result = call.run()
        self.prepared.before |= before
        self.prepared.after |= read_layout(result)
        moved = state.parameters(result)
        self.prepared.damaged |= {
            name for name in values.keys() & moved.keys() if _differs(moved[name], values[name])
        }
        return result

    def untied(self) -> Iterator[list[torch.Tensor]]:
        """Yield each group of weights that were one on the host, and that nobody has tied again."""
        return (weights for weights in map(_weights, self._untied) if len(weights) > 1)


def _differs(moved: torch.Tensor, value: torch.Tensor) -> bool:
    is_comparable = is_dense(moved) and (moved.dtype, moved.shape) == (value.dtype, value.shape)
    return is_comparable and not torch.equal(moved.detach().cpu().nan_to_num(), value.nan_to_num())


def _weights(places: set[Place]) -> list[torch.Tensor]:
    found = (owner._parameters.get(name) for ref, name in places if (owner := ref()) is not None)
    return list({id(weight): weight for weight in found if weight is not None}.values())
