"""Puts back what the model's own code changes while it is replayed.

A twin is a deep copy, but it shares the model's functions: a hook that collects activations would
add the twin's to the user's list.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from kit.replay.loop.reach import is_own, names_in
from kit.replay.loop.step import LoopStep

_ABSENT = object()
_MOST_ITEMS = 4096  # of one container, that are looked into: a data set has too many
_MOST_ELEMENTS = 1 << 22  # of a tensor that is copied


def variables_kept(steps: list[LoopStep]) -> AbstractContextManager[None]:
    """Restore each container, variable, attribute and tensor that the steps' code can reach."""
    hooks = vars(torch.nn.modules.module)
    waiting: list[Any] = [value for name, value in hooks.items() if name.startswith("_global_")]
    for step in steps:
        waiting += [*step.stage.live.members.values(), step.stage.hooks, step.stage.later_hooks]
        waiting += [getattr(event, "func", None) for event in step.writer.events]
        waiting += step.writer.hooks
    return reachable_kept(waiting)


@contextmanager
def reachable_kept(roots: Iterable[Any]) -> Iterator[None]:
    """Restore all that these functions, classes and objects lead to."""
    waiting = list(roots)
    met: dict[int, Any] = {}
    with ExitStack() as undo:
        while waiting:
            if id(thing := waiting.pop()) not in met:
                met[id(thing)] = thing
                waiting += _keep(thing, undo)
        yield


def _keep(thing: Any, undo: ExitStack) -> Iterable[Any]:
    """Have `undo` restore the thing itself, and return what it leads to."""
    kind = type(thing)
    if issubclass(kind, dict | list | set | deque):
        items = _items(thing)
        undo.callback(_refill, thing, items)
        return items[-_MOST_ITEMS:]
    if kind is tuple:
        return thing[:_MOST_ITEMS]
    if kind is Tensor and not thing.requires_grad and thing.numel() <= _MOST_ELEMENTS:
        with suppress(RuntimeError):  # an inference tensor counts no changes
            undo.callback(_rewrite, thing, thing._version, thing.clone())
    elif kind is torch.Generator:
        undo.callback(thing.set_state, thing.get_state())
    elif kind is CellType:
        with suppress(ValueError):  # an empty one
            undo.callback(setattr, thing, "cell_contents", thing.cell_contents)
            return [thing.cell_contents]
    elif kind is MethodType:
        return [thing.__func__, thing.__self__]
    elif kind in (staticmethod, classmethod):
        return [thing.__func__]
    elif kind is partial:
        return [thing.func, thing.args, thing.keywords]
    elif kind is FunctionType:
        names = set(names_in(thing.__code__)) if is_own(thing) else ()
        variables = {name: thing.__globals__.get(name, _ABSENT) for name in names}
        undo.callback(_reassign, thing.__globals__, variables)
        return [*(thing.__closure__ or ()), thing.__defaults__, *variables.values()]
    elif issubclass(kind, type):
        if is_own(thing):
            attributes = dict(vars(thing))
            undo.callback(_reset_class, thing, attributes)
            return [*attributes.values(), *thing.__bases__]
    elif issubclass(kind, nn.Module | SimpleNamespace) or (kind is not ModuleType and is_own(kind)):
        return [kind, getattr(thing, "__dict__", None)]
    return ()


def _items(container: Any) -> list[Any]:
    is_dict = isinstance(container, dict)
    return [part for pair in list(container.items()) for part in pair] if is_dict else [*container]


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _rewrite(tensor: Tensor, version: int, values: Tensor) -> None:
    if tensor._version != version:
        tensor.detach_().copy_(values)


def _reassign(space: dict[str, Any], variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        if value is _ABSENT:
            space.pop(name, None)
        else:
            space[name] = value


def _reset_class(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)
