"""Keeps the passes of the step under way, by reference, so that one with a NaN can be repeated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from kit.live.devices import generators_kept
from kit.private.torch import tree_map_only
from kit.replay import draws
from kit.replay.loop import operations
from kit.replay.loop.variables import reachable_kept
from kit.replay.operation import Operation
from kit.tensors import is_dense, named_tensors

_MOST_CALLS = 512  # of one pass
_LARGEST_STATE = 1 << 22  # values of a frozen weight that is put back after a repeat


@dataclass(frozen=True)
class _Result:
    call: int
    key: str


@dataclass
class _Call:
    call: Operation
    autocast: torch.dtype | None
    generators: Any = None  # before a model's call


@dataclass
class Pass:
    """The calls that a gradient flows through, up to one backward pass.

    It holds their inputs, and no result: those would keep the loop's memory from being freed.
    """

    place: torch.device
    calls: list[_Call] = field(default_factory=list)
    models: list[nn.Module] = field(default_factory=list)
    inputs: list[tuple[Tensor, int]] = field(default_factory=list)  # each with its version
    roots: list[_Result] = field(default_factory=list)
    loss: Tensor | None = None
    is_whole: bool = True
    _results: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor, _ in self.inputs)

    @property
    def is_intact(self) -> bool:
        """Whether a repeat gets just what the pass got."""
        return self.is_whole and all(tensor._version == was for tensor, was in self.inputs)

    def before_model(self) -> Any:
        module: Any = getattr(torch, self.place.type, None)
        on_device = module.get_rng_state(self.place) if hasattr(module, "get_rng_state") else None
        return draws.host_random_state(), torch.get_rng_state(), on_device

    def add(self, call: Operation, result: Any, generators: Any = None) -> None:
        made = {key: tensor for key, tensor in named_tensors(result) if tensor.grad_fn}
        if not made:
            return
        if len(self.calls) >= _MOST_CALLS:
            self.is_whole = False
            return
        args, kwargs = tree_map_only(Tensor, self._refer, (call.args, call.kwargs))
        kind = self.place.type
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        autocast = torch.get_autocast_dtype(kind) if is_on else None
        for key, tensor in made.items():
            self._results[tensor] = _Result(len(self.calls), key)
        self.calls.append(_Call(Operation(call.func, args, kwargs), autocast, generators))
        if generators and call.func not in self.models:
            self.models.append(call.func)  # type: ignore[arg-type]

    def end(self, roots: Sequence[Tensor]) -> None:
        self.roots = [self._results[root] for root in roots if root in self._results]
        self.is_whole &= len(self.roots) == len(roots) > 0

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        buffers = [b for model in self.models for b in model.buffers() if is_dense(b)]
        with ExitStack() as undo:
            undo.enter_context(generators_kept(self.place))
            undo.callback(draws.set_host_random_state, draws.host_random_state())
            for buffer in buffers:  # batch norm moves its statistics, and counts no version
                undo.callback(buffer.data.copy_, buffer.detach().clone())
            for weight in (w for model in self.models for w in model.parameters()):
                # A moving average or a codebook may be a frozen weight.
                if (
                    not weight.requires_grad
                    and type(weight) is nn.Parameter
                    and weight.numel() <= _LARGEST_STATE
                ):
                    undo.callback(weight.data.copy_, weight.detach().to("cpu", copy=True))
            undo.enter_context(reachable_kept(self.models))
            undo.enter_context(torch.enable_grad())
            yield

    def repeat(self, watching: AbstractContextManager[Any]) -> list[Tensor]:
        """Make the calls again, each inside `watching`. Return the losses, or the last results."""
        results: dict[_Result, Tensor] = {}
        made: dict[_Result, Tensor] = {}
        for number, kept in enumerate(self.calls):
            if kept.generators:
                self._restore(*kept.generators)
            given = kept.call.args, kept.call.kwargs
            args, kwargs = tree_map_only(_Result, results.__getitem__, given)
            call = Operation(kept.call.func, args, kwargs)
            if any(not target.grad_fn for target in operations.targets(call)):
                call.args = (args[0].clone(), *args[1:])  # the loop's own tensor
            is_on = kept.autocast is not None
            with torch.autocast(self.place.type, kept.autocast, is_on), watching:
                made = {_Result(number, key): t for key, t in named_tensors(call.run())}
            results |= made
        return [results[root] for root in self.roots] or list(made.values())

    def _restore(self, on_host: Any, of_torch: Tensor, on_device: Tensor | None) -> None:
        draws.set_host_random_state(on_host)
        torch.set_rng_state(of_torch)
        if on_device is not None:
            getattr(torch, self.place.type).set_rng_state(on_device, self.place)

    def _refer(self, tensor: Tensor) -> Any:
        if tensor in self._results:
            return self._results[tensor]
        if tensor.grad_fn:  # made where the kit did not listen
            self.is_whole = False
            return tensor.detach().requires_grad_()
        if is_dense(tensor) and not (isinstance(tensor, nn.Parameter) or tensor.is_inference()):
            self.inputs.append((tensor, tensor._version))
        return tensor
