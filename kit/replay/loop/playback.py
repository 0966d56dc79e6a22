"""A tape as a twin's program."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.overrides import TorchFunctionMode

from kit.private.torch import (
    DisableTorchFunction,
    are_functorch_transforms_active,
    check_and_unscale_,
    foreach_mul_,
    tree_map,
)
from kit.replay import draws, state, threads
from kit.replay.choices import BACKWARDS, recomputing
from kit.replay.draws import EVERY_ATTENTION, FUSED_DROPOUTS
from kit.replay.loop import operations, tape
from kit.replay.loop.gpu_layers import as_on_accelerators
from kit.replay.loop.labels import Labeller
from kit.replay.loop.stage import Stage
from kit.replay.loop.tape import Constant, Named, Op, UnreplayableError
from kit.replay.operation import Operation
from kit.replay.twin import Reference
from kit.tensors import named_tensors

UNSCALE = check_and_unscale_  # GradScaler's


class Playback:
    """Run a tape on a twin. In float64 it notes each scalar, and the gradients that reach it."""

    def __init__(self, events: Sequence[tape.Event], stage: Stage) -> None:
        self.events, self.stage = events, stage
        self.scalars: dict[str, float] = {}
        self.slopes: dict[str, dict[int, float]] = {}  # by the place of the backward pass
        self.sums: dict[str, tuple[int, int]] = {}  # the addends and rows of those that are sums
        # That the user's code gave to torch in place of the device's: it reads changing state.
        self.other_numbers: set[float] = set()
        self._twins: dict[int, Any] = {}  # by the id of the loop's own module or weight
        self._last_use: dict[str, int] = {}
        for place, event in enumerate(events):
            if packed := tape.packed_in(event):
                self._last_use |= dict.fromkeys(packed.values, place)
            if isinstance(event, tape.ModuleSettings):
                self._last_use |= dict.fromkeys(event.values, place)
            for term in event.loss_terms if isinstance(event, Op) else ():
                self._last_use[term.label] = place

    def redirection(self) -> TorchFunctionMode:
        """Return the mode that leads tensors to the twin. Enter it below the twin's other modes."""
        return _OnTwin(self._twins, self.stage.hides_float64)

    def __call__(self, reference: Reference) -> None:
        modules, weights = state.modules(reference.model), state.weights(reference.model)
        live = self.stage.live
        self._twins |= {id(live.members[name]): module for name, module in modules.items()}
        self._twins |= {id(live.weights[name]): weight for name, weight in weights.items()}
        with ExitStack() as stack:
            for name, weight in weights.items():
                weight.requires_grad_(self.stage.trainable[name])
                for hook in self.stage.hooks[name]:
                    stack.enter_context(weight.register_hook(hook))
                for hook in self.stage.later_hooks.get(name, ()):
                    stack.enter_context(weight.register_post_accumulate_grad_hook(hook))
            stack.enter_context(torch.jit.optimized_execution(False))
            is_on_host = all(weight.is_cpu for weight in live.weights.values())
            stack.enter_context(as_on_accelerators(self.stage.sharding.team, is_on_host))
            if fabric := sys.modules.get("lightning.fabric.wrappers"):
                # The script called fabric.backward, which the model's outputs insist on.
                stack.enter_context(
                    mock.patch.object(fabric, "_in_fabric_backward", True, create=True)
                )
            run = _Run(self, reference, stack)
            kind = threads.own(nn.Module)
            stack.enter_context(mock.patch.object(kind, "__call__", _calling(run, kind.__call__)))
            run.play()


def _calling(run: _Run, usual: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A closure that a copy shares still holds the loop's own module.
        module = run.playback._twins.get(id(module), module)
        name, called = run.names.get(id(module)), partial(usual, module, *args, **kwargs)
        if name is None or run.labeller is None or recomputing():
            return called()
        return run.labeller.around_module(name, called)

    return call


class _Run(TorchFunctionMode):
    def __init__(self, playback: Playback, reference: Reference, undo: ExitStack) -> None:
        super().__init__()
        self.playback, self.reference, self.undo = playback, reference, undo
        self.modules, self.weights = state.modules(reference.model), state.weights(reference.model)
        self.names = {id(module): name for name, module in self.modules.items()}
        self.labeller: Labeller | None = None
        self.values: dict[str, Tensor] = {}
        self.numbers: set[tuple[str, float]] = set()
        self.place = 0
        self.hidden: tuple[Op, dict[int, str]] | None = None  # with its keywords, by tensor
        self.measures = reference.exact and not playback.scalars

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call = Operation(func, args, kwargs or {})
        if are_functorch_transforms_active():  # as on the device
            return call.run()
        self.numbers.update(operations.users_numbers(call, sys._getframe()))
        result = call.run()
        if self.labeller:
            self.labeller.after_function(func, result)
        if self.hidden:
            self._read_loss(*self.hidden, call, result)
        return result

    def _read_loss(self, op: Op, keywords: dict[int, str], call: Operation, result: Any) -> None:
        """Note what the recorder would have, had the code not been compiled."""
        if isinstance(result, Tensor | float) or call.func in (Tensor.item, Tensor.__int__):
            op.read.update(filter(None, map(keywords.get, map(id, operations.tensors_of(call)))))
        if (count := operations.counted_targets(call)) is not None and result.requires_grad:
            label = f"{id(op)}: loss term {len(op.loss_terms)}"
            self.playback._last_use[label] = self.place
            self._keep(label, result)
            op.loss_terms.append(
                tape.LossTerm(label, call.kwargs.get("reduction") != "mean", count)
            )

    def play(self) -> None:
        expiring = defaultdict(list)
        for label, place in self.playback._last_use.items():
            expiring[place].append(label)
        for place, event in enumerate(self.playback.events):
            self.place = place
            if isinstance(event, Op):
                self._call(event)
            elif isinstance(event, tape.Load):
                self._load(event)
            elif isinstance(event, tape.ModuleSettings):
                self._settle(event)
            else:
                self._hand_over(event)
            for label in expiring[self.place]:
                self.values.pop(label, None)

    def _call(self, op: Op) -> None:
        call = Operation(op.func, *op.arguments.unpack(self._resolve))
        if op.func in BACKWARDS:
            for root in operations.tensors_in(call.args[0]):
                self.reference.seen.keep_loss(root)
        if op.func is UNSCALE:  # which has no float64 kernel
            call = Operation(foreach_mul_, (call.args[0], float(call.args[2])), {})
        is_whole = op.host_random is not None
        if is_whole:
            draws.set_host_random_state(op.host_random)
            self.labeller = Labeller(id(op), self._keep)
        if op.is_compiled and self.measures:
            op.loss_terms, self.hidden = [], (op, {id(v): key for key, v in call.kwargs.items()})
        autocast = self.reference.autocast(op.precision or "float32")
        with (
            autocast,
            torch.set_grad_enabled(op.with_gradient),
            self if is_whole else nullcontext(),
        ):
            result = call.run()
        if is_whole and not self.reference.exact:
            changed = {name for name, _ in op.numbers - self.numbers}
            now = self.numbers - op.numbers
            self.playback.other_numbers |= {number for name, number in now if name in changed}
        self.labeller, self.numbers, self.hidden = None, set(), None
        if self.measures and not is_whole and "" in op.results:
            with DisableTorchFunction():
                if (
                    isinstance(result, Tensor)
                    and not result.dim()
                    and (addends := operations.addends(call))
                ):
                    self.playback.sums[op.results[""]] = addends
        made = dict(named_tensors(result))
        made |= {f"target {n}": target for n, target in enumerate(operations.targets(call))}
        for key, label in op.results.items():
            if key in made:
                # A view of a loss would lose its hook when the loop scales it in place.
                self._keep(label, made[key], copy=is_whole)

    def _keep(self, label: str, tensor: Tensor, copy: bool = False) -> None:
        if label not in self.playback._last_use:
            return
        if tensor.grad_fn and not tensor.dim():
            if self.measures:
                self.playback.scalars[label] = float(tensor.detach())
                tensor.register_hook(partial(self._note_slope, label))
            tensor = tensor.clone() if copy else tensor
        self.values[label] = tensor

    def _note_slope(self, label: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.playback.slopes.setdefault(label, {})[self.place] = float(gradient.detach())

    def _resolve(self, item: Named | Constant, needed: bool = True) -> Any:
        if isinstance(item, Constant):
            tensor = self.reference.batch(item.tensor)
            if item.label:
                tensor.requires_grad_()
                tensor = self.values[item.label] = tensor if item.is_leaf else tensor.clone()
            if item.kept_as:
                tensor.register_hook(
                    partial(self.reference.seen.gradients.__setitem__, item.kept_as)
                )
            return tensor
        if item.kind != "value":
            return (self.modules if item.kind == "module" else self.weights)[item.name]
        if needed and item.name not in self.values:
            what = item.name.partition(": ")[2].strip()
            raise UnreplayableError(f"On the CPU the model takes another path, with no {what!r}.")
        return self.values.get(item.name)

    def _load(self, load: tape.Load) -> None:
        tensors = self.weights | state.buffers(self.reference.model)
        for name, value in load.values.items():
            tensors[name].data.copy_(value)
        for name, gradient in load.gradients.items():
            self.weights[name].grad = self.reference.batch(gradient)

    def _settle(self, settings: tape.ModuleSettings) -> None:
        unpacked = settings.of_modules.unpack(partial(self._resolve, needed=False))
        for name, attributes in unpacked.items():
            if isinstance(module := self.modules[name], torch.jit.ScriptModule):
                module.training = attributes["training"]  # which it keeps in C++
            else:
                vars(module).update(attributes)
        for name, attributes in settings.of_weights.items():
            vars(self.weights[name]).update(attributes)
        for space, values in settings.shared:
            self.undo.callback(space.update, {key: space[key] for key in values if key in space})
            for key, value in values.items():
                is_tensor = isinstance(value, Named | Constant)
                space[key] = self._resolve(value) if is_tensor else deepcopy(value)

    def _hand_over(self, handover: tape.Handover) -> None:
        is_last = not any(isinstance(e, Op) for e in self.playback.events[self.place :])
        for name, kept in handover.names.items():
            if (gradient := self.weights[name].grad) is not None:
                gradient = gradient.detach()
                self.reference.seen.gradients[kept] = gradient if is_last else gradient.clone()


class _OnTwin(TorchFunctionMode):
    """A model's code may name its device, or reach a tensor of the loop's through a global."""

    def __init__(self, twins: dict[int, Any], hides_float64: bool) -> None:
        super().__init__()
        self.twins, self.hides_float64 = twins, hides_float64

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.cuda, Tensor.xpu):
            return self._here(args[0])
        if func is Tensor.to:
            args = tuple("cpu" if isinstance(value, str) else value for value in args)
        if isinstance(kwargs.get("device"), str | int):
            kwargs = kwargs | {"device": "cpu"}
        devices = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.device))
        given: list[Any] = [*operations.tensors_in((args, kwargs)), *devices]
        if any(map(self._is_elsewhere, given)):
            args, kwargs = tree_map(self._here, (args, kwargs))
        # A choice among a GPU's kernels for attention would leave the CPU none.
        with sdpa_kernel(EVERY_ATTENTION) if func in FUSED_DROPOUTS else nullcontext():
            result = func(*args, **kwargs)
        # The twin takes a request for float32 as one for float64, so it may go by that name.
        return torch.float32 if result is torch.float64 and self.hides_float64 else result

    def _is_elsewhere(self, value: Tensor | torch.device) -> bool:
        device = value.device if isinstance(value, Tensor) else value
        return id(value) in self.twins or device.type not in ("cpu", "meta")

    def _here(self, value: Any) -> Any:
        if not isinstance(value, Tensor | torch.device) or not self._is_elsewhere(value):
            return value
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return self.twins[id(value)] if id(value) in self.twins else value.detach().cpu()
