"""One module of a real step: its inputs, the gradients that came back to it, and its own.

That is a small step by itself, which a twin of the module alone can replay.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kit.private.torch import current_autograd_node, get_sequence_nr
from kit.replay.choices import recomputing
from kit.replay.compare import Comparison
from kit.replay.loop import tape
from kit.replay.loop.playback import Playback
from kit.replay.loop.stage import Stage
from kit.replay.loop.step import LoopStep
from kit.replay.loop.tape import Constant, Named, Op, Packed
from kit.replay.loop.taping import Taping
from kit.replay.operation import Operation
from kit.replay.parity import Parity
from kit.replay.recording import Recording
from kit.replay.state import State
from kit.tensors import detached, host_copy, is_distributed, named_tensors
from kit.watcher.blocks.exits import Inside, reached_otherwise


@dataclass
class _Call:
    op: Op
    inside: Inside | None = None  # none while a checkpoint has yet to run it with a gradient
    incoming: dict[str, Tensor] = field(default_factory=dict)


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
        self.step.stage.later_hooks.clear()  # gradients are taken before those run
        self.is_done = self.is_in_backward = False
        self.left_out: set[str] = set()  # weights whose gradient has a part from elsewhere
        self._calls: list[_Call] = []
        self._hooks, self._hooked = ExitStack(), set[Tensor]()

    @property
    def calls(self) -> int:
        return len(self._calls)

    def record(self, call: Operation, run: Callable[[], Any]) -> Any:
        """Make the module's call, through `run`."""
        writer, taping, first = self.writer, self.step.taping, _next_node()
        known = len(writer.events)
        with self._noting_weights(), taping:
            result = taping.module_call(Operation(lambda *_, **__: run(), call.args, call.kwargs))
        with writer.aside():
            op = next(event for event in writer.events[known:] if isinstance(event, Op))
            op.with_gradient = True
            writer.precisions |= self._outer.precisions
            if (whole := self._outer.open) and self.step.stage.swaps_weights:
                op.precision = op.precision or whole.precision  # the type that they are gathered in
            op.results = {key: f"{id(op)}: result {key}" for key, _ in _real(result)}
            for _, tensor in named_tensors(result):  # a later call takes it as it was
                writer.labels.pop(tensor, None)
            self._calls.append(kept := _Call(op))
            self.step.buffers = {
                n: detached(b).clone() for n, b in self.step.stage.live.named_buffers()
            }
            if torch.is_grad_enabled():
                self._expect(kept, result, first)
        return result

    def recompute(self, run: Callable[[], Any]) -> Any:
        """Make the call with which a reentrant checkpoint gets a gradient for an earlier one."""
        first, waiting = _next_node(), [kept for kept in self._calls if not kept.inside]
        if not (waiting and torch.is_grad_enabled()):
            return run()
        with self._noting_weights():
            result = run()
        with self.writer.aside():
            self._expect(waiting[-1], result, first)
        return result

    def before_backward(self, roots: Sequence[Any]) -> None:
        """Hear of each pass that adds to `.grad`, also one inside another."""
        if not recomputing():
            self.is_in_backward = True
        insides = [kept.inside for kept in self._calls if kept.inside]
        node = current_autograd_node()
        if any(node in inside.nodes for inside in insides):  # a checkpoint of the module's own
            return
        with self.writer.aside():
            self.left_out |= set(
                map(self._name_of, reached_otherwise(roots, insides, self._hooked))
            )

    def after_backward(self) -> None:
        """Close the tape, if this pass went through the module."""
        self.is_in_backward, writer = False, self.writer
        if not (reached := [kept for kept in self._calls if kept.incoming]):
            return
        with writer.aside():
            pairs = [
                (Named("value", kept.op.results[key]), Constant(gradient))
                for kept in reached
                for key, gradient in kept.incoming.items()
                if kept.inside and key not in kept.inside.used_within
            ]
            marks = {torch.empty(0): item for pair in pairs for item in pair}
            arguments = Packed(((list(marks)[::2], list(marks)[1::2]), {}), marks.__getitem__)
            writer.events.append(Op(tape.backward_from, arguments, True))
            # Its own alone: a weight that it is given as an input may be used anywhere.
            own = set(map(self._name_of, self._hooked)) - self.left_out
            names = [n for n in self.step.stage.live.weights if n in own]
            gradients, writer.seen.gradients = writer.seen.gradients, {}
            writer.keep_gradients(names, gradients)
        self.is_done = True
        self.close()

    def close(self) -> None:
        self._hooks.close()
        self._calls, self._hooked = [], set()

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

    def _expect(self, kept: _Call, result: Any, first: int) -> None:
        outputs = {key: tensor for key, tensor in _real(result) if tensor.grad_fn}
        kept.inside = Inside(outputs, range(first, _next_node()))
        for key, (node, number) in kept.inside.outputs.items():
            self._hooks.enter_context(
                node.register_prehook(partial(self._incoming, kept, key, number))
            )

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

    def _incoming(self, kept: _Call, key: str, number: int, gradients: Any) -> None:
        if self.is_in_backward and gradients[number] is not None:
            with self.writer.aside():
                kept.incoming[key] = gradients[number].detach().clone()

    def _outgoing(self, name: str, gradient: Tensor | None) -> None:
        if self.is_in_backward and gradient is not None:
            with self.writer.aside():
                seen, own = self.writer.seen.gradients, gradient.detach().to_dense()
                own = own.clone() if own.device.type == "xla" else host_copy(own)
                seen[name] = seen[name] + own if name in seen else own


def _real(result: Any) -> list[tuple[str, Tensor]]:
    return [(key, tensor) for key, tensor in named_tensors(result) if tensor.is_floating_point()]


def _next_node() -> int:
    number: int = get_sequence_nr()  # type: ignore[attr-defined]
    return number
