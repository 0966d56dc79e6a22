"""What one call of `Trainer.train` did, seen through a callback and a hook on the model."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from kit.checks.kernels.surveying import Surveyor, names_in
from kit.checks.trainer.rows import identity
from kit.devices import Device
from kit.replay.state import Tensors, parameters
from kit.tensors import host_copy

Seen = list[tuple[int, ...]]  # the tokens of each row of a micro-batch


@dataclass
class Run:
    epochs: list[list[Seen]] = field(default_factory=list)
    batches_by_step: dict[int, int] = field(default_factory=dict)  # micro-batches fed until then
    losses: dict[int, float] = field(default_factory=dict)  # as logged, by step
    max_norm: float | None = None  # to which its arguments say that it clips
    mean_loss: float | None = None  # the `train_loss` of the closing log
    updates: list[Tensors] = field(default_factory=list)  # of each step, from the initial weights
    saved_weights: Tensors = field(default_factory=dict)  # when the checkpoint was written
    final_weights: Tensors = field(default_factory=dict)

    @property
    def batches(self) -> list[Seen]:
        return [batch for epoch in self.epochs for batch in epoch]


class Watcher(TrainerCallback):
    """Records the rows that reach the model, and the losses that are logged."""

    def __init__(self, model: nn.Module, device: Device) -> None:
        self.model = model
        self.device = device
        self.names = [name for name, _ in model.named_parameters()]
        self.run = Run()
        model.register_forward_pre_hook(self._note_rows, with_kwargs=True)

    def weights(self) -> Tensors:
        self.device.synchronize()
        live = parameters(self.model)
        return {name: host_copy(live[name]) for name in self.names}

    def _note_rows(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if model.training:
            self.run.epochs[-1].append([identity(row) for row in kwargs["input_ids"].cpu()])

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.run.max_norm = args.max_grad_norm

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.run.epochs.append([])

    # A lazy device would compile each kind of window as one large graph. Cut at these three
    # places, all runs share a few small ones.
    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.device.synchronize()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.device.synchronize()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.device.synchronize()
        self.run.batches_by_step[state.global_step] = len(self.run.batches)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "loss" in logs:
            self.run.losses[state.global_step] = float(logs["loss"])
        if "train_loss" in logs:
            self.run.mean_loss = float(logs["train_loss"])


class UpdateWatcher(Watcher):
    """Records each update of one epoch and then undoes it, so every step starts alike."""

    def __init__(self, model: nn.Module, device: Device, initial: nn.Module) -> None:
        super().__init__(model, device)
        self.initial = {name: weight.detach() for name, weight in parameters(initial).items()}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_end(args, state, control)
        self.run.updates.append(
            {name: w - self.initial[name] for name, w in self.weights().items()}
        )
        with torch.no_grad():
            for name, weight in parameters(self.model).items():
                weight.copy_(self.initial[name])
        self.device.synchronize()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = True


class OperatorWatcher(Watcher):
    """Has the operators of one step judged, and then ends the training."""

    def __init__(self, model: nn.Module, device: Device, step: int) -> None:
        super().__init__(model, device)
        self.step, self.surveyor, self.watching = step, Surveyor(device), ExitStack()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step + 1 == self.step:
            self.watching.enter_context(self.surveyor.watching(self.step, names_in(self.model)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.watching.close()
        super().on_step_end(args, state, control)
        control.should_training_stop = state.global_step >= self.step


class CheckpointWatcher(Watcher):
    """Has the Trainer save once, after the step `save_at`.

    `syncs` empty graphs precede the first step: each moves a lazy device's random seed on.
    """

    def __init__(self, model: nn.Module, device: Device, save_at: int, syncs: int = 0) -> None:
        super().__init__(model, device)
        self.save_at = save_at
        self.syncs = syncs

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        while self.syncs:
            self.device.synchronize()
            self.syncs -= 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_end(args, state, control)
        control.should_save = state.global_step == self.save_at
        if control.should_save:
            self.run.saved_weights = self.weights()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.run.final_weights = self.weights()
