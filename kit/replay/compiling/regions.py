"""A module or function that torch.compile was given, and how a reference runs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from kit.private.torch import get_current_function_mode_stack
from kit.replay.choices import Choices, recomputing
from kit.replay.recording import numbered
from kit.tensors import named_tensors

# By the function that a loop calls. An attribute would spread to every wrapper of that function.
REGIONS: weakref.WeakKeyDictionary[Any, Region] = weakref.WeakKeyDictionary()


@dataclass
class Region:
    """What torch.compile was given.

    Calling it runs the original. A deep copy is bound to the copy of its module.
    """

    original: Callable[..., Any]
    backend: str

    @property
    def owner(self) -> nn.Module | None:
        """The module that it is, or is a method of."""
        owner = getattr(self.original, "__self__", self.original)
        return owner if isinstance(owner, nn.Module) else None

    @property
    def is_in_place(self) -> bool:
        """Whether `module.compile()` made it, which puts the module's hooks inside the graph."""
        return getattr(self.original, "__name__", "") == "_call_impl"

    @property
    def name(self) -> str:
        name = getattr(self.original, "__name__", type(self.original).__name__)
        is_whole = self.owner is not None and name in ("forward", "_call_impl")
        return type(self.owner).__name__ if is_whole else name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run_as(self.name, args, kwargs)

    def run_as(self, name: str, args: Any, kwargs: Any) -> Any:
        """Run the original under a name.

        The device's draws and ties in there were not recorded, so these get places of their own.
        """
        modes = [mode for mode in get_current_function_mode_stack() if isinstance(mode, Choices)]
        if not modes or recomputing() or self.is_in_place or self.original is self.owner:
            return self.original(*args, **kwargs)
        return as_one(modes[-1], name, lambda: self.original(*args, **kwargs))


def region_of(value: Any) -> Region | None:
    return REGIONS.get(value) if type(value) is type(region_of) else None


def as_one(choices: Choices, name: str, run: Callable[[], Any]) -> Any:
    """Run compiled code as one call.

    Its results are outputs, unless it is part of a module's call.
    """
    choices.running.append(f"compiled {name}")
    try:
        result = run()
    finally:
        choices.running.pop()
    for key, tensor in () if choices.running else named_tensors(result):
        if tensor.is_floating_point():
            outputs = choices.seen.outputs
            outputs[numbered(f"{name}: {key or 'output'}", outputs)] = tensor.detach().clone()
    return result
