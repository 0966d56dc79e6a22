"""Calls of a public function as a script that needs only torch and the back end."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from kit.devices import Device
from kit.private.torch import tree_map_only
from kit.watcher.operators.keeping import SCRIPT
from kit.watcher.operators.source import IS_WRONG, definitions, preamble
from kit.workloads.opinfo.samples import HOST, Sample

_BODY = f"""

def run(call, device, wide=False):
    leaves = []

    def put(tensor, trains=False):
        tensor = tensor.double() if wide and tensor.is_floating_point() else tensor
        leaves.append(tensor.to(device, copy=True).requires_grad_(trains))
        return leaves[-1]

    results = call(put, device)
    results = results if isinstance(results, (tuple, list)) else [results]
    results = [torch.as_tensor(result) for result in results if result is not None]
    results = [result.abs() if ANY_SIGN else result for result in results]
    results += [] if BACKWARD else leaves  # as the call left them
    if BACKWARD:
        ends = [result for result in results if result.requires_grad]
        torch.manual_seed(0)
        seeds = [torch.randn(t.shape).bfloat16().to(t) for t in ends]
        if ends:
            torch.autograd.backward(ends, seeds)
        results = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return [result.detach().cpu() for result in results]


for call in CALLS:
    try:
        results = run(call, device)
    except Exception as error:
        run(call, "cpu")
        print("{IS_WRONG}: the CPU runs it, and the device raises", repr(error))
        raise SystemExit(1) from None
if len(results) != len(run(call, "cpu")):
    print("{IS_WRONG}: it gives", len(results), "tensors, and the CPU", len(run(call, "cpu")))
    raise SystemExit(1)
for got, usual, true in zip(results, run(call, "cpu"), run(call, "cpu", wide=True)):
    print("got ", got, "\\ntrue", true)
    if (got.shape, got.dtype) != (usual.shape, usual.dtype):
        print("{IS_WRONG}: on the CPU its shape and type are", list(usual.shape), usual.dtype)
        raise SystemExit(1)
    got, true = got.to_dense(), true.to_dense()
    finite = true.isfinite()
    if not (got * 1.0 - true * 1.0)[finite].norm() <= LIMIT * ((true * 1.0)[finite].norm() or 1):
        print("{IS_WRONG}: it is further from float64 than", LIMIT, "of its size")
        raise SystemExit(1)
print("right")
"""


def script(
    title: str, samples: Sequence[Sample], device: Device, backward: bool, limit: float, name: str
) -> dict[str, bytes]:
    """Return the files of a script that makes these calls, and judges the last."""
    tensors: dict[str, Tensor] = {}

    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            tensors[name := f"t{len(tensors)}"] = value.detach()
            return f"put({name}{', trains=True' * value.requires_grad})"
        if isinstance(value, list | tuple):
            items = ", ".join(map(text, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * bool(items)})"
        return "device" if isinstance(value, torch.device) else repr(value)

    calls = []
    for function, args, kwargs in filter(None, map(_public_call, samples)):
        given = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs.items())]
        calls.append(f"    lambda put, device: {function}({', '.join(given)}),")
    defined, data = definitions(tensors)
    any_sign = bool(re.search("svd|eig", name))  # of a vector
    settings = f"BACKWARD, ANY_SIGN, LIMIT = {backward}, {any_sign}, {min(limit, 1e9):.3g}"
    lines = [*preamble(title, device), *defined, "CALLS = [", *calls, "]", settings]
    return {SCRIPT: ("\n".join(lines) + "\n" + _BODY).encode(), **data}


def _public_call(sample: Sample) -> tuple[str, Any, Any] | None:
    """Return the last function of torch that a sample calls. Many entries wrap theirs."""
    mode = _LastCall()
    with suppress(Exception):
        next(sample.phases(HOST, watch=lambda phase: mode))
    return mode.call


class _LastCall(TorchFunctionMode):
    call: tuple[str, Any, Any] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = resolve_name(func) or ""
        if name and not name.endswith("__get__") and "seed" not in name:
            given, named = tree_map_only(Tensor, Tensor.clone, (args, kwargs or {}))
            self.call = re.sub(r"^aten\.", "torch.ops.aten.", name), given, named
        return func(*args, **(kwargs or {}))
