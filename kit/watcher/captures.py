"""Keeps the watcher out of a CUDA graph's capture, in which nothing may wait for the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from kit.replay.operation import Operation
from kit.watcher.patching import wrapped


@contextmanager
def paused_in_captures(
    pause: Callable[[], AbstractContextManager[Any]], captured_step: Callable[[], None]
) -> Iterator[None]:
    """Pause during each capture. Call `captured_step` after one that an optimizer stepped in."""
    capture, steps = ExitStack(), []

    def begin(call: Operation) -> None:
        call.run()
        capture.enter_context(pause())
        capture.enter_context(register_optimizer_step_post_hook(lambda *_: steps.append(True)))

    def end(call: Operation) -> None:
        with capture:
            call.run()
        if steps:
            steps.clear()
            captured_step()

    graph = torch.cuda.CUDAGraph
    with capture, wrapped(graph, "capture_begin", begin), wrapped(graph, "capture_end", end):
        yield
