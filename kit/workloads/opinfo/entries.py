"""The rows of the sweep: PyTorch's entries for its operators and optimizers, and their samples."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kit.errors import InputError, unknown_name
from kit.private.opinfo import UnaryUfuncInfo, only_cuda, op_db, optim_db
from kit.private.torch import tree_map_only
from kit.tensors import named_tensors
from kit.workloads.opinfo.large import large_samples
from kit.workloads.opinfo.samples import OnHost, Sample, is_size
from kit.workloads.opinfo.sweep import FORWARD, IN_PLACE, LARGE

OPERATORS = {
    ".".join(filter(None, [entry.name, entry.variant_test_name])): entry for entry in op_db
}
OPTIMIZERS = {f"optim.{entry.name}": entry for entry in optim_db}
_TO_INTEGERS = ("byte", "char", "short", "int", "long")  # what a NaN becomes is undefined
_STEPS = 3  # of an optimizer
_LARGEST = 1 << 16  # elements of a sample, unless all are asked for. A few take seconds.


def select(names: str | None) -> tuple[list[str], list[str]]:
    """Return the entries to run, and those among them that were asked for by name.

    A name stands for its variants too, as `div` for `div.floor_rounding`, and may have wildcards.
    """
    known = [*OPERATORS, *OPTIMIZERS]
    if names is None:
        return known, []
    asked: list[str] = []
    for word in names.replace(",", " ").split():
        pattern = word if word.startswith("torch.ops.") else word.removeprefix("torch.")
        found = [name for name in known if word == name or fnmatchcase(name, pattern)]
        found += [name for name, entry in OPERATORS.items() if entry.name == pattern]
        if not (found := found or [name for name in known if name.endswith(f".{pattern}")]):
            error = unknown_name("operator", word, known)
            hint = error.remedy.partition("Valid:")[0]
            raise InputError(error.cause, f"{hint}Names are OpInfo's, as nn.functional.gelu.")
        asked += found
    if not asked:
        raise InputError("names names no operator.", "Example: -p names=erfinv,nn.functional.gelu")
    return [*dict.fromkeys(asked)], [name for name in asked if name in names.split(",")]


def family(name: str) -> str:
    """Return the namespace that the entry's function is in, as torch.linalg."""
    found = re.match(r"(nn\.functional|linalg|special|fft|masked|signal|sparse|optim)\.", name)
    return f"torch.{found[1]}" if found else "torch"


def samples_of(
    name: str, dtype: torch.dtype, device: str, most: int | None
) -> dict[str, list[Sample]]:
    """Return an entry's samples by check. It has none in a type that PyTorch does not promise."""
    if name in OPTIMIZERS:
        return {FORWARD: _some([*_optimizer_samples(OPTIMIZERS[name], dtype, device)], most)}
    entry = OPERATORS[name]
    # An operator on integers or on complex numbers alone joins the sweep in float32.
    types = [dtype, torch.int64, torch.complex64] if dtype is torch.float32 else [dtype]
    supported = [one for one in types if one in entry.supported_dtypes(device)]
    if not supported or (only_cuda in entry.decorators and device != "cuda"):
        return {}
    dtype = supported[0]
    trains = dtype in entry.supported_backward_dtypes(device)
    given = [*entry.sample_inputs_func(entry, "cpu", dtype, trains)]
    if most and (small := [sample for sample in given if _size(sample) <= _LARGEST]):
        given = small
    given = _some(given, most)
    plain = [
        Sample(entry.op, (s.input, *s.args), s.kwargs, s.output_process_fn_grad) for s in given
    ]
    if name == "tensor_split":  # its indices
        plain = [
            replace(s, args=(s.args[0], *tree_map_only(Tensor, OnHost, s.args[1:]))) for s in plain
        ]
    function = partial(_in_place, entry.inplace_variant)
    in_place = [
        Sample(function, _untrained(one.args), _untrained(one.kwargs), out_of_place=one)
        for one, source in zip(plain, given, strict=True)
        if entry.inplace_variant and not source.broadcasts_input
    ]
    if isinstance(entry, UnaryUfuncInfo) and dtype.is_floating_point and name not in _TO_INTEGERS:
        plain += [_with_nan(one) for one in plain if one.args[0].numel() > 1][:1]
    large = [Sample(entry.op, *call) for call in large_samples(name, dtype, trains)]
    return {FORWARD: plain, IN_PLACE: in_place, LARGE: large}


def _some(samples: list[Any], most: int | None) -> list[Any]:
    """Return one sample from each of `most` stretches. A stride could keep missing an option."""
    if most is None or len(samples) <= most:
        return samples
    stretches = torch.arange(len(samples)).tensor_split(most)
    return [samples[int(one[torch.randint(len(one), ())])] for one in stretches]


def _size(sample: Any) -> int:
    return sum(tensor.numel() for _, tensor in named_tensors((sample.input, sample.args)))


def _untrained(arguments: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, arguments, is_leaf=is_size)


def _with_nan(sample: Sample) -> Sample:
    """Return the sample with one NaN. A kernel that drops it hides an overflow from GradScaler."""
    (tensor, *args), kwargs = _untrained((sample.args, sample.kwargs))
    tensor = tensor.clone().put_(torch.tensor(0), tensor.new_tensor(math.nan))
    return replace(sample, args=(tensor, *args), kwargs=kwargs)


def _in_place(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the tensor that was given, which is what must have changed."""
    function(tensor, *args, **kwargs)
    return tensor


def _optimizer_samples(entry: Any, dtype: torch.dtype, device: str) -> Iterator[Sample]:
    if entry.only_supports_sparse_grads:
        return
    ways: list[dict[str, int]] = [{}]
    if entry.step_requires_closure:  # L-BFGS, which would take 20 iterations in each step
        ways = [{"max_iter": 1}]
    if "foreach" in entry.supported_impls:
        ways = [{"foreach": False}, {"foreach": True}]
    if device in entry.supports_fused_on:
        ways.append({"fused": True})
    for way in ways:
        for options in entry.optim_inputs_func(device="cpu", dtype=dtype):
            weights, aims = ([torch.randn(n, 5).to(dtype) for n in (7, 33)] for _ in range(2))
            kwargs = tree_map_only(Tensor, OnHost, options.kwargs | way)
            yield Sample(partial(_stepped, entry.optim_cls), (weights, aims), kwargs)


def _stepped(kind: Any, weights: list[Tensor], aims: list[Tensor], **options: Any) -> list[Tensor]:
    """Return the weights after some steps on their squared distance from the aims."""
    optimizer = kind([weight.requires_grad_() for weight in weights], **options)

    @torch.no_grad()
    def loss() -> Any:
        for weight, aim in zip(weights, aims, strict=True):
            weight.grad = weight - aim
        return sum(weight.grad.square().sum() / 2 for weight in weights if weight.grad is not None)

    for _ in range(_STEPS):
        optimizer.step(loss)
    return [weight.detach() for weight in weights]
