"""Which module an operator's call belongs to, forward and backward, with no hook on a tensor."""

from __future__ import annotations

import threading
import traceback
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer

from kit.private.torch import current_autograd_node, current_graph_task_id, get_sequence_nr
from kit.replay.operators.calls import Caller

_MOST_EVALUATED = 4  # calls of a model with no gradient, since a step may hold a whole evaluation


class Callers(ExitStack):
    """Track which module each operator belongs to.

    Autograd numbers its nodes as they are made, so a node's number says who was running.
    """

    def __init__(
        self,
        name_of: Callable[[nn.Module], str],
        containing: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        super().__init__()
        self.name_of, self.containing = name_of, containing
        self.is_evaluating_on = False
        self._evaluated = Counter[int]()
        self._thread = threading.get_ident()
        self._running = [""]
        self._numbers, self._modules = [0], [""]  # who ran from each node's number on

    def __enter__(self) -> Callers:
        self.enter_context(register_module_forward_pre_hook(self._enter))
        self.enter_context(register_module_forward_hook(self._leave, always_call=True))
        return self

    def now(self) -> Caller:
        if current_graph_task_id() != -1:
            node = current_autograd_node()
            number = node._sequence_nr() if node and not hasattr(node, "variable") else 0
            return Caller(self._modules[bisect_right(self._numbers, number) - 1], "backward")
        if len(self._running) == 1 and (optimizer := _stepping_optimizer()):
            return Caller(optimizer, "optimizer")
        return Caller(self._running[-1])

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        if threading.get_ident() == self._thread:
            if len(self._running) == 1 and not torch.is_grad_enabled():
                self._evaluated[id(module)] += 1
                self.is_evaluating_on = self._evaluated[id(module)] > _MOST_EVALUATED
            self._running.append(type(module).__name__)
            with self.containing(self._running[-1]):
                self._running[-1] = self.name_of(module) or "model"
            self._note()

    def _leave(self, *_: Any) -> None:
        if threading.get_ident() == self._thread and len(self._running) > 1:
            self._running.pop()
            self.is_evaluating_on &= len(self._running) > 1
            self._note()

    def _note(self) -> None:
        self._numbers.append(get_sequence_nr())  # type: ignore[attr-defined]
        self._modules.append(self._running[-1])


def _stepping_optimizer() -> str:
    """Name the optimizer or the clipping that is running, from the stack.

    A loop's step begins inside an optimizer's hook, where none can be added.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name.startswith("clip_grad"):
            return "clipping"
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(owner, Optimizer):
            return type(owner).__name__
    return ""
