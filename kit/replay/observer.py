"""Watching one step through PyTorch's hooks."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from kit.replay import state
from kit.replay.branches import Branches
from kit.replay.state import Tensors
from kit.tensors import host_copy, named_tensors

RETURNED_LOSS = "returned loss"


class Observer(ExitStack):
    """Keeps what a step computes where it is: reading a lazy tensor early would cut its graph."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, follow: Tensors | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.optimizer = optimizer
        self.outputs: Tensors = {}  # of the modules that the step itself calls
        self.gradients: Tensors = {}  # as the optimizer gets them
        self.output_devices: dict[str, torch.device] = {}  # of every module
        self.dtypes: set[torch.dtype] = set()
        running: list[str] = []
        # Not through self: in a cycle, each step's gradients would wait for the garbage collector.
        self.branches = Branches(lambda: running[-1] if running else "step", follow)
        self._running = running
        self._calls: Counter[str] = Counter()

    def __enter__(self) -> Observer:
        for name, module in state.unwrapped(self.model).named_modules():
            name = state.plain_name(name) or "model"
            self.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
            self.enter_context(module.register_forward_hook(partial(self._leave, name)))
        self.enter_context(self.optimizer.register_step_pre_hook(self.before_update))
        self.enter_context(self.branches)
        return self

    def before_update(self, *_: Any) -> None:
        for name, parameter in state.parameters(self.model).items():
            if parameter.grad is not None:
                # No detach: on XLA, such a view can miss an all-reduce that the optimizer gets.
                self.gradients[name] = parameter.grad.clone()

    def keep_loss(self, loss: torch.Tensor) -> None:
        self.outputs[RETURNED_LOSS] = loss.detach()
        self.output_devices[RETURNED_LOSS] = loss.device

    def _enter(self, name: str, *_: Any) -> None:
        if not recomputing():
            self._running.append(name)

    def _leave(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if recomputing():
            return
        self._running.pop()
        tensors = {key: t for key, t in named_tensors(output) if t.is_floating_point()}
        for tensor in tensors.values():
            self.dtypes.add(tensor.dtype)
            self.output_devices[name] = tensor.device
        if not self._running:
            self._calls[name] += 1
            call = name if self._calls[name] == 1 else f"{name} #{self._calls[name]}"
            for key, tensor in tensors.items():
                self.outputs[f"{call}: {key or 'output'}"] = tensor.detach().clone()


def to_host(tensors: Tensors) -> Tensors:
    """Empties `tensors` as it goes, so that both copies never exist in full."""
    return {name: host_copy(tensors.pop(name)) for name in list(tensors)}


def recomputing() -> bool:
    """Gradient checkpointing runs modules again inside the backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)
