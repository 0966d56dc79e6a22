"""Makes calls on the device, and brings their inputs and results to the host."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kit.devices import Device
from kit.private.torch import DisableAutocast, DisableTorchFunction, disable_current_modes
from kit.replay.operators import calls, memory, products
from kit.replay.operators.calls import Call, Caller, NotComparedError, Operand
from kit.replay.operators.kinds import OpKind, kind_of
from kit.replay.operators.layouts import laid_out
from kit.replay.operators.samples import Sample

# A lazy device compiles a graph for each reading, so so many bytes of calls wait for the next.
BATCH_BYTES = 1 << 29


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the kit's own work from every mode, and from autograd."""
    with disable_current_modes(), DisableTorchFunction(), torch.no_grad():
        yield


class CallRunner:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._waiting: list[Call] = []
        self._bytes = 0

    @property
    def is_due(self) -> bool:
        return not self.device.is_lazy or self._bytes > BATCH_BYTES

    @property
    def is_capturing(self) -> bool:
        """Whether calls go into a graph, as CUDA's. They do not run yet, and none may wait."""
        module = getattr(torch, self.device.torch_device.type, None)
        return bool(getattr(module, "is_current_stream_capturing", bool)())

    def is_here(self, place: Any) -> bool:
        return isinstance(place, torch.device) and place.type == self.device.torch_device.type

    def begin(self, op: Any, arguments: dict[str, Any], caller: Caller, sample: Sample) -> Call:
        """Read the inputs of a call that is about to be made."""
        with unobserved():
            own, _ = sample.items(arguments)
            call = Call(op, calls.each(sample.arguments(own), self._operand), caller)
            call.products = products.precision_of(op, arguments, self.device.short_products())
            if sample.cut:
                call.whole_shapes = calls.shapes_of(t for _, t in calls.named(own, Tensor))
                call.whole = None if calls.written(op) else (sample, arguments)
            return call

    def end(self, call: Call, arguments: dict[str, Any], returned: Any, sample: Sample) -> None:
        """Read its results. The call then waits for `collect`."""
        self._read_results(call, *sample.items(arguments, returned), True, sample)
        self._waiting.append(call)

    def repeat(self, call: Call, layout: str = "") -> None:
        self._waiting.append(self._again(call, layout))

    def once(self, call: Call) -> Call:
        """Return the call, made again by itself in its own layout."""
        made = self._again(call, call.layout)
        with unobserved():
            return next(self._on_host([made]))

    def collect(self) -> Iterator[Call]:
        waiting, self._waiting, self._bytes = self._waiting[::-1], [], 0
        return self._on_host(waiting)

    def _again(self, call: Call, layout: str) -> Call:
        sample = Sample()
        with unobserved():
            if call.whole and not layout:  # a fault may need the whole call's shapes
                sample, arguments = call.whole
                again = self.begin(call.op, arguments, call.caller, sample)
            elif self.device.is_lazy:  # which would compile a kernel for each view that is read
                arguments = laid_out(call, layout, self.device.torch_device)
                again = call.with_tensors(lambda tensor: tensor)
            else:
                arguments = laid_out(call, layout, self.device.torch_device)
                again = replace(call, arguments=calls.each(arguments, self._operand), results={})
        again.layout = layout
        again.products = products.precision_of(call.op, arguments, self.device.short_products())
        with torch.no_grad(), DisableAutocast(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of layouts that are slow
            returned = calls.invoke(call.op, arguments)
        reads_inputs = not self.device.is_lazy
        self._read_results(again, *sample.items(arguments, returned), reads_inputs, sample)
        return again

    def _on_host(self, waiting: list[Call]) -> Iterator[Call]:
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

    def _hold(self, tensor: Tensor) -> Tensor:
        if not memory.is_plain(tensor):
            raise NotComparedError(memory.NOT_PLAIN)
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

    def _read_results(
        self,
        call: Call,
        arguments: dict[str, Any],
        returned: Any,
        reads_inputs: bool,
        sample: Sample,
    ) -> None:
        with unobserved():
            if arguments.get("non_blocking") and not self.device.is_lazy:
                self.device.synchronize()  # a copy to the host may not have arrived
            outcome = calls.outcome(call.op, arguments, returned)
            call.results = {
                name: self._hold(sample.take(name, tensor))
                for name, tensor in sample.results(outcome).items()
            }
            changed = {self._memory(outcome[name]) for name in outcome if name in call.operands}
            reads_inputs &= kind_of(call) not in (OpKind.VIEW, OpKind.UNSET)
            for name, tensor in calls.named(arguments, Tensor):
                operand = call.operands[name]
                operand.may_change = bool(changed) and self._memory(tensor) in changed
                if name in call.results:
                    operand.after = call.results[name]
                elif reads_inputs:
                    operand.after = self._hold(sample.take(name, tensor))
            starts = [t.data_ptr() for t in self._written(call, outcome)]
            if len(set(starts)) < len(starts):  # as a moving average of tied weights does
                raise NotComparedError("It is given the same memory to write to twice.")

    def _written(self, call: Call, outcome: dict[str, Tensor]) -> list[Tensor]:
        if self.device.is_lazy or not calls.is_on_lists(call.op):
            return []
        return [t for name, t in outcome.items() if name in call.operands and t.numel()]

    def _memory(self, tensor: Tensor) -> int:
        return id(tensor) if self.device.is_lazy else tensor.untyped_storage()._cdata
