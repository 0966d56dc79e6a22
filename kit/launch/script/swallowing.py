"""Notices an exception that ends the training, though the script catches it and exits with 0."""

from __future__ import annotations

import ast
import linecache
import sys
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any

from kit.imports import is_local

_CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit, SystemExit, KeyboardInterrupt)
_BROAD = {"Exception", "BaseException"}


class Swallowed:
    """Tracing slows Python down, so it runs only if such a handler stands around the step."""

    def __init__(self) -> None:
        self.error: BaseException | None = None  # since the last step ended
        self.is_tracing = False
        self._lines: dict[FrameType, list[range]] = {}

    def watch_callers(self) -> None:
        """Call it from within a step."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name not in ("run_as_main", "run_code"):  # or IPython's
            line, file = frame.f_lineno, frame.f_code.co_filename
            is_kits = frame.f_globals.get("__name__", "").startswith(("kit.", "torch."))
            if not is_kits and (around := [r for r in _guarded_lines(file) if line in r]):
                self._lines[frame], frame.f_trace_lines, frame.f_trace = around, False, self._hear
            frame = frame.f_back
        if self._lines and not self.is_tracing:
            self.is_tracing = True
            sys.settrace(lambda *_: None)

    def close(self) -> None:
        if self.is_tracing:
            sys.settrace(None)

    def _hear(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            self._lines.pop(frame, None)
        elif event == "exception" and any(frame.f_lineno in r for r in self._lines.get(frame, ())):
            kind, error, traceback = argument
            module = sys.modules.get(kind.__module__)
            # A class of the script's own, such as one that stops early, is raised on purpose.
            is_own = kind.__module__ == "__main__" or is_local(getattr(module, "__file__", None))
            handlers = _guarded_lines(frame.f_code.co_filename, any_handler=True)
            nearest = min((r for r in handlers if frame.f_lineno in r), key=len)
            if not (is_own or issubclass(kind, _CONTROL_FLOW)) and nearest in self._lines[frame]:
                self.error = error.with_traceback(traceback)
        return self._hear


@cache
def _guarded_lines(file: str, any_handler: bool = False) -> list[range]:
    """Return the lines of each block whose exceptions may be swallowed."""
    found = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Try):
                catches = any(any_handler or _swallows(h, is_local(file)) for h in node.handlers)
            elif isinstance(node, ast.With):
                catches = any("suppress(" in ast.unparse(item) for item in node.items)
            else:
                continue
            if catches:
                found.append(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return found


def _swallows(handler: ast.ExceptHandler, is_users: bool) -> bool:
    """A library's handler counts only if it takes everything, as a logger's decorator does."""
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    names = {ast.unparse(kind) if kind else "BaseException" for kind in kinds}
    takes = names - {kind.__name__ for kind in _CONTROL_FLOW} if is_users else names & _BROAD
    return bool(takes) and not isinstance(handler.body[-1], ast.Raise)
