"""The true results of a call: the same operator in float64 on the CPU, or its formula."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kit.errors import headline
from kit.replay.operators import calls, foreign, memory, numbers
from kit.replay.operators.attention import attention
from kit.replay.operators.calls import (
    NO_CPU_FORM,
    BrokenReferenceError,
    Call,
    NotComparedError,
    Operand,
)
from kit.replay.operators.kinds import OpKind, is_attention, kind_of, plain_name

Results = dict[str, Tensor]
# Changes an argument's float64 copy, given its name and the tensor that the device had.
Change = Callable[[str, Tensor, Tensor], Tensor]

# How torch says that it has no such kernel, and how a private one refuses float64.
_NO_KERNEL = r"not (compiled|implemented|supported)|cuda|cudnn"
_NO_FLOAT64 = r"double|float|dtype|scalar.?type"
_BOOKKEEPING = ("found_inf", "inv_scale", "grad_scale", "state_steps")  # float32 in any kernel
_FOLLOW_THEIR_TYPE = ("nan_to_num", "nextafter")
_READ_MEMORY = r"as_strided.*|_reshape_alias.*"
_SEVERAL_ANSWERS = r"_?linalg_(svd|eig.*|lstsq|lu.*|ldl.*|det|slogdet)|geqrf|_unique.*|histogram"


def true_results(call: Call, change: Change | None = None) -> Results:
    if re.fullmatch(_SEVERAL_ANSWERS, plain_name(call.op)):
        raise NotComparedError("It has several right results.")
    if plain_name(call.op).startswith("grid_sampler") and call.dtype.itemsize < 4:
        raise NotComparedError("Its positions are lost in 16 bits.")
    if plain_name(call.op) in ("_dirichlet_grad", "_standard_gamma_grad"):
        raise NotComparedError("It is an approximation, by series whose terms cancel in float32.")
    if plain_name(call.op).startswith("mkldnn"):
        raise NotComparedError(NO_CPU_FORM)
    arguments = wide_arguments(call, change)
    if plain_name(call.op) == "_grouped_mm":
        return {"result": _grouped_product(arguments)}
    if plain_name(call.op).endswith("dist_backward") and arguments["p"] == math.inf:
        # They find the largest difference by its being equal to the saved distance.
        if "cdist" in arguments:
            arguments["cdist"] = torch.cdist(arguments["x1"], arguments["x2"], math.inf)
        else:
            arguments["pdist"] = torch.pdist(arguments["self"], math.inf)
    if is_attention(call.op):
        return attention(arguments)
    if call.op.namespace != "aten":
        return foreign.true_results(call, arguments)
    try:
        return calls.outcome(call.op, arguments, _on_cpu(call.op, arguments))
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
        if _has_no_cpu_form(call, error):
            raise NotComparedError(NO_CPU_FORM) from error
        raise BrokenReferenceError(headline(error)) from error


def _has_no_cpu_form(call: Call, error: Exception) -> bool:
    if isinstance(error, NotImplementedError):
        return True
    is_private = call.op.__name__.startswith("_")
    pattern = f"{_NO_KERNEL}|{_NO_FLOAT64}" if is_private else _NO_KERNEL
    return bool(re.search(pattern, str(error).lower()))


def keeps_type(call: Call) -> bool:
    """Return whether its reference keeps the type, as a view's must, which may read the bits."""
    return kind_of(call) is OpKind.VIEW or plain_name(call.op) in _FOLLOW_THEIR_TYPE


def reads_memory(call: Call) -> bool:
    """Return whether its result follows from its argument's strides."""
    return bool(re.fullmatch(_READ_MEMORY, plain_name(call.op)))


def wide_settings(call: Call) -> dict[str, Any]:
    """Return the arguments that send a call to float64 on the CPU, besides its tensors."""
    known, settings = calls.parameters(call.op), dict[str, Any]()
    if call.argument("device") is not None:
        settings["device"] = torch.device("cpu")
    for name in {"half_to_float", "pin_memory"} & call.arguments.keys():
        settings[name] = False
    if reads_memory(call) and call.argument("storage_offset") is not None:
        offset = call.operands["self"].offset
        settings["storage_offset"] = call.argument("storage_offset") - offset
        if settings["storage_offset"] < 0:
            raise NotComparedError("It reads memory before its input, which is not kept.")
        steps = zip(call.argument("size"), call.argument("stride"), strict=True)
        last = settings["storage_offset"] + sum((side - 1) * stride for side, stride in steps)
        if 0 < memory.stretch(call.argument("self")).numel() <= last:
            raise NotComparedError("It reads memory after its input, which is not kept.")
    if re.fullmatch("_scaled_dot_product_flash_attention(_backward)?", plain_name(call.op)):
        settings["to_last_key"] = True  # the other kernels begin a causal mask at the first
    if "rms_norm" in plain_name(call.op) and "eps" in known and call.argument("eps") is None:
        settings["eps"] = torch.finfo(torch.promote_types(call.dtype, torch.float32)).eps
    if plain_name(call.op) == "linalg_pinv" and not {"atol", "rtol"} & call.operands.keys():
        cutoff = torch.finfo(call.dtype).eps * max(call.tensors[0].shape[-2:])
        if call.op._overloadname == "atol_rtol_tensor":  # its rank follows the working type
            settings["rtol"] = torch.tensor(cutoff, dtype=torch.float64)
    if keeps_type(call):
        return settings
    for name, value in call.arguments.items():
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            settings[name] = torch.complex128 if value.is_complex else torch.float64
    is_factory = "dtype" in known and not call.operands
    if is_factory and any(result.is_floating_point() for result in call.results.values()):
        settings["dtype"] = torch.float64
    return settings


def wide_arguments(call: Call, change: Change | None = None) -> dict[str, Any]:
    """Return the call's arguments in float64.

    They are contiguous, so that no fault of the CPU's with strides can pass for the truth.
    """
    names, keeps = {operand: name for name, operand in call.operands.items()}, keeps_type(call)
    outs = [argument.name for argument in call.op._schema.arguments if argument.is_out]

    def wide(value: Any) -> Any:
        if not isinstance(value, Operand):
            return value
        if reads_memory(call):
            return memory.placed(value.before, 0, torch.device("cpu"))
        if keeps or names[value].startswith(_BOOKKEEPING):
            return value.before.clone(memory_format=torch.contiguous_format)
        copy = numbers.widened(value.before)
        if names[value].partition("[")[0] in outs:
            return copy.clone()  # the operator may resize it, and NumPy's memory cannot be
        return change(names[value], copy, value.before) if change else copy

    return calls.each(call.arguments, wide) | wide_settings(call)


def _grouped_product(arguments: dict[str, Any]) -> Tensor:
    """Multiply each expert's run of rows, or of terms, as `offs` divides them."""
    left, right, ends = arguments["self"], arguments["mat2"], arguments.get("offs")
    runs = [] if ends is None else [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
    if runs and arguments.get("bias") is None:
        if (left.dim(), right.dim()) == (2, 2):
            return torch.stack([left[:, run] @ right[run] for run in runs])
        # Rows after the last run would be whatever the memory held.
        if (left.dim(), right.dim()) == (2, 3) and runs[-1].stop == len(left):
            return torch.cat([left[run] @ matrix for run, matrix in zip(runs, right, strict=True)])
    raise NotComparedError(NO_CPU_FORM)


def _on_cpu(op: Any, arguments: dict[str, Any]) -> Any:
    try:
        return calls.invoke(op, arguments)
    except NotImplementedError:
        from kit.private.torch import decomposition_table

        if op not in decomposition_table:
            raise
        args, kwargs = calls.split(op, arguments)
        return decomposition_table[op](*args, **kwargs)
