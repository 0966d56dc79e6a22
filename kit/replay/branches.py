"""ReLU and max-pool ties.

An input within rounding of a tie may honestly go either way, and moves a gradient by up to 8%.
So the device's choices are recorded, and the references make the same ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kit.replay.state import Tensors
from kit.tensors import host_copy

_RELUS = {F.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_}
_POOLS = {F.max_pool1d: 1, F.max_pool2d: 2, F.max_pool3d: 3}  # with their pooled dimensions


@dataclass
class Followed:
    """One operator's input in a reference, and how far from a tie the device's choices were."""

    input: torch.Tensor
    distance: float


class Branches(TorchFunctionMode):
    """Records the choices that operators make or, given the device's, imposes them."""

    def __init__(self, current_module: Callable[[], str], follow: Tensors | None) -> None:
        super().__init__()
        self.current_module = current_module
        self.follow = follow
        self.recorded: Tensors = {}
        self.followed: dict[str, Followed] = {}
        self.calls: Counter[str] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_relu = func in _RELUS
        if not args or not (is_relu or func in _POOLS):
            return func(*args, **kwargs)
        place = f"{self.current_module()} ({'ReLU' if is_relu else 'max-pool'})"
        self.calls[place] += 1
        if self.calls[place] > 1:
            place += f" #{self.calls[place]}"
        inputs = args[0].detach()
        if self.follow is None:
            # Inputs, not results: a wrong ReLU must not lead the references astray.
            self.recorded[place] = inputs > 0 if is_relu else inputs.clone()
        elif place in self.follow and self.follow[place].shape == inputs.shape:
            if not is_relu:
                return self._follow_pool(place, self.follow[place], func, args, kwargs)
            self._follow_relu(place, self.follow[place], args[0])
        return func(*args, **kwargs)

    def _follow_relu(self, place: str, active: torch.Tensor, inputs: torch.Tensor) -> None:
        values = inputs.data
        disputed = (values > 0) != active
        distance = float(values[disputed].abs().max()) if disputed.any() else 0.0
        self.followed[place] = Followed(values.to(torch.float32, copy=True), distance)
        # Nudging the input across zero keeps the real operator, in place or not.
        values[disputed] = active[disputed].to(values.dtype) * torch.finfo(values.dtype).tiny

    def _follow_pool(
        self, place: str, device_inputs: torch.Tensor, pool: Any, args: tuple[Any, ...], kwargs: Any
    ) -> torch.Tensor:
        inputs: torch.Tensor = args[0]
        with_indices = {**kwargs, "return_indices": True}
        _, chosen = pool(device_inputs.float(), *args[1:], **with_indices)
        first = -_POOLS[pool]
        result = inputs.flatten(first).gather(-1, chosen.flatten(first)).view_as(chosen)
        distance = float((pool(inputs.detach(), *args[1:], **kwargs) - result.detach()).max())
        self.followed[place] = Followed(host_copy(inputs).float(), distance)
        return result
