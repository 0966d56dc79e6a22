"""Code that torch.compile was given before the block, and that the kit so could not wrap."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch

from kit.private.dynamo import OptimizedModule, eval_frame
from kit.replay import compiled
from kit.replay.compiling import monitor
from kit.replay.compiling.regions import REGIONS, Region

_HOMES = (eval_frame.__file__, monitor.__file__)  # the second, after an earlier block


class EarlierCompiled:
    """Tell the recorder of each call, so that dynamo never sees the kit and compiles nothing anew.

    Any variable may hold such a function, so its code is exchanged, and not its name.
    """

    def __init__(self, listener: monitor.CompileTracker) -> None:
        self._listener = listener
        self.was_called = False

    @contextmanager
    def listening(self, living: list[Any]) -> Iterator[None]:
        wrappers = (item for item in living if issubclass(type(item), OptimizedModule))
        modules = {vars(wrapper).get("forward"): wrapper._orig_mod for wrapper in wrappers}
        with ExitStack() as undo:
            for function in filter(_is_compiled, living):
                original = modules.get(function, function._torchdynamo_orig_callable)
                REGIONS[function] = region = Region(original, "")
                undo.enter_context(_diverted(function, partial(self._call, region)))
            del living, modules
            yield

    def _call(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        listener = self._listener
        if torch.compiler.is_compiling() or listener.is_inside:
            return function(*args, **kwargs)
        if compiled.is_eager():
            return region(*args, **kwargs)

        def run() -> Any:
            self.was_called = listener.is_inside = True
            try:
                return function(*args, **kwargs)
            finally:
                listener.is_inside = False

        return listener.around(region, args, kwargs, run)


def _is_compiled(item: Any) -> bool:
    if type(item) is not FunctionType or item.__code__.co_filename not in _HOMES:
        return False
    return hasattr(item, "get_compiler_config") and not hasattr(item, "_torchdynamo_disable")


@contextmanager
def _diverted(function: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Have each call of the function become `around(a copy of it, args, kwargs)`."""
    code, keywords = function.__code__, function.__kwdefaults__
    copy = FunctionType(code, function.__globals__, closure=function.__closure__)
    function.__kwdefaults__ = {"_kit": partial(around, copy)}
    function.__code__ = _forwarding_code(code.co_freevars)
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords


def _forwarding_code(free: tuple[str, ...]) -> CodeType:
    """Return code that calls `_kit`. To replace another, it must have the same free variables."""
    names = ", ".join(free)
    source = f"lambda {names}: lambda *a, _kit, **k: _kit(a, k) if _kit else [{names}]"
    code: CodeType = eval(source)(*free).__code__
    eval_frame.skip_code(code)  # type: ignore[attr-defined]
    return code
