"""The dispatch mode that sees every operator of a step, and has each judged as it goes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from kit.replay import compiled
from kit.replay.operators import calls
from kit.replay.operators.bench import BATCH_BYTES, unobserved
from kit.replay.operators.callers import Callers
from kit.replay.operators.examiner import Examiner
from kit.replay.operators.kinds import is_attention

FUSED_DROPOUT = "Fused attention hides its dropout's mask, so that dropout was off in this step."
EVALUATION = "Of a model's many calls with no gradient, only the first few were looked at."
_LARGEST_BUFFER = 2**27  # values. DeepSpeed's buckets have 5e8, however small the model.


@contextmanager
def recording(
    examiner: Examiner, name_of: Callable[[nn.Module], str], lasting: Sequence[Any] | None = None
) -> Iterator[None]:
    """Around one step. Call `examiner.finish()` afterwards.

    A loop's step begins and ends inside its own `with` blocks. Only the dispatch modes in `lasting`
    outlive it, so the others stay on top.
    """
    with compiled.eagerly(), Callers(name_of) as callers:
        mode = _Mode(examiner, callers)
        with _set_aside(lambda top: lasting is not None and top not in lasting):
            mode.__enter__()
        try:
            yield
        finally:
            with _set_aside(lambda top: top is not mode):
                mode.__exit__(None, None, None)
    with unobserved():
        examiner.judge_waiting()


def active_modes() -> list[Any]:
    return list(_get_current_dispatch_mode_stack())


@contextmanager
def _set_aside(is_in_the_way: Callable[[Any], bool]) -> Iterator[None]:
    taken = []
    while (modes := active_modes()) and is_in_the_way(modes[-1]):
        taken.append(_pop_mode())
    try:
        yield
    finally:
        for mode in reversed(taken):
            _push_mode(mode)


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
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # as when DTensor works out a shape: no kernel runs
        if self.callers.is_evaluating_on:
            self.survey.notes.add(EVALUATION)
            return func(*args, **kwargs)
        if not isinstance(func, torch._ops.OpOverload):
            self.survey.not_compared[str(func), "It runs a function, and is no kernel."] += 1
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass turns it into calls on plain tensors
        arguments = calls.by_name(func, args, kwargs)
        tensors = [tensor for _, tensor in calls.named(arguments, Tensor)]
        places = [arguments.get("device"), *(tensor.device for tensor in tensors)]
        if not any(map(self.bench.is_here, places)) or not _computes(func):
            return func(*args, **kwargs)
        if reason := _unreadable(func, arguments, tensors):
            self.survey.not_compared[str(func.overloadpacket), reason] += 1
            return func(*args, **kwargs)
        if is_attention(func) and arguments.get("dropout_p"):
            arguments["dropout_p"] = 0.0
            self.survey.notes.add(FUSED_DROPOUT)
        if calls.is_on_lists(func):
            parts = [self._make(func, part) for part in _parts(arguments)]
            return [tensor for part in parts for tensor in part] if func._schema.returns else None
        return self._make(func, arguments)

    def _make(self, op: Any, arguments: dict[str, Any]) -> Any:
        returned = self.bench.make(op, arguments, self.callers.now())
        if self.bench.is_due:
            with unobserved():
                self.examiner.judge_waiting()
        return returned


def _computes(op: Any) -> bool:
    """Not one that only keeps a back end's books, or asks about a tensor's form."""
    kinds = [str(entry.type) for entry in op._schema.returns]
    gives = any("Tensor" in kind or kind == "number" for kind in kinds)
    return gives or bool(calls.written(op))


def _unreadable(op: Any, arguments: dict[str, Any], tensors: list[Tensor]) -> str:
    if "c10d" in op.namespace or op.namespace == "fsdp":
        return "It is part of a collective, whose other inputs are on other ranks."
    largest = max([math.prod(arguments.get("size") or ()), *map(Tensor.numel, tensors)])
    if largest > _LARGEST_BUFFER and (op.is_view or "empty" in op.__name__):
        return "It only makes or views a buffer that is too large to copy."
    is_plain = arguments.get("layout") in (None, torch.strided) and all(
        t.layout is torch.strided
        and t.dtype is not torch.complex32
        and not (t.is_nested or t.is_quantized or t.is_meta or t._is_zerotensor())
        for t in tensors
    )
    is_plain &= not re.search("sparse|nested|quantize|to_mkldnn|efficientzero", op.__name__)
    is_plain &= arguments.get("dtype") is not torch.complex32
    is_plain &= arguments.get("device") != torch.device("meta")
    return "" if is_plain else "Its tensors are not plain arrays in memory."


def _parts(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A call on all of a model's weights, as several that each fit in the host's memory."""
    tensors, start, size = arguments["self"], 0, 0
    for end, tensor in enumerate(tensors, 1):
        size += 64 * tensor.numel()
        if size > BATCH_BYTES or end == len(tensors):
            yield calls.part(arguments, slice(start, end))
            start, size = end, 0
