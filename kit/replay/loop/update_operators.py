"""An update as its operators, each repeated in float64 from the inputs that the device gave it.

That needs no copy of an optimizer, and no error grows from one operator to the next.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kit.devices import Device
from kit.private.torch import (
    DisableTorchFunction,
    OpOverload,
    TorchDispatchMode,
    has_storage,
    tree_leaves,
)
from kit.replay.limits import TensorError
from kit.replay.loop.tape import UnreplayableError
from kit.replay.operators import calls, memory
from kit.replay.operators.bench import unobserved
from kit.replay.operators.calls import Call
from kit.replay.operators.examiner import Examiner
from kit.replay.operators.judging import worst
from kit.replay.operators.measures import Reading
from kit.replay.operators.recorder import recording
from kit.replay.operators.sampler import Sampler
from kit.replay.parity import Parity
from kit.replay.state import Tensors
from kit.tensors import is_ordinary, raw_bytes


class UpdateOperators:
    """Hears nothing until `resume`. With `eager`, compiled code runs as it was written."""

    def __init__(self, device: Device, eager: bool = False, is_sampled: bool = False) -> None:
        self._examiner = _Examiner(device, sampler=Sampler(0) if is_sampled else None)
        self._open = ExitStack()
        self._results = _Results(can_read=not device.is_lazy)
        self._is_lazy, self._eager = device.is_lazy, eager
        self.is_listening = False
        self.ran_compiled = False

    @property
    def drew(self) -> bool:
        return self._results.drew

    def resume(self) -> None:
        if not self.is_listening:
            self.is_listening = True
            self._results.forget_values()
            self._open.enter_context(recording(self._examiner, lambda _: "", eager=self._eager))
            self._open.enter_context(self._results)

    def look_at(self, tensors: Any) -> None:
        """Note the weights and state around the update: only operators may change them."""
        self._results.look_at(tensors)

    def pause(self) -> None:
        self.is_listening = False
        self._open.close()

    def finish(self) -> None:
        """Judge the last calls, in the loop's own thread, where a back end may live."""
        self.pause()
        self._examiner.finish()

    def compare(self, moved: Tensors, trained: Collection[str]) -> Parity:
        """Give each weight that `moved` the reading of the worst operator."""
        parity, survey = Parity("float32"), self._examiner.survey
        found = max(survey.rows.values(), key=lambda row: row.reading.share, default=None)
        if not (found and found.reading.share > 1):
            self._require_whole(moved)
        if not found:
            return parity
        reading = found.reading
        call = f"the update's {found.operator} on {found.dtype} {found.shapes}"
        for name in dict.fromkeys([*trained, *moved]):
            error = TensorError(
                name, float(reading.measured), float(reading.limit), blind=name not in moved
            )
            error.cause = f"{call} differs from float64. {reading.text}"
            (parity.updates if name in trained else parity.state).append(error)
        return parity

    def _require_whole(self, moved: Tensors) -> None:
        survey = self._examiner.survey
        if self.ran_compiled:
            raise UnreplayableError("A part of it is compiled.")
        for operator, cause in survey.unjudged:
            raise UnreplayableError(f"The kit failed to repeat its {operator}: {cause}")
        for operator in survey.unsteady:
            raise UnreplayableError(f"Its {operator} was wrong in the step, and right by itself.")
        for operator, cause in survey.not_compared:
            raise UnreplayableError(f"Its {operator} cannot be repeated. {cause}")
        for name, weight in () if self._is_lazy else moved.items():
            if weight.untyped_storage()._cdata not in self._results.memory:
                raise UnreplayableError(f"No operator of torch's gave {name} its new values.")
        if self._results.was_bypassed:
            raise UnreplayableError("A part of it is a kernel that bypasses torch's operators.")


class _Examiner(Examiner):
    """Judge an update's calls. It keeps none, so none is tried in other layouts."""

    def _keep(self, call: Call, readings: list[Reading], is_new: bool) -> None:
        self.survey.add(call, worst(readings), is_new)


class _Results(TorchDispatchMode):
    """Notes what the operators write, and where, since a library's kernel may bypass them."""

    def __init__(self, can_read: bool) -> None:
        super().__init__()
        self.can_read = can_read
        self.memory: set[int] = set()
        self.drew = self.was_bypassed = False
        self._checksums = WeakIdKeyDictionary()  # by storage, and then by view

    def forget_values(self) -> None:
        self._checksums.clear()

    def look_at(self, values: Any, are_new: bool = False) -> None:
        """Note whether a tensor among these has changed since an operator last wrote to it."""
        with unobserved(), suppress(calls.NotComparedError):
            tensors = list(filter(_is_plain, tree_leaves(values))) if self.can_read else []
            for tensor in tensors if are_new else ():
                self._checksums.pop(tensor.untyped_storage(), None)
            for tensor in tensors:
                known = self._checksums.setdefault(tensor.untyped_storage(), {})
                view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
                checksum = zlib.crc32(raw_bytes(memory.stretch(memory.read(tensor))))
                self.was_bypassed |= known.setdefault(view, checksum) != checksum

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        computes = isinstance(func, OpOverload) and not func.is_view
        self.look_at((args, kwargs) if computes else ())
        returned = func(*args, **(kwargs or {}))
        if computes:
            self.drew |= torch.Tag.nondeterministic_seeded in func.tags
            with DisableTorchFunction():
                results = calls.outcome(func, calls.by_name(func, args, kwargs or {}), returned)
                self.memory |= {
                    t.untyped_storage()._cdata for t in results.values() if _is_stored(t)
                }
            self.look_at(results, are_new=True)
        return returned


def _is_plain(value: Any) -> bool:
    is_tensor = is_ordinary(value) and _is_stored(value)
    return is_tensor and memory.is_plain(value) and not (value.is_conj() or value.is_neg())


def _is_stored(tensor: Tensor) -> bool:
    return bool(has_storage(tensor))
