"""Writes the tape of one step.

A tensor is *followed*, and has a label, if it carries a gradient or is made from one. Any other
is a constant.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from kit.imports import is_own_module
from kit.private.torch import are_functorch_transforms_active
from kit.replay.loop import operations, settings, tape
from kit.replay.loop.guard import guarded
from kit.replay.loop.hollowing import hollow
from kit.replay.loop.outline import Slopes, drop_values, is_dropped
from kit.replay.loop.stage import Stage
from kit.replay.loop.sums import Sums
from kit.replay.loop.tape import Constant, Named, Op, Packed, UnreplayableError
from kit.replay.operation import Operation
from kit.replay.recording import Seen, numbered
from kit.replay.state import Tensors
from kit.tensors import detached, host_copy, is_distributed, is_ordinary, named_tensors


class Writer:
    """Write a tape. It never raises into the loop: after a `problem`, nothing more is written."""

    def __init__(self, stage: Stage, seen: Seen) -> None:
        self.stage, self.seen = stage, seen
        self.events: list[tape.Event] = []
        self.problem = ""
        self.gradient_problem = ""  # the outputs can still be compared
        self.precisions: set[str] = set()  # autocast's
        self.promised: str | None = None  # by an adapter's autocast that torch does not see
        self.backwards = 0
        self.after_backward = 0  # the place on the tape that follows the last of them
        self.sums_gradients = False  # over the ranks, by the loop's own all-reduce
        self.after_sharing = 0  # the place that follows a replica's last reduction of gradients
        self.drivers: set[str] = set()  # the modules whose code led to a backward pass
        self.labels = WeakIdKeyDictionary()
        self.untraced: set[str] = set()  # labels whose gradient leads where no tape does
        self.assigned: set[str] = set()  # weights whose gradient is a constant
        # Held, since a tensor that only `.grad` holds may come back as a new object, with no label.
        self.set_gradients: Tensors = {}
        self.open: Op | None = None  # a call that is under way
        self.is_aside = self.is_closed = False
        self.hooks: list[Any] = []  # that the loop put on tensors, and a twin runs too
        self.outer: Writer | None = None  # of the step, if this tape is of one block
        self.slopes = Slopes()  # of an outline
        self.sums = Sums(stage, self.aside)  # likewise
        self._has_dropped = False
        self.in_hook = False  # one that the loop put on a tensor is running
        # By a tensor's id: each variable that holds it, with the values that a twin will get.
        self._variables: dict[int, list[tuple[tape.Namespace, str, dict[str, Any]]]] = {}

    @property
    def is_off(self) -> bool:
        return self.is_aside or bool(self.problem) or are_functorch_transforms_active()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Tape nothing for a while, and turn an exception of the kit's into a problem."""
        was, self.is_aside = self.is_aside, True
        try:
            outer = self.outer.aside() if self.outer else nullcontext()
            with outer, guarded("record the step", self.give_up):
                yield
        finally:
            self.is_aside = was

    def give_up(self, cause: str) -> None:
        self.problem = self.problem or cause

    def add(self, call: Operation) -> Op:
        op = Op(call.func, Packed((call.args, call.kwargs), self._refer), torch.is_grad_enabled())
        module = next(operations.callers(), "")
        op.caller = module.partition(".")[0]
        op.line, op.is_by_library = operations.users_line(), not is_own_module(module)
        self.note_autocast(op, operations.tensors_of(call))
        self.events.append(op)
        return op

    def keep_to_budget(self, after_backward: bool = False) -> None:
        """Become an outline, if the step has outgrown its budget."""
        if not (budget := self.stage.budget) or self._has_dropped:
            return
        budget.end_call(after_backward)
        if budget.is_over:
            self._has_dropped = True
            self.slopes.is_exact = self.stage.is_outline  # or it has missed some
            self.stage.become_outline()
            drop_values(self.events)
            self.seen.outputs, self.seen.choices, self.seen.dropout_samples = {}, {}, {}

    def note_autocast(self, op: Op, tensors: list[Tensor]) -> None:
        if precision := operations.autocast_precision(tensors) or self.promised:
            self.precisions.add(precision)
            op.precision = op.precision or precision

    def on_weights(self, func: Callable[..., Any], *args: Any, place: int | None = None) -> None:
        """Tape what a library promises to do with the gradients, for the references alone."""
        arguments = Packed(((self.stage.live.weights, *args), {}), self._refer)
        self.events.insert(len(self.events) if place is None else place, Op(func, arguments, False))

    def load(self, gradients: bool = False, weights: bool = True) -> None:
        if load := self.stage.changes(gradients, weights):
            self._precede(load)

    def load_anew(self) -> None:
        """Load every weight and gradient, which may change between two runs of a closure."""
        live = {} if self.stage.is_outline else self.stage.live.weights
        self.stage.touch(live.values(), on_all_ranks=True)
        self.on_weights(tape.drop_gradients)
        left = {name: weight.grad for name, weight in live.items() if weight.grad is not None}
        self.events.append(tape.Load(gradients={n: host_copy(g) for n, g in left.items()}))
        self.follow_gradients([live[name] for name in left])

    def follow_gradients(self, weights: list[Tensor]) -> None:
        op = self.add(Operation(tape.gradients_of, (weights,), {}))
        self.label(op, [weight.grad for weight in weights], from_gradient=True)

    def settle(self) -> None:
        live, sharding = self.stage.live, self.stage.sharding
        with self.stage.names.adapted.undone():
            attributes = {
                n: sharding.unsplit(m, settings.attributes(m)) for n, m in live.members.items()
            }
        packed = Packed(attributes, partial(self._refer, is_used=False))
        of_weights = {
            name: settings.plain_values(vars(weight))
            for name, weight in live.weights.items()
            if is_ordinary(weight) and vars(weight) and not sharding.is_sharded(weight)
        }
        shared = [(space, settings.plain_values(space)) for space in settings.namespaces(live)]
        self._variables = defaultdict(list)
        for space, values in shared:
            for key, value in space.items():
                if type(value) is Tensor and not self.stage.holds(value):
                    self._variables[id(value)].append((space, key, values))
        self._precede(tape.ModuleSettings(packed, of_weights, shared))

    def keep_variables(self, tensors: list[Tensor]) -> None:
        """Keep those that the user's variables hold, as a model is about to read them."""
        for tensor in tensors:
            for space, key, values in self._variables.pop(id(tensor), ()):
                if space.get(key) is not tensor:
                    continue
                if tensor in self.labels:
                    values[key] = Named("value", self.labels[tensor])
                elif not tensor.requires_grad:
                    values[key] = Constant(host_copy(tensor))

    def label(self, op: Op, result: Any, from_gradient: bool, prefix: str = "") -> None:
        untraced = self.is_untraced(op)
        for key, tensor in named_tensors(result):
            followed = tensor.requires_grad or (from_gradient and tensor.is_floating_point())
            if followed and not self.is_weight(tensor):
                label = self.labels[tensor] = op.results[prefix + key] = f"{id(op)}: result {key}"
                if self.stage.is_outline:
                    self.slopes.follow(label, tensor)
                if untraced:
                    self.untraced.add(label)

    def is_untraced(self, op: Op) -> bool:
        own = [r.label for r in op.arguments.references if isinstance(r, Constant)]
        return not self.untraced.isdisjoint([*op.arguments.values, *own])

    def is_weight(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return True
        return tensor.requires_grad and tensor.is_leaf and tensor in self.stage.names.held()

    def hand_over(self, weights: Tensors, gradients: Tensors) -> None:
        """Tape an optimizer's step. `gradients` are on the host. Unheld ones count too."""
        if self.stage.is_outline:
            self.sums.compare()
            self.events.append(tape.Handover({}))
            return
        self.load(gradients=True, weights=False)
        held, live = self.stage.names.held(), self.stage.live.weights
        loose = {n: w.grad for n, w in live.items() if w.grad is not None and w not in held}
        loose = {name: g for name, g in loose.items() if name not in self.stage.passing}
        team = self.stage.sharding.team
        if team.size > 1 and self.after_sharing <= self.after_backward:
            self.on_weights(team.average_gradients, place=self.after_backward or None)
        weights = weights | {name: live[name] for name in loose}
        gradients = gradients | {name: host_copy(gradient) for name, gradient in loose.items()}
        if not any(getattr(event, "results", None) for event in self.events):
            raise UnreplayableError(
                "No forward or backward pass was seen before the optimizer's step: they ran in a "
                "compiled function, or in another thread."
            )
        staged = [name for name, weight in weights.items() if weight in self.stage]
        self.gradient_problem = self.gradient_problem or self._doubt(weights, gradients)
        self.keep_gradients(staged, gradients)

    def keep_gradients(self, weights: list[str], gradients: Tensors) -> None:
        """Have these weights' gradients compared with a twin's, as they are at this place."""
        taken = {n for e in self.events if isinstance(e, tape.Handover) for n in e.names.values()}
        names = {name: numbered(name, taken) for name in weights}
        self.events.append(tape.Handover(names))
        self.seen.gradients |= {names[n]: gradients[n] for n in weights if n in gradients}

    def close(self) -> None:
        self.is_aside = self.is_closed = True
        self.set_gradients = {}
        with self.aside():
            self.load(weights=False)
            self.stage.finish()
            self.seen.on_host()
            self.slopes.read(self.events)
            for event in self.events:
                tape.move_to_host(event)

    def _doubt(self, weights: Tensors, gradients: Tensors) -> str:
        """Return why a twin cannot arrive at these gradients by itself, if so."""
        if not self.backwards:
            return "No backward pass was seen before the optimizer's step."
        if given := sorted(self.assigned & weights.keys()):
            return f"The loop sets the gradient of {given[0]} from plain data."
        unseen = [n for n, g in gradients.items() if weights[n] not in self.stage and g.any()]
        return f"{unseen[0]} has a gradient, and was not seen in the step." if unseen else ""

    def _precede(self, event: tape.Event) -> None:
        """Put an event before the call that is under way, if one is."""
        self.events.insert(len(self.events) - bool(self.open), event)

    def _refer(self, item: nn.Module | Tensor, is_used: bool = True) -> Named | Constant:
        """Return the tape's name or copy of an item. One that a module only keeps is unused."""
        if isinstance(item, nn.Module):
            return Named("module", self.stage.admit(item))
        if self.is_weight(item):
            return Named("weight", self.stage.admit(item))
        if item in self.labels:
            return Named("value", self.labels[item])
        is_alone = self.stage.sharding.team.size == 1  # ranks compare their rows
        if self.stage.is_outline and self.backwards and is_alone and is_dropped(item):
            constant = Constant(hollow(item))
        else:
            constant = Constant(host_copy(item) if is_distributed(item) else detached(item).clone())
        if self.stage.budget and not item.is_nested:
            self.stage.budget.add_to_tape(item)
        if item.requires_grad and (is_used or item.is_leaf):
            constant.label = self.labels[item] = f"{id(constant)}: input"
            if not item.is_leaf:
                constant.is_leaf = False
                self.untraced.add(constant.label)
        return constant
