"""Keeps a few calls of each autograd.Function, with the gradients that went in and came out.

A custom operator with a registered backward pass is such a Function too, which torch generates.
"""

from __future__ import annotations

import inspect
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.nn import Parameter
from torch.utils.checkpoint import CheckpointFunction

from kit.private.dynamo import skip_code
from kit.private.torch import (
    are_functorch_transforms_active,
    collectives_of,
    disable_current_modes,
    process_groups,
    tree_leaves,
)
from kit.replay import threads
from kit.replay.choices import recomputing
from kit.replay.derivatives.calls import NOT_PLAIN, Call, as_tuple, autocast_on, models_among
from kit.replay.derivatives.containing import COMMUNICATES, RUNS_MODEL
from kit.replay.derivatives.functions import judge_function
from kit.replay.derivatives.verdict import Kind, UnrepeatableError, Verdict
from kit.replay.draws import dropout_rates
from kit.replay.operation import Operation
from kit.watcher.probes.graphs import MOST_BYTES, TOO_LARGE, DrawingGraphs, judged
from kit.watcher.probes.probe import Probe
from kit.watcher.probes.sites import Site, call_path

if TYPE_CHECKING:
    from kit.watcher.recorder import LoopRecorder

_GENERATED = "GeneratedBackwardFor_"
_MOST_IN_A_STEP = 4  # calls of one class, at other lines or shapes
_MOST_KEPT = 6  # of one class: the first and the latest, once its weights have left their ones
_PATIENCE = 20  # seconds, after which no further call of a class is judged


@dataclass
class _Sample:
    kind: type[Function]
    blank: Verdict
    call: Call
    places: list[int]  # of autograd's inputs, among the call's leaves
    names: dict[int, str]  # of those that need a gradient
    weights: dict[int, Tensor]  # those that are leaves, until the backward pass has run
    nbytes: int
    gradients: dict[int, Tensor | None] = field(default_factory=dict)
    before: Any = None  # the backward pass: the count of collectives, and the weights' own state
    is_done: bool = False


class DerivativeProbe(Probe):
    part = "derivatives"

    def __init__(self, loop: LoopRecorder) -> None:
        super().__init__(loop)
        self._graphs = DrawingGraphs(self._unseen)
        self._samples: dict[str, list[_Sample]] = defaultdict(list)  # by name
        self._refused: dict[str, Verdict] = {}
        self._met: dict[tuple[str, int], set[Any]] = defaultdict(set)  # by name and step
        self._hooks = ExitStack()
        self._was_compiled = self._hid_dropout = False  # in a checked step
        self._only_new: set[str] | None = None  # in the replay: the names that the loop showed

    def start(self) -> None:
        self.enter_context(self._hooks)
        self.enter_context(self._graphs)
        self.enter_context(self._listening())
        self.enter_context(mock.patch.object(self.loop.compiler, "around_graph", self._graph))

    def after_backward(self) -> None:
        if step := self.loop.step:
            self._was_compiled |= step.taping.seen.compiled
            self._hid_dropout |= any(why.startswith("Compiled") for why in step.taping.hidden_masks)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Hear the Functions of compiled code, which only a twin calls as they were written."""
        self._only_new = {*self._samples, *self._refused}
        with self._hooks, self._listening() if self._was_compiled else nullcontext():
            yield

    def result(self) -> list[Verdict]:
        found = [verdict for name, verdict in self._refused.items() if not self._samples.get(name)]
        while self._samples:
            _, samples = self._samples.popitem()
            began = time.monotonic()
            for sample in [*samples[-1:], *samples[:-1]]:
                if time.monotonic() - began < _PATIENCE:
                    owners = [sample.kind, sample.kind.forward]
                    given = sample.call, sample.gradients, sample.names, owners
                    found += judged(partial(judge_function, *given), sample.blank)
        graphs = self._graphs.verdicts()
        if self._hid_dropout and not graphs:
            note = "no graph with dropout on was seen in a timed step"
            graphs = [Verdict(Kind.UNJUDGED, note, name="compiled", is_compiled=True)]
        return found + graphs

    def _listening(self) -> AbstractContextManager[Any]:
        """Wrap what `Function.apply` calls, since `silu = Silu.apply` may be older than the kit."""
        if threads.current():  # ranks that are threads share that class
            return nullcontext()
        is_python = inspect.isfunction(inspect.unwrap(Function.apply.__func__))  # type: ignore[attr-defined]
        owner = Function.__mro__[1] if is_python else Function  # it is not from torch 2.14 on
        usual, compiler = inspect.getattr_static(owner, "apply"), self.loop.compiler

        def apply(kind: type[Function], /, *args: Any, **kwargs: Any) -> Any:
            run = usual.__get__(None, kind)
            if compiler.is_inside or not (sample := self._before(kind, run, args, kwargs)):
                return run(*args, **kwargs)
            results = run(*args, **kwargs)
            self._hear(self._after, sample, as_tuple(results))
            return results

        skip_code(apply.__code__)  # type: ignore[attr-defined]
        return mock.patch.object(owner, "apply", classmethod(apply))

    def _graph(self, graph: torch.fx.GraphModule, call: Operation) -> Any:
        if self.failure or self.loop.is_busy or self.loop.device.is_lazy:
            return call.func(*call.args)
        return self._graphs.around(graph, call)

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        with self.aside(), disable_current_modes():
            yield

    @torch.compiler.disable
    def _before(self, kind: type[Function], run: Any, args: Any, kwargs: Any) -> _Sample | None:
        is_torchs = kind.__module__.startswith("torch.") and _GENERATED not in kind.__name__
        may_redraw = kind is CheckpointFunction and not args[1]  # preserve_rng_state
        if (is_torchs and not may_redraw) or self.failure or not torch.is_grad_enabled():
            return None
        if self._only_new is None:
            is_mine = self.loop.taping() or (recomputing() and self.is_checked)
            if self.loop.is_busy or not is_mine:
                return None
        elif torch.get_default_dtype() is torch.float64 or _name(kind) in self._only_new:
            return None
        if are_functorch_transforms_active():
            return None
        with self._unseen():
            blank = Verdict(Kind.UNJUDGED, name=_name(kind), step=self._step)
            try:
                return self._sample(kind, blank, Operation(run, args, kwargs))
            except UnrepeatableError as error:
                self._refused.setdefault(blank.name, replace(blank, note=str(error)))
        return None

    @property
    def _step(self) -> int:
        return self.loop.number if self._only_new is None else 0

    def _sample(self, kind: type[Function], blank: Verdict, call: Operation) -> _Sample | None:
        tensors = {at: value for at, value in enumerate(call.args) if isinstance(value, Tensor)}
        if not any(tensor.requires_grad for tensor in tensors.values()):
            return None
        if any(tensor.is_nested for tensor in tensors.values()):
            raise UnrepeatableError(NOT_PLAIN)
        met = self._met[blank.name, blank.step]
        if len(met) >= _MOST_IN_A_STEP:
            return None
        form = call_path(), recomputing(), *((t.shape, t.requires_grad) for t in tensors.values())
        if form in met:
            return None
        met.add(form)
        blank.site, leaves = _site(kind), tree_leaves((call.args, call.kwargs))
        models, is_rank = models_among(leaves), self.loop.sharding.team.size > 1
        # Autograd differentiates such a part, and adjoint methods approximate on purpose. What goes
        # wrong is that the part draws anew when it is recomputed.
        if models and (is_rank or not any(map(dropout_rates, models))):
            raise UnrepeatableError(RUNS_MODEL)
        given = {id(t): t for t in (*leaves, *(w for m in models for w in m.parameters()))}
        nbytes = sum(t.numel() * t.itemsize for t in given.values() if isinstance(t, Tensor))
        held = sum(sample.nbytes for kept in self._samples.values() for sample in kept)
        if nbytes > MOST_BYTES or held > 4 * MOST_BYTES:
            raise UnrepeatableError(TOO_LARGE)
        if is_rank and _collectives() is None:
            raise UnrepeatableError("the kit cannot tell whether it communicates between ranks")
        places = {at: len(tree_leaves(call.args[:at])) for at in tensors}
        names = {places[at]: _argument(kind, at) for at, t in tensors.items() if t.requires_grad}
        weights = {places[at]: t for at, t in tensors.items() if t.requires_grad and t.is_leaf}
        kept = Call.of(call, self.loop.device.is_lazy and self._only_new is None)
        kept.products = self.loop.device.short_products()
        sample = _Sample(kind, blank, kept, list(places.values()), names, weights, nbytes)
        sample.before = _collectives()
        return sample

    @torch.compiler.disable
    def _hear(self, hear: Any, sample: _Sample, *details: Any) -> None:
        if not (self.failure or sample.is_done):
            with self._unseen():
                try:
                    hear(sample, *details)
                except UnrepeatableError as error:
                    sample.is_done, sample.weights = True, {}
                    refusal = replace(sample.blank, note=str(error))
                    self._refused.setdefault(refusal.name, refusal)

    def _after(self, sample: _Sample, results: tuple[Any, ...]) -> None:
        if sample.before != _collectives():
            raise UnrepeatableError(COMMUNICATES)
        if sample.call.models and not sample.call.generators.have_moved():
            raise UnrepeatableError(RUNS_MODEL)
        node = None
        for place, result in enumerate(results):
            if isinstance(getattr(result, "grad_fn", None), sample.kind._backward_cls):
                node, sample.call.results[place] = result.grad_fn, sample.call.copy(result)
        if node:
            before = node.register_prehook(partial(self._hear, self._incoming, sample))
            after = node.register_hook(partial(self._hear, self._outgoing, sample))
            self._hooks.callback(before.remove)
            self._hooks.callback(after.remove)

    def _incoming(self, sample: _Sample, gradients: tuple[Tensor | None, ...]) -> None:
        call = sample.call
        call.backward_autocast = autocast_on(call.generators.place)
        given = ((place, gradients[place]) for place in call.results)
        call.incoming = {place: call.copy(g) for place, g in given if g is not None}
        sample.before = _collectives(), {at: _state(w) for at, w in sample.weights.items()}

    def _outgoing(self, sample: _Sample, gradients: Any, _incoming: Any) -> None:
        collectives, states = sample.before
        if collectives != _collectives():
            raise UnrepeatableError(COMMUNICATES)
        # Some kernels add a weight's gradient to a buffer themselves, and return None.
        added = {place for place, w in sample.weights.items() if states[place] != _state(w)}
        # A teacher's weights need none, though nobody has frozen them.
        held = self.loop.names.held()
        idle = {
            at for at, w in sample.weights.items() if isinstance(w, Parameter) and w not in held
        }
        for place, gradient in zip(sample.places, gradients, strict=False):
            is_needless = gradient is None and place in idle and bool(held)
            if place in sample.names and not (place in added or is_needless):
                dense = gradient.to_dense() if getattr(gradient, "is_sparse", False) else gradient
                sample.gradients[place] = None if dense is None else sample.call.copy(dense)
        sample.is_done, sample.weights = True, {}
        if sample.call.incoming:
            kept = self._samples[sample.blank.name]
            kept.append(sample)
            if len(kept) > _MOST_KEPT:
                del kept[_MOST_KEPT // 2]


def _collectives() -> int | None:
    """Return how many this process has started, or None if its groups do not count them."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    try:
        return sum(map(collectives_of, process_groups()))
    except RuntimeError:
        return None


def _state(weight: Tensor) -> list[tuple[int, int]]:
    buffers = (weight.grad, *vars(weight).values())
    return [(id(buffer), buffer._version) for buffer in buffers if isinstance(buffer, Tensor)]


def _registered(kind: type[Function], name: str) -> Any:
    """Return the `op` or the `info` for which torch generated this class, or None."""
    function: Any = kind.forward if _GENERATED in kind.__name__ else None
    while function:
        variables = inspect.getclosurevars(function).nonlocals
        if name in variables:
            return variables[name]
        function = variables.get("orig_forward")  # of one that takes lists
    return None


def _name(kind: type[Function]) -> str:
    operator = _registered(kind, "op")
    return str(operator).removesuffix(".default") if operator else kind.__name__


def _site(kind: type[Function]) -> str:
    """Return where its backward pass is written; for a library's, also the line that uses it."""
    backward = getattr(_registered(kind, "info"), "_backward_fn", None) or kind.backward
    backward = inspect.unwrap(backward)
    if kind is CheckpointFunction or not hasattr(backward, "__code__"):
        return str(Site.here())
    site = Site.of_code(backward.__code__, backward.__module__ or "")
    return str(site if site.file else replace(Site.here(), library=site.library))


def _argument(kind: type[Function], place: int) -> str:
    if operator := _registered(kind, "op"):
        arguments = operator._schema.arguments
        has_lists = any("List[" in str(argument.type) for argument in arguments)
        names = [] if has_lists else [argument.name for argument in arguments]
    else:
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        has_context = kind.setup_context is Function.setup_context
        names = list(code.co_varnames[has_context : code.co_argcount]) if code else []
    return names[place] if place < len(names) else f"input {place + 1}"
