"""Plain values that a model's code may read beside its weights, and that the loop may change."""

from __future__ import annotations

import sys
from argparse import Namespace
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from kit.imports import is_local
from kit.replay.compiling.regions import region_of

_PLAIN = (bool, int, float, str, type(None))
_REGISTERS = ("_parameters", "_buffers", "_modules")
_MOST_ITEMS = 256  # of a dict or list that counts as a setting


def attributes(module: nn.Module) -> dict[str, Any]:
    return {"training": module.training} | {  # TorchScript keeps that in C++
        key: value
        for key, value in vars(module).items()
        if key not in _REGISTERS and _is_setting(value)
    }


def shared_values(model: nn.Module) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The globals of the user's own modules, and the options and small dicts among them."""
    spaces = [
        vars(sys.modules[name])
        for name in {type(m).__module__ for m in model.modules()}
        if _is_own(name)
    ]
    for value in [value for space in spaces for key, value in space.items() if key[:2] != "__"]:
        kind = type(value)
        if kind is dict and len(value) <= _MOST_ITEMS:
            spaces.append(value)
        elif kind in (Namespace, SimpleNamespace) or _is_own(kind.__module__):
            spaces += (
                [] if isinstance(value, nn.Module | type) else [getattr(value, "__dict__", {})]
            )
    return [(s, {key: v for key, v in s.items() if type(v) in _PLAIN}) for s in spaces]


def _is_own(module: str) -> bool:
    path = vars(sys.modules[module]).get("__file__") if module in sys.modules else None
    return module == "__main__" or is_local(path)


def _is_setting(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType or (kind is partial and not value.args):
        return region_of(value) is None  # a twin has its own, which is not compiled
    items = value.values() if kind is dict else value if kind in (list, tuple) else [value]
    return len(items) <= _MOST_ITEMS and all(type(item) in (*_PLAIN, Tensor) for item in items)
