"""A mode that tells of each torch function, and changes none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kit.replay.operation import Operation


class Listening(TorchFunctionMode):
    def __init__(self, hear: Callable[[Operation, Any], None]) -> None:
        super().__init__()
        self._hear = hear

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._hear(Operation(func, args, kwargs or {}), result)
        return result
