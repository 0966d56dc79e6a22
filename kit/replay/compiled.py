"""torch.compile: the device runs the compiled code untouched, and a reference never runs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from kit.private.dynamo import OptimizedModule, config, utils
from kit.replay import state

_eager_blocks: list[None] = []  # that are open, in any thread


def is_wrapper(module: nn.Module) -> bool:
    """Return whether `torch.compile(module)` made it. Its hooks run outside the compiled code."""
    return isinstance(module, OptimizedModule)


def compiled_in_place(model: nn.Module) -> bool:
    """Return whether any part is compiled without a wrapper.

    That is by `module.compile()`, which a copy loses, or in its `forward`, which a copy would
    share.
    """
    return any(in_place_call(module) for module in model.modules())


def in_place_call(module: nn.Module) -> Any:
    forward = None if is_wrapper(module) else vars(module).get("forward")
    is_compiled = hasattr(forward, "_torchdynamo_orig_callable")
    return vars(module).get("_compiled_call_impl") or (forward if is_compiled else None)


def has_compiled_parts(model: nn.Module) -> bool:
    return any(map(is_wrapper, model.modules())) or compiled_in_place(model)


def watchable_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that may get hooks.

    A compiled module stands for all that it holds: a hook in there would change its graph.
    """
    found = state.modules(model)
    for name, module in state.unwrapped(model).named_modules():
        if is_wrapper(module) and (name := state.plain_name(name)) in found:
            inside = f"{name}." if name else ""
            found = {n: m for n, m in found.items() if not n.startswith(inside)} | {name: module}
    return found


def start_afresh() -> None:
    """Drop the graphs of earlier passes: after eight of one function, torch runs it eagerly."""
    if was_used():
        torch.compiler.reset()


def was_used() -> bool:
    return bool(utils.counters["frames"]["total"] or graphs_compiled())


def graphs_compiled() -> int:
    return int(utils.counters["stats"]["unique_graphs"])


def is_eager() -> bool:
    return bool(_eager_blocks)


@contextmanager
def eagerly() -> Iterator[None]:
    with _stance():
        _eager_blocks.append(None)
        try:
            yield
        finally:
            _eager_blocks.pop()


def _stance() -> AbstractContextManager[Any]:
    if hasattr(torch.compiler, "set_stance"):  # torch 2.6
        return torch.compiler.set_stance("force_eager")
    stop_compiling: AbstractContextManager[Any] = config.patch(disable=True)
    return stop_compiling
