"""An update as its operators, each repeated in float64 from the inputs that the device gave it.

That needs no copy of an optimizer, and no error grows from one operator to the next.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kit.devices import Device
from kit.replay.limits import TensorError
from kit.replay.loop.tape import UnreplayableError
from kit.replay.operators import calls
from kit.replay.operators.calls import Call
from kit.replay.operators.examiner import Examiner
from kit.replay.operators.judging import worst
from kit.replay.operators.measures import Reading
from kit.replay.operators.recorder import recording
from kit.replay.parity import Parity
from kit.replay.state import Tensors


class UpdateOperators:
    """Hears nothing until `resume`. With `eager`, compiled code runs as it was written."""

    def __init__(self, device: Device, eager: bool = False) -> None:
        self._examiner, self._results, self._open = _Examiner(device), _Results(), ExitStack()
        self._is_lazy, self._eager = device.is_lazy, eager
        self.is_listening = False
        self.ran_compiled = False

    @property
    def drew(self) -> bool:
        return self._results.drew

    def resume(self) -> None:
        if not self.is_listening:
            self.is_listening = True
            self._open.enter_context(recording(self._examiner, lambda _: "", eager=self._eager))
            self._open.enter_context(self._results)

    def pause(self) -> None:
        self.is_listening = False
        self._open.close()

    def finish(self) -> None:
        """In the loop's own thread, where a back end may live."""
        self.pause()
        self._examiner.finish()

    def compare(self, moved: Tensors, trained: Collection[str]) -> Parity:
        """Each weight that `moved` gets the reading of the worst operator."""
        parity, survey = Parity("float32"), self._examiner.survey
        found = max(survey.rows.values(), key=lambda row: row.reading.share, default=None)
        if not (found and found.reading.share > 1):
            self._require_whole(moved)
        if not found:
            return parity
        reading = found.reading
        remark = f"that is the update's {found.operator} on {found.dtype} {found.shapes}"
        for name in dict.fromkeys([*trained, *moved]):
            error = TensorError(
                name, float(reading.measured), float(reading.limit), blind=name not in moved
            )
            error.remark = f"{remark}: {reading.text[0].lower()}{reading.text[1:-1]}"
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


class _Examiner(Examiner):
    """It keeps no call, so none is tried in other layouts."""

    def _keep(self, call: Call, readings: list[Reading], is_new: bool) -> None:
        self.survey.add(call, worst(readings), is_new)


class _Results(TorchDispatchMode):
    """Notes which memory the operators fill, since a library's kernel may bypass them all."""

    def __init__(self) -> None:
        super().__init__()
        self.memory: set[int] = set()
        self.drew = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        returned = func(*args, **(kwargs or {}))
        if isinstance(func, torch._ops.OpOverload) and not func.is_view:
            self.drew |= torch.Tag.nondeterministic_seeded in func.tags
            with torch._C.DisableTorchFunction():
                results = calls.outcome(func, calls.by_name(func, args, kwargs or {}), returned)
                self.memory |= {
                    t.untyped_storage()._cdata for t in results.values() if _is_stored(t)
                }
        return returned


def _is_stored(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))
