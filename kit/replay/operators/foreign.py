"""The reference for an operator of another library, such as torchvision or bitsandbytes.

Nothing says that such an operator draws no numbers, or computes in the type that it is given.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kit.private.torch import DispatchKey, DispatchKeySet, TorchDispatchMode, tree_map_only
from kit.replay import draws
from kit.replay.operators import calls, numbers
from kit.replay.operators.calls import NO_CPU_FORM, Call, NotComparedError, Operand
from kit.replay.operators.kinds import OpKind, kind_of_operator


def true_results(call: Call, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Return the results for the call's float64 `arguments`, or raise NotComparedError."""
    has_generator = any(calls.named(arguments, torch.Generator))
    if calls.written(call.op) or has_generator:
        raise NotComparedError("It acts outside its results, and is left to the step replay.")
    is_quantized = any(t.element_size() == 1 and t.dtype is not torch.bool for t in call.tensors)
    make = _on_dequantized_weights if is_quantized else calls.invoke
    with _apart():
        first, again = (calls.outcome(call.op, arguments, make(call.op, arguments)) for _ in "12")
    for name, result in first.items():
        is_short = result.is_floating_point() and result.dtype is not torch.float64
        if is_short or not result.is_cpu or not numbers.same_bits(result, again[name]):
            raise NotComparedError(NO_CPU_FORM)
    return first


def on_cpu(call: Call) -> Call:
    """Return the call with the results that the CPU gives in the call's own types."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value.before.clone() if isinstance(value, Operand) else value

    arguments = calls.each(call.arguments, moved)
    with _apart():
        returned = calls.invoke(call.op, arguments)
    return replace(call, results=calls.outcome(call.op, arguments, returned))


@contextmanager
def _apart() -> Iterator[None]:
    """Leave the host's generators as they were. An exception says that there is no such form."""
    with torch.random.fork_rng(devices=[]), ExitStack() as afterwards:
        afterwards.callback(draws.set_host_random_state, draws.host_random_state())
        try:
            yield
        except Exception as error:
            raise NotComparedError(NO_CPU_FORM) from error


def _on_dequantized_weights(op: Any, arguments: dict[str, Any]) -> Any:
    """Let the operator decode its weights in float32, and multiply by them in float64.

    Native code that decodes knows no float64: given that, it leaves its result unwritten.
    """
    args, kwargs = _cast(calls.split(op, arguments), torch.float64, torch.float32)
    with _WideProducts() as mode:
        kernel = DispatchKeySet(DispatchKey.CPU)  # below the mode
        returned = op.redispatch(kernel, *args, **kwargs)
    if not mode.has_multiplied:
        raise NotComparedError(NO_CPU_FORM)
    return _cast(returned, torch.float32, torch.float64)


class _WideProducts(TorchDispatchMode):
    has_multiplied = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kind_of_operator(func) is not OpKind.SUM or calls.written(func):
            return func(*args, **kwargs)
        if args[0].dtype is not torch.float32:
            return func(*args, **kwargs)
        self.has_multiplied = True
        args, kwargs = _cast((args, kwargs), torch.float32, torch.float64)
        return _cast(func(*args, **kwargs), torch.float64, torch.float32)


def _cast(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    values = tree_map_only(torch.dtype, lambda dtype: new if dtype is old else dtype, values)
    return tree_map_only(Tensor, lambda t: t.to(new) if t.dtype is old else t, values)
