"""Finds the steps of a loop that has no optimizer, and changes its weights itself."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from kit.private.torch import (
    DisableTorchFunction,
    get_current_function_mode_stack,
    pop_function_mode,
    push_function_mode,
)
from kit.replay.choices import BACKWARDS, recomputing
from kit.replay.loop import operations
from kit.replay.operation import Operation

# Of the calls that take a weight, these record no gradient, and these change none of its values.
_LOOKS = re.compile(
    r"detach|size|stride|dim|numel|item|tolist|data_ptr|element_size|is_.*|new_.*|.*_like"
    r"|__(repr|format|hash|len|float|set|deepcopy|reduce_ex)__"
)
_MARKS = ("requires_grad_", "detach_", "register_hook", "retain_grad", "share_memory_")
_TRANSPOSES = ("T", "mT", "H", "mH")


class ByHand(Optimizer):
    """Stands for such a loop's updates, and holds the weights that they were seen to change."""

    def __init__(self) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": []}]
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)


class HandWatch(TorchFunctionMode):
    """An update begins with the first change of a weight after a backward pass.

    It is over once a weight is computed with again, or at the next backward pass.
    """

    def __init__(
        self,
        begins: Callable[[], None],
        is_over: Callable[[], None],
        is_deaf: Callable[[], bool],
        guard: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        super().__init__()
        self.begins, self.is_over, self.is_deaf, self.guard = begins, is_over, is_deaf, guard
        self.optimizer = ByHand()
        self.gradients: dict[Tensor, Tensor] = {}  # from torch.autograd.grad, by weight
        self.asked: tuple[int, Any, Any] = 0, (), ()  # its place on the tape, outputs and seeds
        self.has_gradients = self.is_updating = False
        self._weights: set[Tensor] = set()
        self._owners = WeakIdKeyDictionary()  # the weight, for each `.data` of one

    def __exit__(self, *_: Any) -> None:
        """Take this mode out, wherever the loop's own `with` blocks have left it."""
        for mode in reversed([pop_function_mode() for _ in get_current_function_mode_stack()]):
            if mode is not self:
                push_function_mode(mode)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        call = Operation(func, args, kwargs or {})
        if not self.has_gradients or recomputing() or self.is_deaf():
            return call.run()
        with self.guard():
            with DisableTorchFunction():
                changes, goes_on = self._changes_weights(call), self._goes_on(call)
            if changes and not self.is_updating:
                self.is_updating = True
                self.begins()
            elif goes_on and not changes:
                self.is_over()
        result = call.run()
        if func is Tensor.detach or operations.attribute(func) == "data":
            with DisableTorchFunction():
                if result is not None and (owner := self._owner(args[0])) is not None:
                    self._owners[result] = owner
        return result

    def _changes_weights(self, call: Operation) -> bool:
        is_mark = getattr(call.func, "__name__", "") in _MARKS
        if is_mark or operations.attribute(call.func) not in ("", "data"):
            return False
        owners = [self._owner(target) for target in operations.targets(call)]
        found = [w for w in owners if w is not None and (w.grad is not None or w in self.gradients)]
        for weight in (weight for weight in found if weight not in self._weights):
            self._weights.add(weight)
            self.optimizer.param_groups[0]["params"].append(weight)
        return bool(found)

    def _goes_on(self, call: Operation) -> bool:
        if not self.is_updating:
            return False
        if call.func in (*BACKWARDS, torch.autograd.grad):
            return True
        name, attribute = getattr(call.func, "__name__", ""), operations.attribute(call.func)
        computes = attribute in _TRANSPOSES or not (
            attribute or name in _MARKS or _LOOKS.fullmatch(name)
        )
        uses_weight = not self._weights.isdisjoint(operations.tensors_of(call))
        return computes and uses_weight and torch.is_grad_enabled()

    def _owner(self, tensor: Tensor) -> Tensor | None:
        for part in (tensor._base, tensor):
            if part is not None and part.is_leaf and part.requires_grad:
                return part
            if part is not None and part in self._owners:
                owner: Tensor = self._owners[part]
                return owner
        return None
