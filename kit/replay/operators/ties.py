"""Results of which several are right: an index among equal values, and one of several writers."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from kit.replay.operators import numbers
from kit.replay.operators.calls import Call, parameters
from kit.replay.operators.kinds import plain_name

_PICKS = (
    "max", "min", "argmax", "argmin", "cummax", "cummin", "sort", "topk", "kthvalue", "median",
    "mode",
)  # fmt: skip


def picked(call: Call, result: Tensor) -> Tensor:
    """Return the values that indices point at, since any of several equal ones is right."""
    name, source = plain_name(call.op), call.argument("self")
    is_pool = "max_pool" in name and "backward" not in name
    if not (is_pool or name in _PICKS) or not result.numel() or isinstance(source, list):
        return result
    axis = call.argument("dim")
    is_index = result.dtype is torch.int64 and (source.dtype is not torch.int64 or "arg" in name)
    if is_index and source.dim():
        if is_pool:
            sides = int(name.partition("max_pool")[2][0])
            source, result, axis = source.flatten(-sides), result.flatten(-sides), -1
        elif axis is None:
            source, result, axis = source.flatten(), result.flatten(), 0
        result = result if result.dim() == source.dim() else result.unsqueeze(axis)
        inside = result.clamp(0, source.shape[axis] - 1)
        values = numbers.widened(source).double().gather(axis, inside)
        result = values.where(inside == result, torch.inf)
    is_unordered = name == "topk" and not call.argument("sorted")
    return result.sort(axis).values if is_unordered else result


def as_chosen(call: Call, got: Tensor, true: Tensor) -> Tensor:
    """Return the truth of an exact operator, with the device's choice wherever it had one."""
    name = plain_name(call.op)
    if "upsample_nearest" in name:
        return _with_either_neighbour(call, numbers.widened(got), true)
    if true.numel() and any(word in name for word in ("scatter", "put", "index_copy")):
        return _with_any_writer(call, got, true)
    if got.is_floating_point() and got.element_size() == 1:  # NaN, infinity or the largest number
        return true.where(true.abs() <= torch.finfo(got.dtype).max, numbers.widened(got))
    return true


def _with_either_neighbour(call: Call, got: Tensor, true: Tensor) -> Tensor:
    """Return the truth of a nearest upsampling, with the device's side at each border.

    A position on the border of two pixels is worked out in float32, and falls on either.
    """
    source, choices = numbers.widened(call.tensors[0]), []
    scales = [call.argument(n) for n in parameters(call.op) if n.startswith("scales")]
    for old, new, scale in zip(source.shape[2:], true.shape[2:], scales, strict=False):
        centres = torch.arange(new).double() + ("exact" in plain_name(call.op)) / 2
        places = centres * (1 / scale if scale else old / new)
        choices.append([(places * (1 + e)).long().clamp(max=old - 1) for e in (-(2**-22), 2**-22)])
    for indices in product(*choices) if choices else ():
        other = torch.ops.aten.index(source, [None, None, *torch.meshgrid(*indices, indexing="ij")])
        true = other.where(other == got, true)
    return true


def _with_any_writer(call: Call, got: Tensor, true: Tensor) -> Tensor:
    """Return the truth with the device's writer wherever an index is repeated."""
    name, index, axis = plain_name(call.op), call.argument("index"), call.argument("dim")
    places = torch.arange(true.numel()).view(true.shape)
    if name == "scatter" and call.argument("src") is not None and index.numel() > 1:
        places = torch.atleast_1d(places).gather(axis, index)
        written = call.argument("src")[tuple(map(slice, index.shape))]
    elif name == "index_copy":
        places, written = places.index_select(axis, index), call.argument("source")
    elif name == "put":
        places, written = places.take(index).flatten(), call.argument("source").flatten()
    elif "index_put" in name:
        indices = [None if i is None else i.before for i in call.arguments["indices"]]
        places, written = torch.ops.aten.index(places, indices), call.argument("values")
    else:
        return true
    places, written = torch.broadcast_tensors(places, numbers.widened(written).to(true.dtype))
    kept = numbers.widened(got).flatten()[places] == written
    return true.flatten().index_put((places[kept],), written[kept]).view(true.shape)
