"""Makes calls on the device, and brings their inputs and results to the host."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from kit.devices import Device
from kit.replay.operators import calls, memory
from kit.replay.operators.calls import Call, Caller, Operand
from kit.replay.operators.kinds import Kind, kind_of
from kit.replay.operators.layouts import laid_out

# A lazy device compiles a graph for each reading, so so many bytes of calls wait for the next.
BATCH_BYTES = 1 << 29


@contextmanager
def unobserved() -> Iterator[None]:
    """The kit's own work, which no mode may see or change."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class Bench:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._waiting: list[Call] = []
        self._bytes = 0

    @property
    def is_due(self) -> bool:
        return not self.device.is_lazy or self._bytes > BATCH_BYTES

    def is_here(self, place: Any) -> bool:
        return isinstance(place, torch.device) and place.type == self.device.torch_device.type

    def make(self, op: Any, arguments: dict[str, Any], caller: Caller) -> Any:
        """Returns what the operator does. The call waits for `collect`."""
        with unobserved():
            call = Call(op, calls.each(arguments, self._operand), caller)
        return self._run(call, arguments, reads_inputs=True)

    def repeat(self, call: Call, layout: str = "") -> None:
        with unobserved():
            arguments = laid_out(call, layout, self.device.torch_device)
            # A lazy device would compile a kernel for each view that is read.
            if self.device.is_lazy:
                again = call.with_tensors(lambda tensor: tensor)
            else:
                again = replace(call, arguments=calls.each(arguments, self._operand), results={})
        again.layout = layout
        with torch.no_grad(), torch._C._DisableAutocast(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of layouts that are slow
            self._run(again, arguments, reads_inputs=not self.device.is_lazy)

    def collect(self) -> Iterator[Call]:
        waiting, self._waiting, self._bytes = self._waiting[::-1], [], 0
        if self.device.is_lazy and waiting:
            self.device.run_pending()
        while waiting:
            call = waiting.pop()
            if self.device.is_lazy:
                for operand in call.operands.values():
                    operand.before = operand.before.cpu()
                    operand.after = None if operand.after is None else operand.after.cpu()
                call.results = {name: tensor.cpu() for name, tensor in call.results.items()}
            yield call

    def once(self, call: Call) -> Call:
        """The call, made again by itself in its own layout."""
        self.repeat(call, call.layout)
        with unobserved():
            (made,) = self.collect()
        return made

    def _hold(self, tensor: Tensor) -> Tensor:
        if not self.device.is_lazy or tensor.is_cpu:
            return memory.read(tensor)
        self._bytes += tensor.numel() * tensor.element_size()
        return tensor.clone()

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return Operand(
            self._hold(value), self.is_here(value.device), offset=int(value.storage_offset())
        )

    def _run(self, call: Call, arguments: dict[str, Any], reads_inputs: bool) -> Any:
        returned = calls.invoke(call.op, arguments)
        with unobserved():
            outcome = calls.outcome(call.op, arguments, returned)
            call.results = {name: self._hold(tensor) for name, tensor in outcome.items()}
            changed = {self._memory(outcome[name]) for name in outcome if name in call.operands}
            reads_inputs &= kind_of(call) not in (Kind.VIEW, Kind.UNSET)
            for name, tensor in calls.named(arguments, Tensor):
                operand = call.operands[name]
                operand.may_change = bool(changed) and self._memory(tensor) in changed
                if name in outcome:
                    operand.after = call.results[name]
                elif reads_inputs:
                    operand.after = self._hold(tensor)
        self._waiting.append(call)
        return returned

    def _memory(self, tensor: Tensor) -> int:
        return id(tensor) if self.device.is_lazy else tensor.untyped_storage()._cdata
