"""Every module's inputs and results in one step, forward and backward. Used only on failure."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from kit.replay.choices import recomputing
from kit.replay.state import Tensors
from kit.tensors import named_tensors, to_host


@dataclass
class Traced:
    module: str
    ancestors: list[str]  # the calls that were running when this one began
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    output_gradients: Tensors = field(default_factory=dict)
    input_gradients: Tensors = field(default_factory=dict)


class Tracer(ExitStack):
    def __init__(self, modules: dict[str, nn.Module]) -> None:
        super().__init__()
        self.modules = modules
        self.calls: dict[str, Traced] = {}  # in the order in which they return
        self._running: dict[str, Traced] = {}
        self._counts: Counter[str] = Counter()

    def __enter__(self) -> Tracer:
        for name, module in self.modules.items():
            # Outside the observer's hooks, which change what a dropout gets and returns.
            enter, first = partial(self._enter, name), {"prepend": True, "with_kwargs": True}
            self.enter_context(nn.Module.register_forward_pre_hook(module, enter, **first))
            self.enter_context(nn.Module.register_forward_hook(module, self._leave))
        return self

    def on_host(self) -> dict[str, Traced]:
        for call in self.calls.values():
            for kept in (call.inputs, call.outputs, call.output_gradients, call.input_gradients):
                kept.update(to_host(kept))
        return self.calls

    def _enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or recomputing():
            return None
        self._counts[name] += 1
        call = Traced(name, list(self._running), (args, kwargs))
        self._running[f"{name} #{self._counts[name]}"] = call
        call.inputs = _copies(call.arguments)

        def own(key: str, value: Any) -> Any:
            # A copy of its own gets this module's share of the gradient, not every user's sum.
            if isinstance(value, torch.Tensor) and value.requires_grad:
                value = value.clone()
                value.register_hook(partial(_keep, call.input_gradients, key))
            return value

        args = tuple(own(f"0.{n}", value) for n, value in enumerate(args))
        return args, {key: own(f"1.{key}", value) for key, value in kwargs.items()}

    def _leave(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or recomputing():
            return
        key, call = self._running.popitem()
        self.calls[key] = call
        call.outputs = _copies(output)
        for name, tensor in named_tensors(output):
            if tensor.requires_grad:
                tensor.register_hook(partial(_keep, call.output_gradients, name))


def _copies(value: Any) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in named_tensors(value)}


def _keep(kept: Tensors, name: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        kept[name] = gradient.detach().clone()
