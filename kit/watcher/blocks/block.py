"""One module of a real step: its inputs, the gradients that came back to it, and its own.

That is a small step by itself, which a twin of the module alone can replay.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from kit.private.torch import current_autograd_node, get_sequence_nr
from kit.replay.choices import recomputing
from kit.replay.compare import Comparison
from kit.replay.limits import distance
from kit.replay.loop import tape
from kit.replay.loop.playback import Playback
from kit.replay.loop.stage import Stage
from kit.replay.loop.step import LoopStep
from kit.replay.loop.tape import Constant, Named, Op, Packed
from kit.replay.loop.taping import Taping
from kit.replay.operation import Operation
from kit.replay.parity import Parity
from kit.replay.recording import Recording, numbered
from kit.replay.state import State, Tensors
from kit.tensors import detached, host_copy, is_distributed, map_tensors, named_tensors
from kit.watcher.blocks.exits import Edge, Inside, Ways, root_edges, walk


@dataclass
class _Call:
    op: Op
    inputs: dict[str, str]  # by place among the arguments: the names of their gradients
    inside: Inside | None = None  # none while a checkpoint has yet to run it with a gradient


class Block:
    """Record a module's calls up to the backward pass that they lead to."""

    def __init__(self, module: nn.Module, step: LoopStep) -> None:
        outer = step.stage
        self.module, self.name = module, outer.names.of(module)
        self.step = LoopStep(step.number, Taping(Stage(outer.names, outer.finish, {})))
        self.step.taping.seen.shortcuts = step.taping.seen.shortcuts
        self.writer, self._outer = self.step.writer, step.writer
        self.writer.outer = step.writer
        # Or the copy would have the step's hooks, and all that they lead to.
        step.taping.without_hooks(lambda: self.step.stage.admit(module))
        self.step.stage.later_hooks.clear()  # gradients are taken before those run, as a rule
        self.is_done = self.is_in_backward = self.is_barren = False
        self.backward = 0  # which of the step's passes it was
        self.left_out: set[str] = set()  # weights and inputs behind a side door
        self._calls: list[_Call] = []
        self._inputs: dict[str, Constant] = {}  # by the name of their gradient
        self._outputs: dict[Edge, Named] = {}
        self._is_open: dict[Edge, Callable[[], bool]] = {}  # of the outputs that are no doors
        self._hooks, self._hooked = ExitStack(), set[Tensor]()
        # Of the backward pass that is under way:
        self._feeds, self._fed = ExitStack(), set[tuple[Any, int]]()
        self._seeds: dict[Named, Tensor] = {}  # what came from outside, to outputs and weights
        self._priors: dict[Tensor, Tensor | None] = {}  # `.grad` before it, where hooks follow

    @property
    def calls(self) -> int:
        return len(self._calls)

    def record(self, call: Operation, run: Callable[[], Any]) -> Any:
        """Make the module's call, through `run`."""
        writer, taping, stage = self.writer, self.step.taping, self.step.stage
        known, given = len(writer.events), {}
        with writer.aside():
            # A call with no gradient may have moved them since the last one that was recorded.
            now, then = dict(stage.live.named_buffers()), self.step.buffers
            stage.touch(now[n] for n in now.keys() & then if distance(now[n], then[n]) != 0)
            given = _inputs_of(call)
        first = _next_node()
        with self._noting_weights(), taping:
            result = taping.module_call(Operation(lambda *_, **__: run(), call.args, call.kwargs))
        with writer.aside():
            op = next(event for event in writer.events[known:] if isinstance(event, Op))
            op.with_gradient = True
            writer.precisions |= self._outer.precisions
            if (whole := self._outer.open) and stage.swaps_weights:
                op.precision = op.precision or whole.precision  # the type that they are gathered in
            op.results = {key: f"{id(op)}: result {key}" for key, _ in _real(result)}
            self._calls.append(kept := _Call(op, self._name_inputs(op, given)))
            for _, tensor in named_tensors(result):  # a later call takes it as it was
                writer.labels.pop(tensor, None)
            self.step.buffers = {n: detached(b).clone() for n, b in stage.live.named_buffers()}
            if torch.is_grad_enabled():
                self._expect(kept, given, result, first)
        return result

    def recompute(self, call: Operation, run: Callable[[], Any]) -> Any:
        """Make the call with which a reentrant checkpoint gets a gradient for an earlier one."""
        waiting, given = [kept for kept in self._calls if not kept.inside], {}
        if not (waiting and torch.is_grad_enabled()):
            return run()
        with self.writer.aside():
            given = _inputs_of(call)
        first = _next_node()
        with self._noting_weights():
            result = run()
        with self.writer.aside():
            self._expect(waiting[-1], given, result, first)
        return result

    def before_backward(self, roots: Sequence[Any]) -> None:
        """Hear of each pass that adds to `.grad`, also one inside another."""
        with self.writer.aside():
            if not recomputing():
                self.is_in_backward, self.backward = True, self._outer.backwards
                hooks = self._outer.stage.later_hooks
                hooked = (w for w in self._hooked if hooks.get(self._name_of(w)))
                self._priors = {w: map_tensors(w.grad, host_copy) for w in hooked}
            insides = [kept.inside for kept in self._calls if kept.inside]
            node = current_autograd_node()
            if own := next((inside for inside in insides if node in inside.nodes), None):
                # A checkpoint of the module's own, which may hold further ones.
                starts = (start for start, _ in root_edges(roots))
                own.nodes.update(walk(starts, lambda node: not hasattr(node, "variable")))
            else:
                self._listen(Ways(roots, insides, self._hooked, lambda e: self._is_open[e]()))

    def after_backward(self) -> None:
        """Close the tape, if this pass went through the module."""
        self.is_in_backward, writer, seeds = False, self.writer, self._seeds
        gradients, writer.seen.gradients = writer.seen.gradients, {}
        self._feeds.close()
        self._fed, self._seeds = set(), {}
        if not any(place.kind == "value" for place in seeds):
            return
        with writer.aside():
            # Its own alone: a weight that it is given as an input may be used anywhere.
            own = set(map(self._name_of, self._hooked)) - self.left_out
            self.is_barren = bool(self.left_out) and own.isdisjoint(gradients)
            self._take_in_hooks(gradients)
            pairs = [(p, Constant(g)) for p, g in seeds.items() if p.name not in self.left_out]
            marks = {torch.empty(0): item for pair in pairs for item in pair}
            arguments = Packed(((list(marks)[::2], list(marks)[1::2]), {}), marks.__getitem__)
            writer.events.append(Op(tape.backward_from, arguments, True))
            writer.keep_gradients([n for n in self.step.stage.live.weights if n in own], gradients)
            for name in (self._inputs.keys() & gradients) - self.left_out:
                self._inputs[name].kept_as, writer.seen.gradients[name] = name, gradients[name]
        self.is_done = True
        self.close()

    def close(self) -> None:
        self._hooks.close()
        self._feeds.close()
        self._calls, self._hooked, self._priors = [], set(), {}
        self._outputs, self._is_open, self._fed, self._seeds = {}, {}, set(), {}

    def bring_to_host(self) -> None:
        self.close()
        self.step.buffers = {name: host_copy(b) for name, b in self.step.buffers.items()}
        self.writer.close()

    @property
    def has_overflowed(self) -> bool:
        """Whether a loss scaler may have found infinities here, and skipped this pass."""
        gradients = self.writer.seen.gradients.values()
        return "fp16" in self.writer.precisions and not all(g.isfinite().all() for g in gradients)

    def compare(self) -> Parity:
        try:
            return self._compare()
        except (AssertionError, TypeError, ValueError):  # a library may insist on its own types
            if not self.writer.seen.gradients:
                raise
        self.step.stage.hides_float64 = True
        return self._compare()

    def _compare(self) -> Parity:
        step = self.step
        playback: Playback = step.playback()
        recording = Recording(
            step.number, step.stage.before, self.writer.seen, State({}, step.buffers)
        )
        under = [playback.redirection]
        parity = Comparison(step.twin(), playback, [recording], under, is_block=True).parity
        parity.rewritten = set()
        if playback.other_numbers and parity.has_failure:
            raise tape.UnreplayableError(f"{self.name} reads a value that has changed since.")
        return parity

    def _name_inputs(self, op: Op, given: dict[str, _Input]) -> dict[str, str]:
        """Name those that a twin takes as constants. Several calls may share one."""
        references = op.arguments.references
        new = {r.label: r for r in references if isinstance(r, Constant) and r.label}
        known = {constant.label: name for name, constant in self._inputs.items()}
        names: dict[str, str] = {}
        for key, each in given.items():
            if (label := self.writer.labels.get(each.tensor)) in new and label not in known:
                known[label] = numbered(f"{self.name}: input {key}", self._inputs)
                self._inputs[known[label]] = new[label]
            names |= {key: known[label]} if label in known else {}
        return names

    def _expect(self, kept: _Call, given: dict[str, _Input], result: Any, first: int) -> None:
        """Listen for the gradients that reach a call's outputs, and that it gives its inputs."""
        # One that it has changed in place or hooked gets another gradient in a twin.
        changed = {key for key, each in given.items() if each.state != _state(each.tensor)}
        self.left_out.update(kept.inputs[key] for key in changed & kept.inputs.keys())
        is_rerun = recomputing()  # whose inputs may have had no gradient at first
        inputs = {
            each.edge: kept.inputs.get(key, "")
            for key, each in given.items()
            if key in kept.inputs or is_rerun
        }
        outputs = {key: tensor for key, tensor in _real(result) if tensor.grad_fn}
        inside = Inside(outputs, inputs, range(first, _next_node()), bool(kept.op.precision))
        kept.inside = inside
        for edge, key in inside.outputs.items():
            self._outputs[edge] = Named("value", kept.op.results[key])
            hooks = (outputs[key]._backward_hooks or {}).values()
            if not all(map(self.step.stage.sharding.belongs, hooks)):
                inside.doors.discard(edge)  # a twin runs them too, so it needs what they are given
            if edge in inside.doors:
                hook = partial(self._incoming, self._outputs[edge], edge[1])
                self._hooks.enter_context(edge[0].register_prehook(hook))
            else:
                self._is_open[edge] = self._gets_no_hook(outputs[key])
        for node in inside.nodes:
            for place, edge in enumerate(node.next_functions):
                if name := inputs.get(edge):
                    hook = partial(self._to_input, name, place)
                    self._hooks.enter_context(node.register_hook(hook))

    def _gets_no_hook(self, output: Tensor) -> Callable[[], bool]:
        """Return a test that no hook has come since, which a twin would lack."""
        self._hooks.enter_context(output.register_hook(lambda _: None))  # so it has a dict of them
        hooks: Any = output._backward_hooks
        count = len(hooks)
        return lambda: len(hooks) == count

    def _listen(self, ways: Ways) -> None:
        weights = (getattr(node, "variable", None) for node, _ in ways.spoilt)
        self.left_out.update(self._name_of(w) for w in weights if w in self._hooked)
        for inputs in (kept.inside.inputs for kept in self._calls if kept.inside):
            self.left_out.update(filter(None, map(inputs.get, inputs.keys() & ways.spoilt)))
        for node, place, edge in ways.feeds:
            if (node, place) not in self._fed:
                self._fed.add((node, place))
                to = self._outputs.get(edge) or Named("weight", self._name_of(edge[0].variable))
                self._feeds.enter_context(node.register_hook(partial(self._incoming, to, place)))

    def _take_in_hooks(self, gradients: Tensors) -> None:
        """Compare `.grad` itself where a hook has changed it there, and have a twin run that."""
        for weight, prior in self._priors.items():
            name = self._name_of(weight)
            hooks = self._outer.stage.later_hooks.get(name)  # none, if they step an optimizer
            if not hooks or name not in gradients or weight.grad is None:
                continue
            now, own = host_copy(weight.grad), gradients[name].cpu()
            if distance(now, own if prior is None else own + prior) > 0:
                gradients[name], self.step.stage.later_hooks[name] = now, hooks
                self.writer.events += [] if prior is None else [tape.Load({}, {name: prior})]

    def _noting_weights(self) -> ExitStack:
        """Hook the weights as each layer is called, when FSDP2 has just put whole ones there."""
        hooks = ExitStack()
        with self.writer.aside():
            for layer in self.module.modules():
                hooks.enter_context(nn.Module.register_forward_pre_hook(layer, self._hook_weights))
        return hooks

    def _hook_weights(self, layer: nn.Module, _inputs: Any) -> None:
        with self.writer.aside():
            for weight in layer.parameters():
                if weight.requires_grad and not (weight in self._hooked or is_distributed(weight)):
                    self._hooked.add(weight)
                    hook = partial(self._outgoing, self._name_of(weight))
                    self._hooks.enter_context(weight.register_hook(hook))

    def _name_of(self, weight: Tensor) -> str:
        stage = self.step.stage
        return stage.names.of(stage.sharding.weights([weight])[0])

    def _incoming(self, to: Named, place: int, gradients: Any, *_: Any) -> None:
        self._add(self._seeds, to, gradients[place])

    def _to_input(self, name: str, place: int, gradients: Any, _given: Any) -> None:
        self._outgoing(name, gradients[place])

    def _outgoing(self, name: str, gradient: Tensor | None) -> None:
        self._add(self.writer.seen.gradients, name, gradient)

    def _add(self, sums: dict[Any, Tensor], key: Any, gradient: Tensor | None) -> None:
        if self.is_in_backward and gradient is not None:
            with self.writer.aside():
                own = gradient.detach().to_dense()
                own = own.clone() if own.device.type == "xla" else host_copy(own)
                sums[key] = sums[key] + own if key in sums else own


@dataclass
class _Input:
    tensor: Tensor
    edge: Edge
    state: tuple[int, int]


def _inputs_of(call: Operation) -> dict[str, _Input]:
    """Return the arguments that take a gradient, as they are before the call."""
    with torch.enable_grad():
        return {
            key: _Input(tensor, get_gradient_edge(tensor)[:2], _state(tensor))
            for key, tensor in (*named_tensors(call.args[1:]), *named_tensors(call.kwargs))
            if tensor.requires_grad
        }


def _state(tensor: Tensor) -> tuple[int, int]:
    return tensor._version, len(tensor._backward_hooks or ())


def _real(result: Any) -> list[tuple[str, Tensor]]:
    return [(key, tensor) for key, tensor in named_tensors(result) if tensor.is_floating_point()]


def _next_node() -> int:
    number: int = get_sequence_nr()  # type: ignore[attr-defined]
    return number
