"""Finds the operator that made a NaN, and whether float64 makes it too."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from kit.devices import Device
from kit.private.torch import (
    DisableAutocast,
    OpOverload,
    TorchDispatchMode,
    tree_leaves,
    tree_map_only,
)
from kit.replay.loop.tape import UnreplayableError
from kit.replay.operators import calls, memory
from kit.replay.operators.bench import CallRunner, unobserved
from kit.replay.operators.callers import Callers
from kit.replay.operators.calls import Caller, NotComparedError
from kit.replay.operators.cuts import Arguments, cuts_of
from kit.replay.operators.kinds import OpKind, kind_of_operator
from kit.replay.operators.reference import true_results
from kit.replay.operators.samples import Sample, axes_of

_LARGEST_WHOLE = 1 << 22  # values of a call that is repeated in float64 without a cut


@dataclass
class Origin:
    """The first call on the way to a tensor that gave NaN or infinity. With no `op`, it got it."""

    caller: Caller
    op: Any = None
    arguments: Arguments | None = None  # as they were
    given: Tensor | None = None  # which was not finite before any operator met it
    is_meant: bool = False  # an infinity that the code asked for, as a mask's
    is_bypassed: bool = False  # a kernel outside torch's operators wrote it


class Tracing(TorchDispatchMode):
    """Follow where each value that is not finite comes from.

    Many are harmless, as under a mask. Only the origin of one that reaches the loss counts.
    """

    def __init__(self, callers: Callers) -> None:
        super().__init__()
        self._callers = callers
        self._origins = WeakKeyDictionary[Any, Origin]()  # by storage
        self._made = WeakSet[Any]()

    def origin_of(self, tensor: Tensor) -> Origin | None:
        if not _is_wrong(tensor):
            return None
        if found := self._origins.get(tensor.untyped_storage()):
            return found
        is_mask = not (tensor.isnan().any() or tensor.isposinf().any() or tensor.requires_grad)
        is_made = tensor.untyped_storage() in self._made
        return Origin(self._callers.now(), given=tensor, is_meant=is_mask, is_bypassed=is_made)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if "c10d" in op.namespace:
            raise UnreplayableError("The model talks to other ranks, so one cannot repeat it.")
        arguments = calls.by_name(op, args, kwargs)
        kept = arguments | {
            name: tree_map_only(Tensor, Tensor.clone, arguments[name])
            for name in calls.written(op)
            if name in arguments
        }
        pairs = zip(calls.named(arguments, Tensor), calls.named(kept, Tensor), strict=True)
        inputs = [(tensor, before) for (_, tensor), (_, before) in pairs]
        returned = op(*args, **kwargs)
        results = list(filter(memory.is_plain, calls.outcome(op, arguments, returned).values()))
        if (kind := kind_of_operator(op)) is not OpKind.VIEW:
            wrong = list(filter(_is_wrong, results)) if kind is not OpKind.UNSET else []
            origin = self._origin(op, kept, inputs, wrong) if wrong else None
            self._made.update(result.untyped_storage() for result in results)
            self._origins.update({r.untyped_storage(): origin for r in wrong if origin})
        return returned

    def _origin(
        self, op: Any, kept: Arguments, inputs: list[tuple[Tensor, Tensor]], wrong: list[Tensor]
    ) -> Origin:
        earlier = [
            (bool(before.isnan().any()), found)
            for tensor, before in inputs
            if _is_wrong(before) and (found := self.origin_of(tensor))
        ]
        if unmeant := [pair for pair in earlier if pair[0] or not pair[1].is_meant]:
            return max(unmeant, key=lambda pair: pair[0])[1]
        asks = any(isinstance(v, float) and math.isinf(v) for v in tree_leaves(kept))
        is_meant = (asks or bool(earlier)) and not any(result.isnan().any() for result in wrong)
        if is_meant:
            return earlier[0][1] if earlier else Origin(self._callers.now(), op, is_meant=True)
        return Origin(self._callers.now(), op, tree_map_only(Tensor, Tensor.clone, kept))


def _is_wrong(tensor: Tensor) -> bool:
    return memory.is_plain(tensor) and tensor.is_floating_point() and not tensor.isfinite().all()


def explain(origin: Origin, device: Device, name_of: Callable[[Any], str], unsteady: str) -> str:
    """Say what made it, and why. `unsteady` is the sentence for a result that does not repeat."""
    module = origin.caller.module
    where = f"in {module}" if module else "outside the model"
    where += ", in the backward pass" * (origin.caller.direction == "backward")
    if origin.is_bypassed:
        return f"A kernel that bypasses torch's operators, as Triton's do, made it {where}."
    if isinstance(origin.given, nn.Parameter):
        return (
            f"The weight {name_of(origin.given)} was not finite before this step, and no earlier "
            "loss was. So it began that way, or the last update or its gradient made it so."
        )
    if origin.given is not None:
        return (
            f"It came in with the data or a buffer: a tensor of shape {list(origin.given.shape)} "
            f"was not finite when it was first used {where}. Look at that step's batch."
        )
    operator = str(origin.op.overloadpacket)
    if origin.arguments is None:
        return f"It comes from an infinity that the code gives {operator} {where}, as for a mask."
    shapes = calls.shapes_of(tensor for _, tensor in calls.named(origin.arguments, Tensor))
    with torch.no_grad(), DisableAutocast():
        why = _cause(origin.op, origin.arguments, CallRunner(device)) or unsteady
    return f"{operator} made it {where}, from inputs of shape {shapes}. {why}"


def _cause(op: Any, arguments: Arguments, bench: CallRunner) -> str:
    """Make the call again, and hold its first wrong value against float64."""
    again = tree_map_only(Tensor, Tensor.clone, arguments)
    returned = calls.invoke(op, again)
    wrong = {n: t for n, t in calls.outcome(op, again, returned).items() if _is_wrong(t)}
    if not wrong:
        return ""
    name, result = next(iter(wrong.items()))
    sample = _around(op, arguments, name, result)
    call = bench.begin(op, arguments, Caller(), sample)
    got = sample.take(name, result).cpu()
    call.results = {name: got}
    try:
        with unobserved():
            true = true_results(call)[name][~got.isfinite()]
    except (NotComparedError, KeyError) as reason:
        return f"Whether float64 makes it too is not known. {reason}"
    dtype = str(got.dtype).removeprefix("torch.")
    if not true.isfinite().all():
        return (
            "Float64 makes it too from those inputs, so the cause is the model's own mathematics "
            "or its data, such as a logarithm of zero or a row that is all masked."
        )
    if (largest := float(true.abs().max())) > torch.finfo(got.dtype).max:
        return (
            f"Float64 gives {largest:.3g}, so it is an overflow of {dtype}. Compute that part in a "
            "wider type, or keep its values smaller."
        )
    return (
        f"Float64 gives {largest:.3g}, which {dtype} holds, so the kernel is wrong. Report it to "
        "the back end's maintainers."
    )


def _around(op: Any, arguments: Arguments, name: str, result: Tensor) -> Sample:
    """Return the least part of a large call that has its first wrong value."""
    size = result.numel() + sum(t.numel() for _, t in calls.named(arguments, Tensor))
    cut = next((cut for cut in cuts_of(op, arguments) if name in cut.axes), None)
    if size <= _LARGEST_WHOLE or not cut:
        return Sample()
    first = torch.unravel_index((~result.isfinite()).flatten().byte().argmax(), result.shape)
    return Sample(cut, {c: first[axis][None] // n for axis, c, n in axes_of(cut, name, result)})
