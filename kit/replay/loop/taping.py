"""Makes the tape of one step: each module call, and all that the loop computes a gradient from.

A tensor is *followed* if it carries a gradient or is made from one. Any other is a constant.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext
from torch.utils.weak import WeakIdKeyDictionary

from kit.replay import compiled, draws
from kit.replay.branches import Operation
from kit.replay.choices import BACKWARDS, Noting, recomputing
from kit.replay.loop import operations, tape
from kit.replay.loop.labels import Labeller
from kit.replay.loop.operations import tensors_in
from kit.replay.loop.stage import Stage
from kit.replay.loop.tape import Constant, Named, Op, Packed, UnreplayableError
from kit.replay.observer import Observer
from kit.replay.recording import numbered
from kit.replay.tracing import Tracer
from kit.tensors import named_tensors


class Taping(Noting):
    """It never raises into the loop: after a `problem`, it only lets calls through."""

    def __init__(self, stage: Stage, tracer: Tracer | None = None) -> None:
        super().__init__()
        self.stage, self.tracer = stage, tracer
        self.events: list[tape.Event] = []
        self.problem = ""
        self.gradient_problem = ""  # the outputs can still be compared
        self.precisions: set[str] = set()
        self.backwards = 0
        self.drivers: set[str] = set()  # the modules whose code led to a backward pass
        self.uncompared: Counter[str] = Counter()  # calls with no gradient, by class
        self.alterations: set[str] = set()  # what the watching did to the training
        self.left_fast_path = False
        self.is_setting_up = False  # the problem is that a model is not yet complete
        self.is_aside = False
        self._keywords: dict[int, str] = {}  # of the outermost call's tensors, by id
        self._observer = Observer({})
        self._observer.follow(self)
        self._labels = WeakIdKeyDictionary()
        self._untraced: set[str] = set()  # labels whose gradient leads where no tape does
        self._assigned: set[str] = set()  # weights whose gradient is a constant
        self._sampled: set[int] = set()
        self._inside: tuple[Op, Labeller] | None = None

    # A step begins and ends inside the loop's own `with` blocks, so this mode stays below theirs.

    def __enter__(self) -> Taping:
        modes = self._take_modes()
        modes.insert(sum(isinstance(mode, DeviceContext) for mode in modes), self)
        for mode in modes:
            _push_mode(mode)
        return self

    def __exit__(self, *_: Any) -> None:
        for mode in self._take_modes():
            _push_mode(mode)

    def _take_modes(self) -> list[Any]:
        modes = [_pop_mode() for _ in _get_current_function_mode_stack()]
        return [mode for mode in reversed(modes) if mode is not self]

    @property
    def is_inside_call(self) -> bool:
        return self._inside is not None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For the kit's own work."""
        was, self.is_aside = self.is_aside, True
        try:
            yield
        except UnreplayableError as error:
            self.problem = self.problem or str(error)
        except Exception as error:
            self.problem = self.problem or f"The step cannot be recorded: {error!r}."
        finally:
            self.is_aside = was

    def _is_off(self) -> bool:
        return self.is_aside or bool(self.problem) or torch._C._are_functorch_transforms_active()

    # What the loop calls.

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or recomputing():
            return super().__torch_function__(func, types, args, kwargs)
        call = Operation(func, args, kwargs or {})
        if self._is_off():
            return call.run()
        noted = partial(super().__torch_function__, func, types, args, kwargs)
        return self._inner(call, noted, *self._inside) if self._inside else self._outer(call, noted)

    def module_call(self, module: nn.Module, call: Operation) -> Any:
        """`call` takes the module as its first argument."""
        if self._is_off() or recomputing():
            return call.run()
        if self._inside and self.running:
            if module not in self.stage:
                return call.run()
            return self._inside[1].around_module(self.stage.names.of(module), call.run)
        if next(module.parameters(), None) is None:  # a loss or a transform: its operators count
            return call.run()
        with self.aside():
            worth_it = self._inside or self._is_worth_taping(module, call)
        if self.problem:
            return call.run()
        if not worth_it:
            self.uncompared[type(module).__name__] += 1
            return self._unseen(call.run)
        with ExitStack() as stack:
            with self.aside():
                name = self._prepare(module, stack)
            if self.problem:
                return call.run()

            def run() -> Any:
                assert self._inside
                return self._inside[1].around_module(name, call.run)

            whole = Operation(tape.call_module, call.args, call.kwargs)
            return run() if self._inside else self._as_one(whole, run)

    def function_call(self, call: Operation, run: Callable[[], Any]) -> Any:
        """For a function with a backward pass of its own, which no mode sees as one."""
        if self._is_off() or self._inside or recomputing():
            return run()
        with self.aside():
            carries = torch.is_grad_enabled() and _any_gradient((call.args, call.kwargs))
            self._load()
        return self._as_one(call, run) if carries else run()

    def gradient_call(self, call: Operation, run: Callable[[], Any]) -> Any:
        """For a function of weights that changes their gradients."""
        if self._is_off() or self._inside or not self.backwards:
            return run()
        with self.aside():
            for weight in call.args[0]:
                self.stage.admit(weight)
            self._load(gradients=True)
            self._add(call)
        return self._unseen(run)

    def hand_over(self, weights: dict[str, Tensor], gradients: dict[str, Tensor]) -> None:
        """An optimizer steps. `gradients` are on the host."""
        self._load(gradients=True, weights=False)
        if not self.backwards:
            self.gradient_problem = "No backward pass was seen before the optimizer's step."
        elif given := sorted(self._assigned & weights.keys()):
            self.gradient_problem = f"The loop sets the gradient of {given[0]} from plain data."
        staged = [name for name, weight in weights.items() if weight in self.stage]
        taken = {n for e in self.events if isinstance(e, tape.Handover) for n in e.names.values()}
        names = {name: numbered(name, taken) for name in staged}
        self.events.append(tape.Handover(names))
        self.seen.gradients |= {names[n]: gradients[n] for n in staged if n in gradients}

    def close(self) -> None:
        self.__exit__()
        self.is_aside = True
        with self.aside():
            self._load(weights=False)
            self.stage.finish()
            self.seen.on_host()
            for event in self.events:
                _move_to_host(event)

    # Inside an outermost call.

    def _is_worth_taping(self, module: nn.Module, call: Operation) -> bool:
        """Of the calls with no gradient, as in an evaluation, each module's first is enough."""
        inputs = (list(module.parameters()), call.args, call.kwargs)
        if torch.is_grad_enabled() and _any_gradient(inputs):
            return True
        is_first = id(module) not in self._sampled
        self._sampled.add(id(module))
        return is_first or any(
            part.training and part._buffers.keys() - part._non_persistent_buffers_set
            for part in module.modules()
        )

    def _prepare(self, module: nn.Module, stack: ExitStack) -> str:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            self.is_setting_up = True
            raise UnreplayableError("A lazy module makes its weights in this step.")
        name, stage = self.stage.admit(module), self.stage
        attentions = [m for m in module.modules() if isinstance(m, nn.MultiheadAttention)]
        self.left_fast_path |= any(not attention.training for attention in attentions)
        self._load()
        self.alterations |= stack.enter_context(draws.without_hidden_dropout(module))
        attributes = Packed(stage.attributes(), partial(self._refer, tainting=False))
        place = len(self.events) - bool(self._inside)
        self.events.insert(place, tape.Settings(attributes, stage.shared_values()))
        watched = dict(stage.live.members)
        for wrapper in filter(compiled.is_wrapper, module.modules()):
            self.seen.compiled, inside = True, set(wrapper.modules())
            watched = {n: m for n, m in watched.items() if m not in inside}
            watched[stage.admit(wrapper)] = wrapper
        # Only for this call: the loop may copy or save its model between calls.
        for hooks in filter(None, [self._observer, self.tracer]):
            hooks.modules = watched
            stack.enter_context(hooks)
        return name

    def _as_one(self, call: Operation, run: Callable[[], Any]) -> Any:
        op, given = None, []
        with self.aside():
            op = self._add(call, precision=False)
            op.host_random = draws.host_random_state()
        if op is None or self.problem:
            return run()

        def found(label: str, tensor: Tensor) -> None:
            self._labels[tensor] = label
            given.append(label)

        self._keywords = {id(value): keyword for keyword, value in call.kwargs.items()}
        self._inside = op, Labeller(id(op), found)
        try:
            result = run()
        except BaseException:  # which the loop may catch
            self.problem = f"A call of {call.func.__name__} raised within the step."
            raise
        finally:
            self._inside = None
        with self.aside():
            self._label_results(op, result, all_real=False)
            if self._is_untraced(op):
                self._untraced.update(given)
        return result

    def _inner(self, call: Operation, run: Callable[[], Any], op: Op, labeller: Labeller) -> Any:
        tensors = list(tensors_in((call.args, call.kwargs)))
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter) and tensor not in self.stage:
                with self.aside():
                    self.stage.admit(tensor)
        if precision := operations.autocast_precision(tensors):
            self.precisions.add(precision)
            op.precision = op.precision or precision
        result = run()
        labeller.after_function(call.func, result)
        if isinstance(result, Tensor | float) or call.func in (Tensor.item, Tensor.__int__):
            op.read.update(filter(None, (self._keywords.get(id(tensor)) for tensor in tensors)))
        if (count := operations.counted_targets(call)) is not None and result in self._labels:
            summed = call.kwargs.get("reduction") != "mean"
            op.loss_terms.append(tape.LossTerm(self._labels[result], summed, count))
        return result

    # Between them.

    def _outer(self, call: Operation, noted: Callable[[], Any]) -> Any:
        tensors = list(tensors_in((call.args, call.kwargs)))
        if call.func in BACKWARDS:
            return self._backward(call, noted)
        followed = [tensor for tensor in tensors if tensor in self._labels]
        carries = torch.is_grad_enabled() and _any_gradient(tensors)
        from_gradient = any(not tensor.requires_grad for tensor in followed)
        if targets := operations.targets(call):
            return self._change(call, noted, targets, carries or from_gradient)
        attribute, choices = operations.attribute(call.func), len(self.seen.choices)
        result = noted() if carries or followed else call.run()
        with self.aside():
            results = list(tensors_in(result))
            if attribute == "data" or call.func is Tensor.detach or _any_view(results):
                self.stage.touch(tensors if not _any_gradient(results) else ())
            from_gradient |= call.func is torch.autograd.grad
            from_gradient |= bool(followed) and attribute in ("data", "grad")
            is_new = any(all(made is not given for given in tensors) for made in results)
            real = from_gradient and any(made.is_floating_point() for made in results)
            # A weight that comes back unchanged here may not in a twin, whose type differs.
            keeps = (carries and _any_gradient(results) and (is_new or followed)) or real
            if keeps or len(self.seen.choices) > choices:
                self._load(weights=any(map(self.stage.holds, tensors)))
                self._label_results(self._add(call), result, all_real=from_gradient)
        return result

    def _change(
        self, call: Operation, run: Callable[[], Any], targets: list[Tensor], follows: bool
    ) -> Any:
        """An operator that works in place, or the setting of an attribute."""
        attribute, first, op = operations.attribute(call.func), targets[0], None
        with self.aside():
            if not (self.stage.holds(first) or self._is_weight(first)):
                follows &= attribute != "requires_grad" and call.func is not Tensor.requires_grad_
                if follows or any(target in self._labels for target in targets):
                    op = self._add(call)
            elif attribute == "grad":
                self._assign_gradient(call)
            elif attribute == "requires_grad" or call.func is Tensor.requires_grad_:
                if first in self.stage:
                    self._add(call)
            else:
                self.stage.touch(targets)
        result = run() if op else call.run()
        if op:
            with self.aside():
                self._label_results(op, targets, all_real=True, prefix="target ")
        return result

    def _assign_gradient(self, call: Operation) -> None:
        weight, value = call.args
        if value is not None and value in self._labels:
            self.stage.admit(weight)
            self._load(gradients=True, weights=False)
        if self.stage.follows_gradient(weight):
            self._add(call)
        if value is not None and value not in self._labels:
            self._assigned.add(self.stage.names.of(weight))

    def _backward(self, call: Operation, run: Callable[[], Any]) -> Any:
        with self.aside():
            self._load(gradients=True)
            op = self._add(call)
            self.backwards += 1
            self.drivers.update(operations.callers())
            self._assigned.clear()
            for root in tensors_in(call.args[0]):
                self.seen.keep_loss(root)
            if self._is_untraced(op):
                self.gradient_problem = (
                    "The loss depends on a tensor that was made where the kit cannot follow: "
                    "in compiled code, in another thread, or before this step."
                )
        result = run()
        with self.aside():
            live = self.stage.live.weights.values()
            weights = [w for w in live if w.grad is not None and w.grad not in self._labels]
            op = self._add(Operation(tape.gradients_of, (weights,), {}))
            self._label_results(op, [weight.grad for weight in weights], all_real=True)
        return result

    # Writing the tape.

    def _load(self, gradients: bool = False, weights: bool = True) -> None:
        if load := self.stage.changes(gradients, weights):
            self.events.insert(len(self.events) - bool(self._inside), load)

    def _add(self, call: Operation, precision: bool = True) -> Op:
        op = Op(call.func, Packed((call.args, call.kwargs), self._refer), torch.is_grad_enabled())
        op.caller = next(operations.callers(), "").partition(".")[0]
        if precision:
            op.precision = operations.autocast_precision(list(tensors_in((call.args, call.kwargs))))
            self.precisions.update(filter(None, [op.precision]))
        self.events.append(op)
        return op

    def _label_results(self, op: Op, result: Any, all_real: bool, prefix: str = "") -> None:
        untraced = self._is_untraced(op)
        for key, tensor in named_tensors(result):
            wanted = tensor.requires_grad or (all_real and tensor.is_floating_point())
            if wanted and not self._is_weight(tensor):
                label = op.results[prefix + key] = f"{id(op)}: result {key}"
                self._labels[tensor] = label
                if untraced:
                    self._untraced.add(label)

    def _is_untraced(self, op: Op) -> bool:
        own = [r.label for r in op.arguments.references if isinstance(r, Constant)]
        return not self._untraced.isdisjoint([*op.arguments.values, *own])

    def _refer(self, item: nn.Module | Tensor, tainting: bool = True) -> Named | Constant:
        if isinstance(item, nn.Module):
            return Named("module", self.stage.admit(item))
        if self._is_weight(item):
            return Named("weight", self.stage.admit(item))
        if item in self._labels:
            return Named("value", self._labels[item])
        constant = Constant(item.detach().clone())
        if item.requires_grad and (tainting or item.is_leaf):
            constant.label = self._labels[item] = f"{id(constant)}: input"
            if not item.is_leaf:
                self._untraced.add(constant.label)
        return constant

    def _is_weight(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return True
        return tensor.requires_grad and tensor.is_leaf and tensor in self.stage.names.held()

    def _unseen(self, run: Callable[[], Any]) -> Any:
        """At full speed, and by the paths that torch takes when nothing listens."""
        self.__exit__()
        self.is_aside = True
        try:
            return run()
        finally:
            self.is_aside = False
            self.__enter__()


def _any_gradient(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))


def _any_view(tensors: list[Tensor]) -> bool:
    return any(tensor._is_view() for tensor in tensors)


def _move_to_host(event: tape.Event) -> None:
    if isinstance(event, Op | tape.Settings):
        packed = event.arguments if isinstance(event, Op) else event.of_modules
        for constant in (r for r in packed.references if isinstance(r, Constant)):
            constant.tensor = constant.tensor.cpu()
    for term in event.loss_terms if isinstance(event, Op) else ():
        term.targets = term.targets.cpu()
