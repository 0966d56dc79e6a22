"""Makes the recording of a step on the device."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from kit.errors import InputError
from kit.replay import state
from kit.replay.choices import Noting
from kit.replay.compiled import watchable_modules
from kit.replay.observer import Observer
from kit.replay.recording import Recording, Seen
from kit.replay.state import State
from kit.tensors import map_tensors


class Recorder(Observer):
    """`initial` is the model as the host made it, before any device saw it."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        initial: nn.Module,
        keep_calls: bool = False,
    ) -> None:
        super().__init__(watchable_modules(model), keep_calls)
        self.model = model
        self.optimizer = optimizer
        self.initial = initial
        self._names = list(state.weights(initial))
        self._recording = _empty()

    def __enter__(self) -> Recorder:
        super().__enter__()
        self.enter_context(self.optimizer.register_step_pre_hook(self._before_update))
        return self

    @contextmanager
    def step(self, number: int, with_state: bool = True, loss_scale: float = 1) -> Iterator[Seen]:
        self._recording = _empty()  # first, to make room
        if number == 1:  # so that damage done in moving the model shows
            before = state.host_state(self.initial)
        else:
            before = self._state().copied() if with_state else State({}, {})
        with self.watching(Noting()) as seen:
            self._recording = Recording(number, before, seen, State({}, {}), [], loss_scale)
            yield seen

    @property
    def has_stepped(self) -> bool:
        return bool(self._recording.groups)

    def hand_over(self) -> None:
        """The loop asks for an update. What an adapter changes from here on is not its wish."""
        if not self.has_stepped:
            settings = [
                {key: value for key, value in group.items() if key != "params"}
                for group in self.optimizer.param_groups
            ]
            self._recording.groups = copy.deepcopy(map_tensors(settings, torch.Tensor.tolist))

    def skip(self) -> None:
        """The loss scaler refuses the update."""
        self._recording.skipped = True
        self._before_update()

    def collect(self) -> Recording:
        """Once the device has finished the step."""
        recording, self._recording = self._recording, _empty()
        recording.seen.on_host()
        recording.after = self._state()
        return recording

    def _state(self) -> State:
        return state.live_state(self.model, self._names, self.optimizer)

    def _before_update(self, *_: Any) -> None:
        gradients, live = self._recording.seen.gradients, state.parameters(self.model)
        if not self.is_watching:
            return
        if gradients:
            raise InputError(
                "The optimizer stepped twice in one training step.", "Take one step a call."
            )
        self.hand_over()
        for name in self._names:
            if (gradient := live[name].grad) is not None:
                # No detach: on a lazy device, such a view can miss an all-reduce.
                gradients[name] = gradient.clone()


def _empty() -> Recording:
    return Recording(0, State({}, {}), Seen(), State({}, {}))
