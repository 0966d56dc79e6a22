"""Every module's inputs and results in one step, forward and backward. Used only on failure."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from kit.replay import state
from kit.replay.observer import recomputing, to_host
from kit.replay.state import Tensors
from kit.tensors import named_tensors


@dataclass
class Call:
    module: str
    ancestors: list[str]  # the calls that were running when this one began
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    output_gradients: Tensors = field(default_factory=dict)
    input_gradients: Tensors = field(default_factory=dict)


class Tracer(ExitStack):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: dict[str, Call] = {}  # in the order in which they return
        self._running: dict[str, Call] = {}
        self._counts: Counter[str] = Counter()

    def __enter__(self) -> Tracer:
        # The last module of a name is the real one, inside any wrappers.
        modules = {state.plain_name(n): m for n, m in state.unwrapped(self.model).named_modules()}
        for name, module in modules.items():
            enter = partial(self._enter, name)
            self.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            self.enter_context(module.register_forward_hook(self._leave))
        return self

    def on_host(self) -> dict[str, Call]:
        for call in self.calls.values():
            for kept in (call.inputs, call.outputs, call.output_gradients, call.input_gradients):
                kept.update(to_host(kept))
        return self.calls

    def _enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        if recomputing():
            return None
        self._counts[name] += 1
        call = Call(name, list(self._running), (args, kwargs))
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
        if recomputing():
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
