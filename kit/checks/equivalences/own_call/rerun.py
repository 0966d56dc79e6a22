"""Runs a step's first forward pass again in float64, with other values at some positions.

Tokens stay as they are, and their embeddings change: a model may find its padding, its labels or
a text's end by the tokens. Dropout is off, and every run draws the same numbers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kit.checks.equivalences.own_call.reading import Reading, arguments_of, by_row
from kit.private.torch import DisableTorchFunction, are_functorch_transforms_active, tree_map_only
from kit.replay import state
from kit.replay.choices import BACKWARDS, Following, recomputing
from kit.replay.loop import operations
from kit.replay.loop.playback import Playback
from kit.replay.loop.tape import Op, call_module
from kit.replay.operation import Operation
from kit.replay.team import Team
from kit.replay.twin import Arithmetic, Reference, Repeatable
from kit.watcher.probes.sites import Site
from kit.watcher.scalings import site_of

Call = tuple[str, int]  # a module's name, and which of its calls


class Listener:
    """Hear a run. Nothing that it computes is a part of the step."""

    def before_call(self, call: Call, module: nn.Module, given: Callable[[], Any]) -> None:
        """Hear of a module's call. `given` returns its tensors by name."""

    def after_call(self, call: Call, module: nn.Module, result: Any) -> None:
        pass

    def before_function(self, call: Operation) -> None:
        pass

    def at_loss(self, losses: list[Tensor]) -> None:
        pass


@dataclass
class Change:
    call: Call
    reading: Reading


@dataclass
class Run:
    loss: Tensor = field(default_factory=lambda: torch.zeros(0))
    is_changed: bool = False
    site: Site = field(default_factory=Site)  # of the changed call


def first_pass(playback: Playback) -> list[Any]:
    """Return the tape up to its first backward pass, without what the ranks do together."""
    events = []
    for event in playback.events:
        function = getattr(event, "func", None)
        if not isinstance(getattr(function, "__self__", None), Team):
            events.append(event)
        if function in BACKWARDS:
            return events
    return []


def rerun(step: Repeatable, listener: Listener, change: Change | None = None) -> Run:
    assert isinstance(step.program, Playback)
    *events, backward = first_pass(step.program)
    mode = _Rerunning(listener, change)
    playback = Playback([*events, replace(backward, func=mode.end)], step.program.stage)

    def program(reference: Reference) -> None:
        with ExitStack() as hooks:
            for name, module in state.modules(reference.model).items():
                if not isinstance(module, torch.jit.ScriptModule):
                    before, after = partial(mode.before, name), partial(mode.after, name)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(after))
            with mode:
                playback(reference)

    modes = [playback.redirection()]
    step.twin.run(program, step.start, lambda: Following([{}]), Arithmetic.EXACT, under=modes)
    if change and not mode.run.site.file:  # the script's own code made the call, outside any model
        ops = (event for event in events if isinstance(event, Op) and event.func is call_module)
        mode.run.site = next((site_of(op) for op in ops if _holds(op, change.call[0])), Site())
    return mode.run


def _holds(op: Op, name: str) -> bool:
    """Return whether it calls the module of this name, or one around it."""
    outer = op.arguments.references[0].name
    return not outer or f"{name}.".startswith(f"{outer}.")


def is_embedding_of(call: Operation, tokens: Tensor) -> bool:
    """Return whether it looks up these tokens, as they are, transposed or flattened."""
    if call.func is not F.embedding or call.input.numel() != tokens.numel():
        return False
    return _is_transposed(call.input, tokens) is not None


def _is_transposed(looked_up: Tensor, tokens: Tensor) -> bool | None:
    for is_transposed, form in enumerate([tokens, tokens.transpose(0, -1)]):
        if torch.equal(looked_up.flatten().long(), form.flatten().long()):
            return bool(is_transposed)
    return None


def _with_others(values: Tensor, reading: Reading) -> Tensor:
    """Return them with values from beside the hidden positions in the place of those."""
    hidden, changed = reading.hidden, values.clone()
    beside = by_row(values.detach(), reading.axes)[~hidden]
    by_row(changed, reading.axes)[hidden] = beside[
        -1 - torch.arange(int(hidden.sum())) % len(beside)
    ]
    return changed


class _Rerunning(TorchFunctionMode):
    def __init__(self, listener: Listener, change: Change | None) -> None:
        super().__init__()
        self.listener, self.change, self.run = listener, change, Run()
        self._counts: Counter[str] = Counter()
        self._open: list[Call] = []
        self._input: Tensor | None = None  # that is changed, while its call is under way
        self._other: Tensor | None = None  # in its place, unless it holds tokens

    def before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if recomputing():
            return
        self._counts[name] += 1
        self._open.append(call := (name, self._counts[name]))
        given = partial(arguments_of, module, args, kwargs)
        with DisableTorchFunction():
            self.listener.before_call(call, module, given)
            if self.change and call == self.change.call:
                self._input, self.run.site = given()[self.change.reading.name], Site.here()
                if self._input.is_floating_point():
                    self._other = self._changed(self._input)

    def after(self, _name: str, module: nn.Module, _args: Any, result: Any) -> None:
        if recomputing():
            return
        call = self._open.pop()
        if self.change and call == self.change.call:
            self._input = self._other = None
        with DisableTorchFunction():
            self.listener.after_call(call, module, result)

    def end(self, roots: Any, *_: Any, **__: Any) -> None:
        """Stand in for the backward pass."""
        with DisableTorchFunction():
            losses = [*operations.tensors_in(roots)]
            self.run.loss = torch.cat([loss.detach().flatten() for loss in losses])
            self.listener.at_loss(losses)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        call, given = Operation(func, args, kwargs or {}), self._input
        if are_functorch_transforms_active():
            return call.run()
        if self._other is not None and any(t is given for t in operations.tensors_of(call)):
            call.args, call.kwargs = tree_map_only(
                Tensor, lambda t: self._other if t is given else t, (call.args, call.kwargs)
            )
        with DisableTorchFunction():
            self.listener.before_function(call)
        result = call.run()
        with DisableTorchFunction():
            if given is None or self._other is not None or not is_embedding_of(call, given):
                return result
            if _is_transposed(call.input, given):
                vectors = result.reshape(*given.transpose(0, -1).shape, -1).transpose(0, -2)
                return self._changed(vectors).transpose(0, -2).reshape(result.shape)
            return self._changed(result.reshape(*given.shape, -1)).reshape(result.shape)

    def _changed(self, values: Tensor) -> Tensor:
        assert self.change
        changed = _with_others(values, self.change.reading)
        self.run.is_changed |= not torch.equal(changed, values)
        return changed
