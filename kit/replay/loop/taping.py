"""Hears all that a loop calls during a step. A model's call goes on the tape as one event."""

from __future__ import annotations

import dis
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils import stateless

from kit.private.torch import apis, eager_transforms, get_current_function_mode_stack
from kit.replay import compiled, draws, threads
from kit.replay.anchors import RoundedRows, anchor_of
from kit.replay.choices import BACKWARDS, Noting, recomputing
from kit.replay.compiling.regions import Region, as_one, region_of
from kit.replay.limits import LIMITS, coarsest
from kit.replay.loop import between, operations, quantized, tape
from kit.replay.loop.labels import Labeller
from kit.replay.loop.operations import any_gradient
from kit.replay.loop.reach import Reach, is_compiled_call, require_known
from kit.replay.loop.stage import Stage
from kit.replay.loop.tape import Op, UnreplayableError
from kit.replay.loop.writer import Writer
from kit.replay.observer import Observer
from kit.replay.operation import Operation
from kit.replay.tracing import Tracer
from kit.tensors import is_ordinary

# Where torch.func's `vmap`, `grad` and `jvp` do their work.
_TRANSFORMS = (
    (apis, "vmap_impl"), (eager_transforms, "grad_and_value_impl"),
    (eager_transforms, "_jvp_with_argnums"),
)  # fmt: skip


class Taping(Noting):
    def __init__(self, stage: Stage, tracer: Tracer | None = None) -> None:
        super().__init__()
        self.stage, self.tracer, self.writer = stage, tracer, Writer(stage, self.seen)
        self.uncompared: Counter[str] = Counter()  # calls with no gradient, by class
        self.hidden_masks: set[str] = set()  # why some dropout was switched off
        self.without_gradient: set[str] = set()  # the places of such calls' draws
        self.left_fast_path = False
        self.is_setting_up = False  # the problem is that a model is not yet complete
        self.listener: Callable[[Operation, Any], None] = lambda call, result: None
        self._observer = Observer({})
        self._observer.follow(self)
        self._sampled: set[int] = set()
        self._labeller = Labeller(0, self._found)
        self._keywords: dict[int, str] = {}  # of the open call's tensors, by id
        self._hooked: list[ExitStack] = []  # whose hooks are on the modules now
        self._given: set[int] | None = None  # to a compiled function, until its first graph runs
        self._patches = ExitStack()  # while this mode is on
        self._is_in_wrapper = False
        self._is_in_library = False  # whose backward pass is on the tape already

    def __enter__(self) -> Taping:
        operations.put_below(self)
        self._patches.close()
        self._patch(stateless, "_functional_call", self._functional_call)
        self._patch(torch.ScriptFunction, "__call__", self.function_call)
        self._patches.enter_context(self.inside_torchscript())
        for owner, name in _TRANSFORMS:
            self._patch(owner, name, self._transform)
        return self

    def _patch(self, owner: Any, name: str, around: Callable[[Operation], Any]) -> None:
        """Wrap a function whose calls are events, where the loop makes them outside a model."""
        owner = threads.own(owner)
        func, writer = getattr(owner, name), self.writer

        def patched(*args: Any, **kwargs: Any) -> Any:
            call, is_on = Operation(func, args, kwargs), self in get_current_function_mode_stack()
            is_event = is_on and not (writer.is_off or writer.open or recomputing())
            return around(call) if is_event else call.run()

        self._patches.enter_context(mock.patch.object(owner, name, patched))

    def __exit__(self, *_: Any) -> None:
        self._patches.close()
        operations.take_off(self)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or recomputing():
            return super().__torch_function__(func, types, args, kwargs)
        call = Operation(func, args, kwargs or {})
        if self.writer.is_off and not (self._is_in_library and func in BACKWARDS):
            return call.run()
        noted = partial(super().__torch_function__, func, types, args, kwargs)
        if self._is_in_library:
            return noted()
        if op := self.writer.open:
            with self.guard():
                op.numbers.update(operations.users_numbers(call, sys._getframe()))
            result = self._within(op, call, noted)
        else:
            result = between.take(self.writer, call, noted)
        self.listener(call, result)
        return result

    def guard(self) -> AbstractContextManager[Any]:
        return self.writer.aside()

    def module_call(self, call: Operation) -> Any:
        """Tape a call of a module, which is its first argument."""
        module, writer = call.args[0], self.writer
        if writer.in_hook:
            writer.gradient_problem = "A tensor's hook calls a model during the backward pass."
        if writer.is_off or recomputing():
            return call.run()
        if writer.open and (self.running or self._is_in_wrapper):
            if module not in self.stage:
                return call.run()
            return self._labeller.around_module(self.stage.names.of(module), call.run)
        if not _is_model(module, call):  # a loss or an activation: its operators count
            return call.run()
        if writer.open and self._only_wraps(module):
            return call.run()
        with ExitStack() as hooks:
            name = None
            with writer.aside():
                if writer.open or self._is_worth_taping(module, call):
                    name = self._prepare(module, hooks)
            if name is None:
                self.uncompared[type(module).__name__] += 1
                return self._unheard(call.run)

            def run() -> Any:
                if not self.stage.sharding.is_wrapper(module):
                    return self._labeller.around_module(name, call.run)
                self._is_in_wrapper = True
                try:
                    return call.run()
                finally:
                    self._is_in_wrapper = False

            whole = Operation(tape.call_module, call.args, call.kwargs)
            return run() if writer.open else self._as_one(whole, run)

    def _functional_call(self, call: Operation) -> Any:
        """Tape a model's call with other tensors in place of its weights, as in meta-learning."""
        with ExitStack() as hooks:
            with self.writer.aside():
                self._prepare(call.args[0], hooks)
            self._is_in_wrapper = True
            hooks.callback(setattr, self, "_is_in_wrapper", False)
            return self._as_one(call, call.run)

    def _transform(self, call: Operation) -> Any:
        """Tape a transform of torch.func's as one event, with all the variables that it reads."""
        writer, region, reach = self.writer, Region(call.func, ""), None
        with writer.aside():
            found = Reach(region, call.args, call.kwargs)
            if found.models or any(t.requires_grad or t in writer.labels for t in found.tensors):
                reach = found
                for model in reach.models:
                    self.stage.admit(model)
                writer.load()
                writer.settle()
        if reach is None or writer.problem:
            return call.run()
        run = partial(self._as_outputs, region.name, partial(self._unheard, call.run))
        result = self._as_one(reach.call, run, from_gradient=True)
        # What carries no gradient itself may be one, and take the place of a backward pass.
        writer.backwards += (
            bool(reach.models) and torch.is_grad_enabled() and not any_gradient(result)
        )
        return result

    def function_call(self, call: Operation) -> Any:
        """Tape a function in TorchScript or with its own backward pass, which no mode hears."""
        writer, carries = self.writer, False
        if not (writer.is_off or writer.open or recomputing()):
            with writer.aside():
                carries = torch.is_grad_enabled() and any_gradient((call.args, call.kwargs))
                writer.load()
        return self._as_one(call, call.run) if carries else call.run()

    def compiled_call(self, region: Region, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Tape compiled code, as a part of the model's call that is under way or as an event."""
        writer, unheard = self.writer, partial(self.without_hooks, run)
        if writer.is_off or recomputing():
            return unheard()
        if writer.open:
            self.seen.compiled = writer.open.is_compiled = True
            if region.is_in_place and (module := region.owner) is not None and module in self.stage:
                return self._observer.around(self.stage.names.of(module), module, unheard)
            return unheard()
        with ExitStack() as undo:
            reach = None
            with writer.aside():
                reach = self._reach(region, args, kwargs, undo)
            if reach is None or writer.problem:
                return unheard()
            self.seen.compiled, self._given = True, set(map(id, reach.tensors))
            undo.callback(setattr, self, "_given", None)
            return self._as_one(reach.call, partial(self._as_outputs, region.name, unheard))

    def before_graph(self, inputs: Any, autocast: set[torch.dtype]) -> None:
        """Note a graph that is about to run. `autocast` has the types of the blocks inside it."""
        writer, given, self._given = self.writer, self._given, None
        if writer.is_off or recomputing():
            return
        with writer.aside():
            tensors = [value for value in inputs if is_ordinary(value)]
            if not (op := writer.open):
                if any(tensor in writer.labels for tensor in tensors):
                    writer.gradient_problem = "Compiled code that the kit cannot follow has run."
                return
            writer.note_autocast(op, tensors)
            if (precision := coarsest("float32", autocast)) != "float32":
                writer.precisions.add(precision)
                op.precision = op.precision or precision
            if not self.stage.swaps_weights:
                require_known(tensors, given, self.stage)

    def _reach(self, region: Region, args: Any, kwargs: Any, undo: ExitStack) -> Reach | None:
        """Return what a compiled call reaches, or None if no twin need repeat it."""
        reach = Reach(region, args, kwargs)
        models = [m for m in reach.models if next(m.parameters(), None) is not None]
        if not (models or any(t.requires_grad or t in self.writer.labels for t in reach.tensors)):
            return None
        if not torch.is_grad_enabled() and models:
            call = Operation(region.original, (), {})
            if not sum(self._is_worth_taping(model, call) for model in models):
                self.uncompared[region.name] += 1
                self.stage.touch(weight for model in models for weight in model.parameters())
                return None
        for model in reach.models:
            self._admit(model, undo, is_compiled=True)
        self.writer.load(gradients=bool(self.writer.backwards))
        self.writer.settle()
        return reach

    def _as_outputs(self, name: str, run: Callable[[], Any]) -> Any:
        result = run()
        with self.writer.aside():
            return as_one(self, name, lambda: result)
        return result

    def without_hooks(self, run: Callable[[], Any]) -> Any:
        """Run without the hooks and this mode, which dynamo would trace into other graphs."""
        hooked, was_on = list(self._hooked), self in get_current_function_mode_stack()
        for watcher in hooked:
            watcher.close()
        self.__exit__()
        try:
            return run()
        finally:
            for watcher in hooked:
                watcher.__enter__()
            if was_on and not self.writer.is_closed:
                self.__enter__()

    def gradient_call(self, call: Operation, run: Callable[[], Any]) -> Any:
        """Tape a function of weights that changes their gradients. A twin makes `call`."""
        writer = self.writer
        if writer.is_off or writer.open or recomputing() or not writer.backwards:
            return run()
        with writer.aside():
            for weight in call.args[0]:
                self.stage.admit(weight)
            writer.load(gradients=True)
            writer.add(call)
            writer.sums.before_clip(call)
        return self._unheard(run)

    def library_backward(
        self, loss: Tensor, factor: float | None, library: str, run: Callable[[], Any]
    ) -> Any:
        """Tape what `run` promises: the backward pass of `loss * factor`."""
        writer, known = self.writer, len(self.writer.events)
        if writer.is_off or writer.open:
            return run()
        scaled = loss if factor is None else loss * factor
        for op in (event for event in writer.events[known:] if isinstance(event, Op)):
            op.caller = library
        with writer.aside():
            writer.sums.allow_scaling(scaled)

        def aside() -> Any:
            writer.is_aside = self._is_in_library = True
            try:
                return run()
            finally:
                writer.is_aside = self._is_in_library = False

        return between.backward(writer, Operation(Tensor.backward, (scaled,), {}), aside)

    def _only_wraps(self, module: nn.Module) -> bool:
        """Return whether it is new and has no tensor of its own. A twin makes it again."""
        tensors = (*module.parameters(), *module.buffers())
        return module not in self.stage and all(map(self.stage.holds, tensors))

    def _is_worth_taping(self, module: nn.Module, call: Operation) -> bool:
        """Return whether to tape a call. Of those with no gradient, each module's first will do.

        Unless they move its buffers.
        """
        inputs = (list(module.parameters()), call.args, call.kwargs)
        if torch.is_grad_enabled() and any_gradient(inputs):
            return True
        is_first = id(module) not in self._sampled
        self._sampled.add(id(module))
        return is_first or any(
            part.training and part._buffers.keys() - part._non_persistent_buffers_set
            for part in module.modules()
        )

    def _admit(self, module: nn.Module, hooks: ExitStack, is_compiled: bool = False) -> str:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            self.is_setting_up = True
            raise UnreplayableError("A lazy module makes its weights in this step.")
        if any(c and not region_of(c) for c in map(compiled.in_place_call, module.modules())):
            raise UnreplayableError(
                f"{type(module).__name__} is compiled in place, and not by torch.compile itself."
            )
        name = self.stage.admit(module)
        self.writer.precisions |= {coarsest("float32", quantized.compute_types(module))} - {
            "float32"
        }
        attentions = [m for m in module.modules() if isinstance(m, nn.MultiheadAttention)]
        self.left_fast_path |= any(not attention.training for attention in attentions)
        self.hidden_masks |= hooks.enter_context(draws.without_hidden_dropout(module, is_compiled))
        return name

    def _prepare(self, module: nn.Module, hooks: ExitStack) -> str:
        name = self._admit(module, hooks)
        self.writer.load()
        self.writer.settle()
        watched = dict(self.stage.live.members)
        for wrapper in filter(compiled.is_wrapper, module.modules()):
            self.seen.compiled, inside = True, set(wrapper.modules())
            watched = {n: m for n, m in watched.items() if m not in inside}
            watched[self.stage.admit(wrapper)] = wrapper
        # Only for this call: the loop may copy or save its model between calls.
        for watcher in filter(None, [self._observer, self.tracer]):
            watcher.modules = watched
            hooks.enter_context(watcher)
            self._hooked.append(watcher)
        hooks.callback(self._hooked.clear)
        return name

    def _as_one(self, call: Operation, run: Callable[[], Any], from_gradient: bool = False) -> Any:
        writer, op = self.writer, None
        with writer.aside():
            op = writer.add(call)
            op.host_random, op.is_compiled = draws.host_random_state(), is_compiled_call(op.func)
            # The references compute with such weights as autocast would.
            model = call.args[0] if call.func is tape.call_module else nn.Module()
            if (cast := coarsest("float32", self.stage.sharding.working_types(model))) != "float32":
                writer.precisions.add(cast)
                op.precision = cast
        if op is None:
            return run()
        self._keywords = {id(value): keyword for keyword, value in call.kwargs.items()}
        writer.open, self._labeller = op, Labeller(id(op), self._found)
        try:
            result = run()
        except BaseException:  # which the loop may catch
            writer.problem = "A model's call raised an exception within the step."
            raise
        finally:
            writer.open = None
        with writer.aside():
            writer.label(op, result, from_gradient)
            writer.keep_to_budget()
        return result

    @property
    def keeps_values(self) -> bool:
        return not self.stage.is_outline

    def note_kept(self, tensor: Tensor) -> None:
        if self.stage.budget:
            self.stage.budget.add_to_tape(tensor)

    def _place(self, kind: str) -> str:
        place = super()._place(kind)
        if self.writer.open and not self.writer.open.with_gradient:
            self.without_gradient.add(place)
        return place

    def _found(self, label: str, tensor: Tensor) -> None:
        writer = self.writer
        writer.labels[tensor] = label
        if self.stage.is_outline:
            writer.slopes.follow(label, tensor)
        if writer.untraced and writer.open and writer.is_untraced(writer.open):
            writer.untraced.add(label)

    def _within(self, op: Op, call: Operation, noted: Callable[[], Any]) -> Any:
        tensors, writer = operations.tensors_of(call), self.writer
        with self.guard():
            for tensor in () if self.stage.swaps_weights else tensors:
                if writer.is_weight(tensor) and not self._is_known(tensor):
                    is_new = tensor not in self.stage.names
                    name = self.stage.admit(tensor)
                    self.stage.passing |= {name} if is_new else set()
            writer.note_autocast(op, tensors)
            writer.keep_variables(tensors)
            if isinstance(anchor_of(call), RoundedRows):  # its kernel takes and gives fp16
                writer.precisions.add("fp16")
            if op.precision and any(map(quantized.is_quantized, tensors)):
                self.seen.dtypes.add(LIMITS[op.precision].dtype)  # it hides what autocast does
        result = noted()
        with self.guard():
            self._labeller.after_function(call.func, result)
            if self.stage.budget:
                self.stage.budget.add_call(tensors, result)
            if isinstance(result, Tensor | float) or call.func in (Tensor.item, Tensor.__int__):
                op.read.update(filter(None, (self._keywords.get(id(t)) for t in tensors)))
            if (count := operations.counted_targets(call)) is not None and result in writer.labels:
                summed = call.kwargs.get("reduction") != "mean"
                op.loss_terms.append(tape.LossTerm(writer.labels[result], summed, count))
        return result

    def _is_known(self, weight: Tensor) -> bool:
        """Return whether the stage has it, or it is a mere view of a quantized weight."""
        return weight in self.stage or quantized.is_quantized(weight)

    def _unheard(self, run: Callable[[], Any]) -> Any:
        """Run at full speed, and by the paths that torch takes when nothing listens."""
        self.__exit__()
        self.writer.is_aside = True
        try:
            return run()
        finally:
            self.writer.is_aside = False
            self.__enter__()


def _is_model(module: nn.Module, call: Operation) -> bool:
    """Return whether it has weights; or has buffers and makes data, as a spectrogram does."""
    if _is_redirected(module):
        return False
    if next(module.parameters(), None) is not None:
        return True
    return next(module.buffers(), None) is not None and not any_gradient((call.args, call.kwargs))


def _is_redirected(module: nn.Module) -> bool:
    """Return whether its `forward` puts the real one back and runs a step, as trainers' do."""
    code = getattr(vars(module).get("forward"), "__code__", None)
    return code is not None and any(
        (line.opname, line.argval) == ("STORE_ATTR", "forward")
        for line in dis.get_instructions(code)
    )
