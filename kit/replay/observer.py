"""Watching a model through PyTorch's hooks, on the device and in a reference alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from kit.private.torch import are_functorch_transforms_active
from kit.replay import compiled
from kit.replay.choices import Choices, recomputing
from kit.replay.draws import Dropout
from kit.replay.recording import Seen
from kit.tensors import named_tensors


class Observer(ExitStack):
    """Hook a model's modules to record a step.

    The hooks stay while it is entered, so that compiled code always meets the same ones.
    """

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        super().__init__()
        self.modules = modules
        self._choices: Choices | None = None  # during a step
        self._calls: Counter[str] = Counter()
        self._scripted = ExitStack()  # while TorchScript runs

    def __enter__(self) -> Observer:
        for name, module in self.modules.items():
            enter, leave = partial(self._enter, name), partial(self._leave, name)
            # A TorchScript module hides these methods, and runs its hooks when Python calls it.
            self.enter_context(nn.Module.register_forward_pre_hook(module, enter, with_kwargs=True))
            self.enter_context(nn.Module.register_forward_hook(module, leave, always_call=True))
            if type(module) is nn.Dropout:
                first = {"prepend": True, "always_call": True}
                self.enter_context(module.register_forward_hook(self._leave_dropout, **first))
        return self

    @property
    def is_watching(self) -> bool:
        return self._choices is not None

    def follow(self, choices: Choices) -> None:
        """Begin a step whose driver enters `choices` itself."""
        self._choices, self._calls = choices, Counter()

    @contextmanager
    def watching(self, choices: Choices) -> Iterator[Seen]:
        """Record one step, and keep what it computes on the device."""
        self.follow(choices)
        choices.seen.compiled = any(map(compiled.is_wrapper, self.modules.values()))
        try:
            with choices:
                yield choices.seen
        finally:
            self._choices = None

    def around(self, name: str, module: nn.Module, run: Callable[[], Any]) -> Any:
        """Record a module's call without hooks, for a module that would compile them."""
        self._enter(name, module, (), {})
        self._leave(name, module, (), result := run())
        return result

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _is_traced() or (choices := self._choices) is None:
            return None
        if not recomputing():
            choices.running.append(name or "model")
        if compiled.is_wrapper(module):
            choices.__exit__(None, None, None)
        elif isinstance(module, torch.jit.ScriptModule):
            self._scripted.enter_context(choices.inside())
        elif args and (dropout := Dropout.of_module(module)):
            return (choices.begin_dropout(dropout, args[0]), *args[1:]), kwargs
        return None

    def _leave_dropout(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if _is_traced() or self._choices is None:
            return None
        return self._choices.end_dropout(output)

    def _leave(self, name: str, module: nn.Module, _inputs: Any, output: Any) -> Any:
        if _is_traced() or (choices := self._choices) is None:
            return None
        if compiled.is_wrapper(module):
            choices.__enter__()
        self._scripted.close()
        if recomputing() or not choices.running:
            return None
        seen, name = choices.seen, choices.running.pop()
        tensors = {key: t for key, t in named_tensors(output) if t.is_floating_point()}
        for tensor in tensors.values():
            seen.dtypes.add(tensor.dtype)
            seen.output_devices[name] = tensor.device
        if choices.running or not choices.keeps_values:
            return None
        self._calls[name] += 1
        call = name if self._calls[name] == 1 else f"{name} #{self._calls[name]}"
        with choices.guard():
            for key, tensor in tensors.items():
                rows = tensor.detach().values() if tensor.is_nested else tensor.detach()
                seen.outputs[f"{call}: {key or 'output'}"] = rows.clone()
                choices.note_kept(rows)
        return None


def _is_traced() -> bool:
    """Return whether the compiler or torch.func is tracing, whose tensors must not be kept."""
    return torch.compiler.is_compiling() or are_functorch_transforms_active()
