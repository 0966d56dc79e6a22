"""Reads what dynamo notes for itself: graph breaks, recompiles, and code that it gave up on."""

from __future__ import annotations

import os
from typing import Any

import torch

from kit.private.dynamo import config, eval_frame, utils
from kit.private.torch import enter_autocast
from kit.replay.compiling.account import Account

LIMIT = "recompile limit"
_LIMITS = ("recompile limit", "recompile_limit", "cache_size_limit")  # by release
# Dynamo cannot trace such code, and says so. Anything else is an error that it suppressed.
_UNTRACEABLE = ("Unsupported", "UserError", "RecompileLimitExceeded", "CacheLimitExceeded")
_TIMERS = ("_compile.compile_inner", "compile_fx.<locals>.bw_compiler")


class Notes:
    """Collect the notes that dynamo makes from now on."""

    def __init__(self) -> None:
        self._limits = _limits_hit()
        self._breaks = list(utils.graph_break_reasons)
        self._frames = list(utils.get_compilation_metrics())

    def add_to(self, account: Account) -> None:
        breaks, frames = utils.graph_break_reasons, utils.get_compilation_metrics()
        for found in _after(self._breaks, breaks):
            line = found.user_stack[-1] if found.user_stack else None
            place = _place(line.name, line.filename, line.lineno) if line else "unknown"
            account.breaks.setdefault(place, _first_sentence(found.reason))
        for frame in _after(self._frames, frames):
            if frame.fail_type and frame.co_filename:
                _note_failure(frame, account)
        if _limits_hit() > self._limits:
            account.hit_limit = True
            account.abandoned[LIMIT] = "Dynamo hit its recompile limit, and ran the code eagerly."
        if frames and _after(self._frames, frames):
            for code, reasons in utils.guard_failures.items():
                place = _place(code.co_name, code.co_filename, code.co_firstlineno)
                account.recompiled[place] = _first_sentence(str(reasons[-1]))
        self._limits, self._breaks, self._frames = _limits_hit(), list(breaks), list(frames)


def compile_seconds() -> float:
    return float(sum(sum(utils.compilation_time_metrics.get(name, ())) for name in _TIMERS))


def why_off() -> str:
    """Return the setting that keeps dynamo from compiling, if there is one."""
    for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(name) == "1":
            return f"{name}=1 switches torch.compile off."
    if config.disable:
        return "torch._dynamo.config.disable switches torch.compile off."
    stance = getattr(getattr(eval_frame, "_stance", None), "stance", "default")
    return "" if stance == "default" else f"The compiler's stance is {stance!r}."


def autocast_types(graph: torch.fx.GraphModule) -> set[torch.dtype]:
    """Return the types of the autocast blocks inside a graph, where no mode sees them."""
    entered = [node.args for node in graph.graph.nodes if node.target is enter_autocast]
    return {dtype or torch.get_autocast_dtype(kind) for kind, dtype, on, *_ in entered if on}


def _note_failure(frame: Any, account: Account) -> None:
    place = _place(frame.co_name, frame.co_filename, frame.co_firstlineno)
    reason = frame.fail_reason or ""
    if not any(kind in frame.fail_type for kind in _UNTRACEABLE):
        said = " ".join(reason.partition("\n\n")[0].split())[:200]
        account.abandoned[place] = f"Dynamo gave up on an error, and ran the code eagerly: {said}"
    elif not any(words in reason for words in _LIMITS):
        account.breaks[place] = f"The whole function runs eagerly: {_first_sentence(reason)}"


def _limits_hit() -> int:
    counts = utils.counters["unimplemented"]
    return sum(n for reason, n in counts.items() if any(words in reason for words in _LIMITS))


def _after(known: list[Any], now: list[Any]) -> list[Any]:
    if now and known and now[-1] is known[-1]:
        return []
    old = set(map(id, known))
    return [item for item in now if id(item) not in old]


def _place(function: str, path: str, line: int | None) -> str:
    return f"{function.removeprefix('torch_dynamo_resume_in_')} ({os.path.basename(path)}:{line})"


def _first_sentence(reason: str) -> str:
    return reason.strip().partition("\n")[0][:200]
