"""What a call to torch does to its arguments, and who made it."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kit.imports import is_users
from kit.private.torch import (
    DeviceContext,
    get_current_function_mode_stack,
    pop_function_mode,
    push_function_mode,
)
from kit.replay.limits import BY_TYPE
from kit.replay.operation import Operation
from kit.tensors import is_dense

_AUGMENTED = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
}
_IN_PLACE = {*_AUGMENTED, "__setitem__", "__set__", "register_hook", "retain_grad"}
_CROSS_ENTROPIES = (F.cross_entropy, F.nll_loss)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def tensors_of(call: Operation) -> list[Tensor]:
    return list(tensors_in((call.args, call.kwargs)))


def any_gradient(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))


def attribute(func: Any) -> str:
    """Return the tensor's attribute that this gets or sets, if it does."""
    is_access = getattr(func, "__name__", "") in ("__get__", "__set__")
    return getattr(func.__self__, "__name__", "") if is_access else ""


def targets(call: Operation) -> list[Tensor]:
    """Return the tensors that it changes."""
    name = getattr(call.func, "__name__", "")
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        return list(tensors_in(call.argument(0, "tensor")))
    return list(tensors_in(call.kwargs.get("out")))


def autocast_precision(tensors: list[Tensor]) -> str | None:
    for kind in {tensor.device.type for tensor in tensors}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            return BY_TYPE.get(torch.get_autocast_dtype(kind))
    return None


def counted_targets(call: Operation) -> Tensor | None:
    """Count the targets of a cross-entropy over classes that are not ignored."""
    if call.func not in _CROSS_ENTROPIES or call.argument(1, "target").is_floating_point():
        return None
    counted: Tensor = call.argument(1, "target") != call.kwargs.get("ignore_index", -100)
    return counted.sum()


def users_numbers(call: Operation, frame: FrameType | None) -> list[tuple[str, float]]:
    """Return its name with each real argument, if the user's own code made the call."""
    numbers = list(filter(_is_number, (*call.args, *call.kwargs.values())))
    frame = frame and frame.f_back
    while numbers and frame and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    is_theirs = numbers and frame and is_users(frame.f_code.co_filename)
    name = getattr(call.func, "__name__", "")
    # As floats: comparing a tensor here would pass for one of the model's own comparisons.
    return [(name, n) for n in map(float, numbers) if not math.isnan(n)] if is_theirs else []


def _is_number(value: Any) -> bool:
    if type(value) is Tensor:
        return not (value.dim() or value.requires_grad) and value.is_cpu and not value.is_complex()
    return isinstance(value, float)


def users_line() -> tuple[str, int]:
    """Return the innermost file and line of the user's that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def addends(call: Operation) -> tuple[int, int] | None:
    """Return how many addends of a sum are not zero, and in how many rows. None if it is no sum."""
    if call.func in (torch.sum, Tensor.sum) and call.input.dim() and is_dense(call.input):
        return int(call.input.count_nonzero()), len(call.input)
    if call.kwargs.get("reduction") != "sum" or not (call.args and call.input.dim()):
        return None
    count = counted_targets(call)
    return call.input.numel() if count is None else int(count), len(call.input)


def put_below(mode: TorchFunctionMode) -> None:
    """Enter a mode under all others, since it outlasts the loop's own `with` blocks."""
    modes = _take_modes(mode)
    modes.insert(sum(isinstance(other, DeviceContext) for other in modes), mode)
    for other in modes:
        push_function_mode(other)


def take_off(mode: TorchFunctionMode) -> None:
    for other in _take_modes(mode):
        push_function_mode(other)


def _take_modes(without: TorchFunctionMode) -> list[Any]:
    modes = [pop_function_mode() for _ in get_current_function_mode_stack()]
    return [mode for mode in reversed(modes) if mode is not without]


def callers() -> Iterator[str]:
    """Yield the modules whose code is running, innermost first, but torch's and the kit's."""
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_globals.get("__name__") or ""
        if name.partition(".")[0] not in ("torch", "kit", "contextlib"):
            yield name
        frame = frame.f_back
