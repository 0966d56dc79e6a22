"""The dispatch mode that sees every operator of a step, and has each judged as it goes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from kit.private.torch import (
    DisableTorchFunction,
    DispatchKey,
    OpOverload,
    SetExcludeDispatchKeyGuard,
    TorchDispatchMode,
    TorchDispatchModeKey,
    get_current_dispatch_mode_stack,
    get_dispatch_mode,
    pop_dispatch_mode,
    push_dispatch_mode,
    wait_tensor,
)
from kit.replay import compiled
from kit.replay.operators import calls, memory
from kit.replay.operators.bench import BATCH_BYTES
from kit.replay.operators.callers import Callers
from kit.replay.operators.calls import NotComparedError
from kit.replay.operators.cuts import Arguments
from kit.replay.operators.examiner import Examiner
from kit.replay.operators.kinds import is_attention
from kit.replay.operators.samples import Sample
from kit.tensors import named_tensors

FUSED_DROPOUT = "Fused attention hides its dropout's mask, so it was judged in a call without."
EVALUATION = "Of a model's many calls with no gradient, only the first few were looked at."
Part = tuple[Arguments, list[Sample]]
_LARGEST_BUFFER = 2**27  # values. DeepSpeed's buckets have 5e8, however small the model.


@contextmanager
def recording(
    examiner: Examiner,
    name_of: Callable[[nn.Module], str],
    lasting: Sequence[Any] | None = None,
    eager: bool = True,
) -> Iterator[None]:
    """Judge every operator of one step. Call `examiner.finish()` afterwards.

    A loop's step begins and ends inside its own `with` blocks. Only the dispatch modes in `lasting`
    outlive it, so the others stay on top. With `eager`, compiled code runs as it was written.
    """
    with (
        compiled.eagerly() if eager else nullcontext(),
        Callers(name_of, examiner.containing) as callers,
    ):
        mode = _Mode(examiner, callers)
        with _set_aside(lambda top: lasting is not None and top not in lasting):
            mode.__enter__()
        try:
            yield
        finally:
            with _set_aside(lambda top: top is not mode):
                mode.__exit__(None, None, None)
    examiner.judge_waiting()


def active_modes() -> list[Any]:
    return list(get_current_dispatch_mode_stack())


@contextmanager
def _set_aside(is_in_the_way: Callable[[Any], bool]) -> Iterator[None]:
    taken = []
    while (modes := active_modes()) and is_in_the_way(modes[-1]):
        taken.append(pop_dispatch_mode())
    try:
        yield
    finally:
        for mode in reversed(taken):
            push_dispatch_mode(mode)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, examiner: Examiner, callers: Callers) -> None:
        super().__init__()
        self.examiner, self.callers = examiner, callers
        self.bench, self.survey = examiner.bench, examiner.survey

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if get_dispatch_mode(TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # as when DTensor works out a shape: no kernel runs
        is_lazy_view = func is torch.ops.aten.as_strided.default and self.bench.device.is_lazy
        if is_lazy_view and math.prod(args[1]) > args[0].numel():
            # As it is unwatched. Under a mode, torch_xla cannot lower a view that overlaps itself.
            func = torch.ops.aten.as_strided_copy.default
        if self.callers.is_evaluating_on:
            self.survey.notes.add(EVALUATION)
            return func(*args, **kwargs)
        if isinstance(func, OpOverload) and any(map(_has_own_dispatch, types)):
            return NotImplemented  # a subclass turns it into calls on plain tensors
        parts: list[Part] = []
        with self.examiner.containing(func), DisableTorchFunction():
            parts = self._to_judge(func, args, kwargs)
        with _lazy_signs():
            if not parts:
                return _settled(func, func(*args, **kwargs))
            if len(parts) == 1:
                return self.run(func, args, kwargs, *parts[0])
            returned = [self.run(func, *calls.split(func, part[0]), *part) for part in parts]
        return [tensor for part in returned for tensor in part] if func._schema.returns else None

    def run(
        self, op: Any, args: Any, kwargs: Any, arguments: Arguments, samples: list[Sample]
    ) -> Any:
        """Make the user's call, once and as it came. Only it may raise."""
        begun, hides_mask = [], is_attention(op) and arguments.get("dropout_p")
        with self.examiner.containing(op):
            if hides_mask:
                self.survey.notes.add(FUSED_DROPOUT)
                arguments["dropout_p"] = 0.0
            caller = self.callers.now()
            begun = [(self.bench.begin(op, arguments, caller, s), s) for s in samples]
        returned = op(*args, **kwargs)
        if begun:
            with self.examiner.containing(op):
                judged = calls.invoke(op, arguments) if hides_mask else returned
                for sample in self.examiner.sampler.suspects(op, arguments, judged, samples):
                    begun.append((self.bench.begin(op, arguments, caller, sample), sample))
                for number, (call, sample) in enumerate(begun):
                    call.is_further = number > 0
                    self.bench.end(call, arguments, judged, sample)
                del begun, call  # so that each goes as soon as it is judged
        if self.bench.is_due:
            self.examiner.judge_waiting()
        return returned

    def _to_judge(self, op: Any, args: Any, kwargs: Any) -> list[Part]:
        """Return the call's arguments by name, in parts. No part, if it is not to be judged."""
        if not isinstance(op, OpOverload):
            raise NotComparedError("It runs a function, and is no kernel.")
        sampler = self.examiner.sampler
        is_whole = sampler.takes_whole(args)
        if not (is_whole or sampler.is_due(op, args)):
            self.survey.passed_over += 1
            return []
        arguments = calls.by_name(op, args, kwargs)
        tensors = [tensor for _, tensor in calls.named(arguments, Tensor)]
        places = [arguments.get("device"), *(tensor.device for tensor in tensors)]
        if not any(map(self.bench.is_here, places)) or not _computes(op):
            return []
        if self.bench.is_capturing:
            raise NotComparedError("It is captured in a graph, where no result can be read.")
        if reason := _unreadable(op, arguments, tensors):
            raise NotComparedError(reason)
        if is_whole:
            parts = _parts(arguments) if calls.is_on_lists(op) else [arguments]
            return [(part, [Sample()]) for part in parts]
        samples = sampler.samples(op, arguments)
        self.survey.passed_over += not samples
        return [(arguments, samples)] if samples else []


@contextmanager
def _lazy_signs() -> Iterator[None]:
    """Heed the bits that mark a tensor as conjugated or negated, which a mode would ignore."""
    keys, excluding = DispatchKey, SetExcludeDispatchKeyGuard
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        yield


def _has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _computes(op: Any) -> bool:
    """Return whether it gives or writes values, and does not only keep books or ask a form."""
    kinds = [str(entry.type) for entry in op._schema.returns]
    gives = any("Tensor" in kind or kind == "number" for kind in kinds)
    return gives or bool(calls.written(op))


def _settled(op: Any, returned: Any) -> Any:
    """Wait for a collective's result, which DTensor views while it is still being written."""
    if getattr(op, "namespace", "").startswith("_c10d_functional") and "group_name" in str(
        op._schema
    ):
        for _, tensor in named_tensors(returned):
            wait_tensor(tensor)
    return returned


def _unreadable(op: Any, arguments: dict[str, Any], tensors: list[Tensor]) -> str:
    if "c10d" in op.namespace or op.namespace == "fsdp" or "group_name" in arguments:
        return "It is part of a collective, whose other inputs are on other ranks."
    if "quantize" in op.__name__:
        return "It quantizes or dequantizes, which has no float64 form."
    is_plain = arguments.get("layout") in (None, torch.strided)
    is_plain &= not re.search("sparse|nested|to_mkldnn|efficientzero", op.__name__)
    if not (is_plain and all(map(memory.is_plain, tensors))):
        return memory.NOT_PLAIN
    largest = max([math.prod(calls.asked_shape(arguments) or ()), *map(Tensor.numel, tensors)])
    if largest > _LARGEST_BUFFER and (op.is_view or "empty" in op.__name__):
        return "It only makes or views a buffer that is too large to copy."
    return ""


def _parts(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Split a call on all of a model's weights into parts that fit in the host's memory."""
    tensors, start, size = calls.first_list(arguments), 0, 0
    if any(len(v) not in (0, len(tensors)) for v in arguments.values() if isinstance(v, list)):
        yield arguments  # for torch to refuse, before it has changed any
        return
    for end, tensor in enumerate(tensors, 1):
        size += 64 * tensor.numel()
        if size > BATCH_BYTES or end == len(tensors):
            is_whole = end - start == len(tensors)
            yield arguments if is_whole else calls.part(arguments, slice(start, end))
            start, size = end, 0
