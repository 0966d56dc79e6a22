"""An optimizer's settings and state, and who changed them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from kit.private.torch import is_traceable_wrapper_subclass, transform_subclass
from kit.replay.state import State, Tensors
from kit.tensors import decoded, host_copy, is_distributed, map_tensors

# How an optimizer computes, not what.
KERNELS = ("foreach", "fused", "capturable")

Groups = list[dict[str, Any]]


class _InTensor(float):
    """A number that a step has added to its group as a tensor, and that a new optimizer lacks."""


def settings(optimizer: Optimizer) -> Groups:
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    defaults = getattr(optimizer, "defaults", {})
    plain: Groups = copy.deepcopy(map_tensors(groups, torch.Tensor.tolist))
    for group, own in zip(groups, plain, strict=True):
        added = (key for key in group.keys() - defaults if isinstance(group[key], Tensor))
        own |= {key: _InTensor(own[key]) for key in added if isinstance(own[key], float)}
    return plain


def impose(optimizer: Optimizer, groups: Sequence[dict[str, Any]]) -> None:
    """Give it these settings, and plain kernels. What it keeps as a tensor stays one."""
    for group, asked in zip(optimizer.param_groups, groups, strict=False):
        for key, value in asked.items():
            if isinstance(own := group.get(key), Tensor):
                group[key] = own.new_tensor(value)
            elif isinstance(value, _InTensor):
                group[key] = torch.tensor(value)
            elif map_tensors(own, Tensor.tolist) != value or key not in group:
                group[key] = copy.deepcopy(value)
    for group in optimizer.param_groups:
        group |= {key: False for key in KERNELS if key in group}


def has_codes(tensor: Tensor) -> bool:
    """Return whether it is a subclass that keeps its values as codes and scales."""
    return is_traceable_wrapper_subclass(tensor) and not is_distributed(tensor)


def copied(tensor: Tensor, copy: Callable[[Tensor], Tensor] = host_copy) -> Tensor:
    """Copy a tensor, and a quantized one's codes, which its `to` and `clone` may share."""
    if not has_codes(tensor):
        return copy(tensor)
    whole: Tensor = transform_subclass(tensor, lambda _, inner: copied(inner))  # type: ignore[no-untyped-call]
    return whole


def values(weight: Tensor) -> Tensor:
    """Return a quantized weight's values as a plain tensor, and any other as it is."""
    if not has_codes(weight):
        return weight
    if (own := decoded(weight.detach())) is not None:
        return own
    return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device).copy_(
        weight.detach()
    )


def numbers(name: str, states: Mapping[str, Mapping[str, Any]]) -> Tensors:
    """Return the state of this weight as plain tensors, by place."""
    entries = states.get(name, {}).items()
    return dict(found for key, value in entries for found in _numbers(f"{name}: {key}", value))


def all_numbers(state: State) -> Tensors:
    """Return the weights and their state as plain tensors, by place."""
    found = {name: values(weight) for name, weight in state.weights.items()}
    return found | {k: v for n in state.weights for k, v in numbers(n, state.optimizer).items()}


def _numbers(place: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and has_codes(value):
        value = {key: getattr(value, key) for key in value.__tensor_flatten__()[0]}  # type: ignore[attr-defined]
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, int | float):
        yield place, torch.tensor(value, dtype=torch.float64)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(f"{place}.{key}", item)


def counters(optimizer: Optimizer) -> dict[str, float]:
    """Return the numbers that an optimizer keeps on itself, such as a count of steps."""
    return {name: v for name, v in vars(optimizer).items() if isinstance(v, int | float)}


def held(optimizer: Optimizer) -> set[torch.Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}


def is_per_tensor(optimizer: Optimizer) -> bool:
    """Return whether each weight is updated alone.

    Another library's, or a hook, may look at all gradients together.
    """
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return f"{type(optimizer).__module__}.".startswith("torch.optim.") and not hooks


def before_every_hook(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    """Add a hook that runs before the user's own, which are a part of the update."""
    handle = optimizer.register_step_pre_hook(hook)
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks.move_to_end(handle.id, last=False)
    return handle


def altered(asked: Groups, began: Groups, ended: Groups, left: Groups) -> Iterator[tuple[str, str]]:
    """Yield the settings that were left changed, and not by the optimizer's own step."""
    for number, (wish, first, last, now) in enumerate(zip(asked, began, ended, left, strict=False)):
        for key, value in wish.items():
            expected = value if first.get(key) == last.get(key) else last.get(key)
            if key not in KERNELS and now.get(key) != expected:
                yield f"group {number}: {key}", f"from {expected} to {now.get(key)}"
