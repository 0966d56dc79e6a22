"""What a step may honestly do in more than one way: its random draws, and its branches at ties.

On the device they are noted, each under its place in the model. A reference follows them.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from kit.private.torch import (
    DisableTorchFunction,
    TorchDispatchMode,
    are_functorch_transforms_active,
    current_graph_task_id,
)
from kit.replay import draws, threads
from kit.replay.anchors import anchor_of
from kit.replay.branches import Branch, Followed, branch_of
from kit.replay.draws import Dropout
from kit.replay.operation import Operation
from kit.replay.recording import Seen
from kit.replay.state import Tensors
from kit.tensors import is_dense, joined, named_tensors

BACKWARDS = (Tensor.backward, torch.autograd.backward)
Finish = Callable[[Tensor], Tensor]
# The modules whose frames lie between a line of a model's code and a mode.
_PLUMBING = (
    "kit.replay.", "kit.watcher.", "torch.overrides", "torch._", "torch.utils._",
    "torch.nn.functional",
)  # fmt: skip


def recomputing() -> bool:
    """Return whether a backward pass is running, in which checkpointing calls modules again."""
    return bool(current_graph_task_id() != -1)


class RootEdge(GradientEdge):
    """An edge that still knows the tensor that the loop runs backward from."""

    tensor: Tensor


def backward_under(mode: TorchFunctionMode, call: Operation) -> None:
    """Run a backward pass under a mode.

    A backward pass leaves every mode, unless it is given edges in place of tensors.
    """
    options = dict(call.kwargs)
    given = options.pop("gradient", options.pop("grad_tensors", None))
    roots = [root for _, root in named_tensors(call.args[0])]
    gradients = list(given) if isinstance(given, Sequence) else [given] * len(roots)
    seeds = [torch.ones_like(r) if g is None else g for r, g in zip(roots, gradients, strict=True)]
    edges: Any = [RootEdge(*get_gradient_edge(root)) for root in roots]
    for edge, root in zip(edges, roots, strict=True):
        edge.tensor = root
    if (inputs := options.get("inputs")) is not None:
        options["inputs"] = [get_gradient_edge(leaf) for _, leaf in named_tensors(inputs)]
    with mode:
        torch.autograd.backward(edges, seeds, **options)


def _calling_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and (
        frame.f_globals.get("__name__", "").startswith(_PLUMBING)
        or frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__")
    ):
        frame = frame.f_back
    return f" in {frame.f_code.co_name}, line {frame.f_lineno}" if frame else ""


def _keys(place: str, count: int) -> list[str]:
    """Return the names of the tensors that are noted for one choice."""
    return [place, *(f"{place}, input {number}" for number in range(2, count + 1))]


class _Inside(TorchDispatchMode):
    """Hand each operator to `choose`."""

    def __init__(self, choose: Callable[[Operation], Any]) -> None:
        super().__init__()
        self.choose = choose

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with DisableTorchFunction():
            return self.choose(Operation(func, args, kwargs or {}))


class Choices(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen = Seen(host_random=draws.host_random_state())
        self.running: list[str] = []  # the modules, outermost first
        self.fused = self.seen.fused
        self._calls: Counter[str] = Counter()
        self._finish: Finish | None = None  # while a dropout runs

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Anything more would break the graph, and send the compiled code back to eager.
        if torch.compiler.is_compiling():
            self.seen.compiled = True
            return func(*args, **(kwargs or {}))
        result = self._choose(call := Operation(func, args, kwargs or {}))
        if isinstance(result, Tensor):
            self.seen.dtypes.add(result.dtype)
            self.seen.under_autocast |= torch.is_autocast_enabled("cpu")
        if func is F.linear and self.running:
            weight = call.argument(1, "weight")
            if weight.dtype is torch.float32 and is_dense(weight):
                self.seen.linear_dtypes[self.running[-1]] = result.dtype
        return result

    def begin_dropout(self, dropout: Dropout, inputs: Tensor) -> Tensor:
        """Return what the dropout's kernel is to get. Its result goes to `end_dropout`."""
        given, finish = self._dropout(dropout, inputs)
        copies_back = dropout.in_place and given is not inputs
        self._finish = (lambda result: inputs.copy_(finish(result))) if copies_back else finish
        return given

    def end_dropout(self, result: Tensor | None) -> Tensor | None:
        finish, self._finish = self._finish, None
        return finish(result) if finish and result is not None else None

    @property
    def keeps_values(self) -> bool:
        """Whether outputs, draws and branches are kept. Of a step over its budget they are not."""
        return True

    def note_kept(self, tensor: Tensor) -> None:
        """Hear of a tensor that is kept."""

    def guard(self) -> AbstractContextManager[Any]:
        """Return the context for the kit's own work, whose failure a subclass may keep."""
        return nullcontext()

    def inside(self) -> TorchDispatchMode:
        """Return a mode for code that calls its operators from C++, where this one hears none."""
        return _Inside(self._choose_operator)

    def inside_torchscript(self) -> AbstractContextManager[Any]:
        """Return a context in which that mode hears the scripted functions that a model calls."""
        usual = (functions := threads.own(torch.jit.ScriptFunction)).__call__

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.inside() if self.running or recomputing() else nullcontext():
                return usual(*args, **kwargs)

        return mock.patch.object(functions, "__call__", call)

    def _choose_operator(self, call: Operation) -> Any:
        if branch := branch_of(call):
            return self._branch(branch, call)
        if draws.is_drawing_operator(call):
            return self._draw(call, Dropout.of_operator(call))
        return call.run()

    def _choose(self, call: Operation) -> Any:
        # A tensor of torch.func's must not outlive its transform.
        if self._finish or are_functorch_transforms_active():
            return call.run()
        branch = None
        with self.guard():
            branch = branch_of(call) or anchor_of(call)
        if branch:
            return self._branch(branch, call)
        if call.func in draws.DRAWS:
            return self._draw(call)
        if draws.draws_inside(call):
            with self.inside():
                return call.run()
        if call.func in draws.DROPOUTS and (dropout := Dropout.of_function(call)):
            result = None
            try:
                result = call.on(self.begin_dropout(dropout, call.input))
            finally:
                result = self.end_dropout(result)
            return result
        if call.func in draws.FUSED_DROPOUTS and (steady := draws.without_fused_dropout(call)):
            if not recomputing():
                self.fused.append(self._place("fused dropout"))
            return steady.run()
        if call.func in BACKWARDS and self.fused:  # a checkpointed layer must do the same again
            return backward_under(self, call)
        return call.run()

    def _first_place(self, kind: str) -> str:
        return f"{self.running[-1] if self.running else 'step'} ({kind})"

    def _place(self, kind: str) -> str:
        place = self._first_place(kind)
        self._calls[place] += 1
        return place if self._calls[place] == 1 else f"{place} #{self._calls[place]}"

    def _kind(self, branch: Branch, call: Operation) -> str:
        if not branch.by_line:
            return branch.name
        if self.running:
            return branch.name + _calling_line()
        # A tape has no lines. Its references also clip gradients, which the device did unheard.
        carries = branch.jumps or any(tensor.requires_grad for tensor in branch.inputs(call))
        return f"{branch.name} by {call.func.__name__}" + " of data" * (not carries)

    def _branch(self, branch: Branch, call: Operation) -> Any:
        raise NotImplementedError

    def _draw(self, call: Operation, dropout: Dropout | None = None) -> Any:
        raise NotImplementedError

    def _dropout(self, dropout: Dropout, inputs: Tensor) -> tuple[Tensor, Finish]:
        raise NotImplementedError


class Noting(Choices):
    """Note the device's draws and branches.

    Without `branches`, only those whose value jumps: enough where no gradient is compared.
    """

    def __init__(self, branches: bool = True) -> None:
        super().__init__()
        self.branches = branches

    def _branch(self, branch: Branch, call: Operation) -> Any:
        # Another expert changes the outputs too, where another side of a ReLU's tie does not.
        if recomputing() or not (self.keeps_values and (self.branches or branch.jumps)):
            return call.run()
        noted = []
        with self.guard():
            noted = branch.note(call)
        result = call.run()
        with self.guard():
            place = self._place(self._kind(branch, call))
            noted += branch.note_result(result)
            self.seen.choices.update(zip(_keys(place, len(noted)), noted, strict=True))
            for tensor in noted:
                self.note_kept(tensor)
        return result

    def _draw(self, call: Operation, dropout: Dropout | None = None) -> Any:
        result = call.run()
        if recomputing() or not self.keeps_values:
            return result
        with self.guard():
            drawn = draws.drawn_by(call, result).detach()
            place = self._place("dropout" if dropout else "draw")
            self.seen.choices[place] = drawn != 0 if dropout else drawn.clone()
            if dropout:  # the references scale by themselves, so no values are needed
                self.seen.dropout_samples[place] = torch.zeros(2, 0, dtype=call.input.dtype)
        return result

    def _dropout(self, dropout: Dropout, inputs: Tensor) -> tuple[Tensor, Finish]:
        if recomputing() or not (self.keeps_values and is_dense(inputs)):
            return inputs, lambda result: result
        place, reader, seen = self._place("dropout"), draws.MaskReader(inputs), self.seen

        def finish(result: Tensor) -> Tensor:
            result, seen.choices[place], seen.dropout_samples[place] = reader.read(result)
            self.note_kept(seen.choices[place])
            return result

        return reader.input, finish


class Following(Choices):
    """Make a reference draw and branch as the device did.

    `noted` has the choices of each rank, whose rows the reference takes together.
    """

    def __init__(self, noted: Sequence[Tensors]) -> None:
        super().__init__()
        self.noted = noted
        self.branches: dict[str, Followed] = {}
        self.dropouts: dict[str, Dropout] = {}
        self.draws: list[str] = []
        self.missing_draws: list[str] = []  # masks too
        self.missing_branches: list[str] = []
        self._places: dict[int, str] = {}
        self._tickets_alone = torch.Generator()
        self._tickets_alone.set_state(torch.get_rng_state())

    def drew_unseen(self) -> bool:
        """Return whether any function but the known ones has used the CPU's generator."""
        return not torch.equal(torch.get_rng_state(), self._tickets_alone.get_state())

    def _next_place(self, kind: str) -> str:
        """Name the next choice, by a ticket from the generator.

        Checkpointing restores the generator, so a second run draws the same ticket.
        """
        with DisableTorchFunction():  # a ticket is no draw of the step's
            ticket = int(torch.randint(2**62, (), device="cpu"))
            if not recomputing():
                torch.randint(2**62, (), generator=self._tickets_alone, device="cpu")
                self._places[ticket] = self._place(kind)
        return self._places.get(ticket, "")

    def _recall(self, place: str, shape: torch.Size, missing: list[str]) -> Tensor | None:
        noted = joined([choices.get(place) for choices in self.noted], shape)
        if noted is None and place:
            missing.append(place)
        return noted

    def _branch(self, branch: Branch, call: Operation) -> Any:
        kind, shapes = self._kind(branch, call), branch.shapes(call)
        place, inputs = self._next_place(kind), branch.inputs(call)
        found = [
            joined([choices.get(key) for choices in self.noted], shape)
            for key, shape in zip(_keys(place, len(shapes)), shapes, strict=True)
        ]
        noted = [tensor for tensor in found if tensor is not None and tensor.numel()]
        # Only a choice within each row is the same for one rank's rows as for all.
        if len(noted) < len(found) or (branch.by_line and len(self.noted) > 1):
            if place and (not branch.by_line or any(t.requires_grad for t in inputs)):
                self.missing_branches.append(place)
            return call.run()
        copies = [tensor.detach().to(torch.float32, copy=True) for tensor in inputs]
        before = torch.cat([copy.flatten() for copy in copies]) if copies[1:] else copies[0]
        try:
            result, distance = branch.follow(call, noted)
        except RuntimeError:  # with no float64 kernel, the call comes again in another type
            self._calls[self._first_place(kind)] -= not recomputing()
            raise
        if place:
            self.branches.setdefault(place, Followed(before, distance))
        return result

    def _draw(self, call: Operation, dropout: Dropout | None = None) -> Any:
        own = draws.rehearse(call)
        place = self._next_place("dropout" if dropout else "draw")
        if dropout and not recomputing():
            self.dropouts[place] = dropout
        noted = self._recall(place, draws.drawn_by(call, own).shape, self.missing_draws)
        if noted is None:
            return own
        self.draws += [] if dropout or recomputing() else [place]
        return draws.impose(call, own, noted)

    def _dropout(self, dropout: Dropout, inputs: Tensor) -> tuple[Tensor, Finish]:
        place = self._next_place("dropout")
        kept, generator = (
            self._recall(place, inputs.shape, self.missing_draws),
            torch.get_rng_state(),
        )
        if not recomputing():
            self.dropouts[place] = dropout

        def finish(_own: Tensor) -> Tensor:
            torch.set_rng_state(generator)
            return inputs if kept is None else dropout.apply(inputs, kept)

        return inputs.detach().clone(), finish
