"""The Trainer's own steps through the core. It cannot be called again, so its calls are kept."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from kit.checks.trainer.watching import Watcher
from kit.devices import Device
from kit.replay.calls import optimizer_like, recorded_calls
from kit.replay.compare import Comparison
from kit.replay.parity import Parity
from kit.replay.recorder import Recorder
from kit.replay.twin import Twin
from kit.replay.updates import compare_update

# The optimizer, schedule and clipping stay the Trainer's own, or the user's.
REAL_TRAINING = {"num_train_epochs": 1, "max_steps": 3, "learning_rate": 1e-3}


class RecordingWatcher(Watcher, ExitStack):
    """Compares each step as it ends."""

    def __init__(
        self, new_model: Callable[[], nn.Module], device: Device, initial: nn.Module
    ) -> None:
        Watcher.__init__(self, new_model(), device)
        ExitStack.__init__(self)
        self.new_model = new_model
        self.initial = initial
        self._step = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
        make_optimizer = optimizer_like(optimizer, self.model)
        self._twin = Twin(self.initial, self.new_model, make_optimizer, "float32")
        self.parity = Parity(self._twin.precision)
        self._recorder = Recorder(self.model, optimizer, self.initial, keep_calls=True)
        self.enter_context(self._recorder)
        self.enter_context(self._step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A release that lets a short window spill into the next epoch begins a step twice.
        if not self._recorder.is_watching:
            self.device.synchronize()
            self._step.enter_context(self._recorder.step(state.global_step + 1))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step.close()
        super().on_step_end(args, state, control)
        recording = self._recorder.collect()
        self.parity.add(compare_update(self._twin, recording))
        program = recorded_calls(recording.seen.calls, "float32", args.max_grad_norm)
        self.parity.add(Comparison(self._twin, program, [recording]).parity)
