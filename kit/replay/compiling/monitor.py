"""Wraps torch.compile, to count each call of compiled code and each execution of a graph.

Dynamo falls back to eager code without a word, so only an execution proves that compiled code ran.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

from kit.errors import KitError
from kit.private.dynamo import package, skip_code
from kit.replay import compiled, threads
from kit.replay.compiling import dynamo
from kit.replay.compiling.account import Account, Tally
from kit.replay.compiling.regions import REGIONS, Region
from kit.replay.operation import Operation
from kit.results import UNCOMPILED

_MODULE = nn.Module.__module__  # whose `compile` is the loop's own wish


class CompileTracker:
    """Count the calls of compiled code, and the executions of its graphs.

    `backend` replaces the one that the code asks for. `require` raises if one cannot work.
    """

    def __init__(
        self, backend: str | None = None, require: Callable[[str], None] = lambda _name: None
    ) -> None:
        self.backend, self.require = backend, require
        self.account = Account()
        self.uncalled: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # though compiled
        self.detach()
        self.is_inside = False
        self.refusal: KitError | None = None  # from `require`
        self._tally, self._notes = Tally(), dynamo.Notes()

    def detach(self) -> None:
        """Forget the recorder, which made each outermost call and heard what graphs were given."""
        self.around: Callable[[Region, Any, Any, Callable[[], Any]], Any] = lambda *call: call[-1]()
        self.before_graph: Callable[[Any, set[torch.dtype]], None] = lambda *_: None
        # Makes each execution of a graph. It gets the graph as dynamo captured it.
        self.around_graph: Callable[[torch.fx.GraphModule, Operation], Any] = _just_run

    def __deepcopy__(self, _memo: Any) -> CompileTracker:
        return self

    @contextmanager
    def listening(self) -> Iterator[None]:
        usual = threads.own(torch).compile

        @functools.wraps(usual)
        def wrapper(model: Any = None, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return usual(model, **options)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            # Torch compiles for itself too, as in torch.cond.
            if options.get("disable") or (caller.startswith("torch.") and caller != _MODULE):
                return usual(model, **options)
            if model is None:
                return functools.partial(wrapper, **options)
            return self._compile(usual, model, options)

        with mock.patch.object(threads.own(torch), "compile", wrapper):
            yield

    def end_step(self, number: int) -> None:
        self.account.steps[number], self._tally = self._tally, Tally()

    def _compile(self, usual: Callable[..., Any], target: Any, options: dict[str, Any]) -> Any:
        if self.backend and self.backend != UNCOMPILED:
            options = {k: v for k, v in options.items() if k not in ("mode", "options")}
            options["backend"] = self.backend
        optimize, names = threads.own(package).optimize, []

        def counting(backend: Any, **others: Any) -> Any:
            names.append(getattr(backend, "compiler_name", type(backend).__name__))
            return optimize(backend=_Counted(backend, self), **others)

        # Here the back end is complete, with its mode and options.
        with mock.patch.object(threads.own(package), "optimize", counting):
            made = usual(target, **options)
        if isinstance(target, type) or not names:
            return made
        region = Region(target, names[0])
        self.account.why_off = dynamo.why_off()
        if region.owner is not None:
            self.uncalled.add(region.owner)
        if not isinstance(made, nn.Module):
            return self._heard(region, made)
        if made is not target:
            made.forward = self._heard(region, made.forward)
        return made

    def _heard(self, region: Region, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def heard(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.is_inside:
                return function(*args, **kwargs)
            if compiled.is_eager():
                return region(*args, **kwargs)
            run = functools.partial(self._call, region, function, args, kwargs)
            return self.around(region, args, kwargs, run)

        # All regions share this code, so it would reach the recompile limit.
        skip_code(heard.__code__)  # type: ignore[attr-defined]
        REGIONS[heard] = region
        return heard

    def _call(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.backend == UNCOMPILED:
            function = region.original
        elif region.backend not in self.account.backends:
            try:
                self.require(region.backend)
            except KitError as error:
                self.refusal = error
                raise
        self.account.backends.add(region.backend)
        if region.owner is not None and region.owner in self.uncalled:
            self.uncalled -= set(region.owner.modules())
        tally, before = self._tally, self._tally.executions
        self.is_inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_inside = False
            # An optimizer's step in there ends the tally, with its graphs counted or still to come.
            tally.calls[region.name] += 1
            if tally.executions == before and self._tally is tally:
                tally.eager[region.name] += 1
                self.account.why_off = dynamo.why_off()
            self._notes.add_to(self.account)


def _just_run(_graph: torch.fx.GraphModule, call: Operation) -> Any:
    return call.func(*call.args)


class _Counted:
    """A back end whose graphs count their executions."""

    __slots__ = ("__dict__", "__weakref__", "backend", "monitor")  # dynamo copies the dict

    def __init__(self, backend: Any, monitor: CompileTracker) -> None:
        self.backend, self.monitor = backend, monitor
        # One by one: with a __getattr__, torch 2.13 dies of a segmentation fault.
        for name in ("compiler_name", "reset", "get_compiler_config", "backend_ctx_ctor"):
            if hasattr(backend, name):
                setattr(self, name, getattr(backend, name))

    def __eq__(self, other: object) -> bool:
        """Compare the wrapped back ends.

        Layers that are compiled one by one share a graph only if their back ends are equal.
        """
        if not isinstance(other, _Counted):
            return False
        return other.monitor is self.monitor and bool(self.backend == other.backend)

    def __deepcopy__(self, _memo: Any) -> _Counted:
        return self

    def __reduce__(self) -> Any:
        """Pickle as the plain back end, so that a saved model holds nothing of the kit's."""
        return next, (iter([self.backend]),)

    def __call__(self, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        monitor, autocast = self.monitor, dynamo.autocast_types(graph)
        run = self.backend(graph, inputs)
        monitor.account.graphs += 1

        def counted(*args: Any) -> Any:
            monitor._tally.executions += 1
            monitor.before_graph(args, autocast)
            return monitor.around_graph(graph, Operation(run, args, {}))

        return counted
