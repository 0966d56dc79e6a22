"""An optimizer's settings, and who changed them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from kit.tensors import map_tensors

# How an optimizer computes, not what.
KERNELS = ("foreach", "fused", "capturable")

Groups = list[dict[str, Any]]


def settings(optimizer: Optimizer) -> Groups:
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    copied: Groups = copy.deepcopy(map_tensors(groups, torch.Tensor.tolist))
    return copied


def counters(optimizer: Optimizer) -> dict[str, float]:
    """Some keep a count of steps on themselves, outside their state."""
    return {name: v for name, v in vars(optimizer).items() if isinstance(v, int | float)}


def held(optimizer: Optimizer) -> set[torch.Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}


def is_per_tensor(optimizer: Optimizer) -> bool:
    """Another library's, or a hook, may look at all gradients together."""
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer).__module__.startswith("torch.optim.") and not hooks


def before_every_hook(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    """The user's own hooks are a part of the update."""
    handle = optimizer.register_step_pre_hook(hook)
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks.move_to_end(handle.id, last=False)
    return handle


def altered(asked: Groups, began: Groups, ended: Groups, left: Groups) -> Iterator[tuple[str, str]]:
    """The settings that were left changed, and not by the optimizer's own step."""
    for number, (wish, first, last, now) in enumerate(zip(asked, began, ended, left, strict=False)):
        for key, value in wish.items():
            expected = value if first.get(key) == last.get(key) else last.get(key)
            if key not in KERNELS and now.get(key) != expected:
                yield f"group {number}: {key}", f"from {expected} to {now.get(key)}"
