"""Plain data about one optimizer step, whoever drove it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import torch

from kit.errors import InputError
from kit.replay.imitation import Shortcuts
from kit.replay.state import State, Tensors
from kit.tensors import to_host

RETURNED_LOSS = "returned loss"


@dataclass
class Seen:
    """What a step computed, on the device or in a reference."""

    outputs: Tensors = field(default_factory=dict)  # of the modules that the step itself calls
    gradients: Tensors = field(default_factory=dict)  # as the optimizer got them
    choices: Tensors = field(default_factory=dict)  # masks, other draws and branches, by place
    # For each dropout call, a few of its inputs above their results.
    dropout_samples: Tensors = field(default_factory=dict)
    host_random: Any = None  # Python's and NumPy's generators, when the step began
    output_devices: dict[str, torch.device] = field(default_factory=dict)  # of every module
    dtypes: set[torch.dtype] = field(default_factory=set)  # that operators returned
    # What each module's linear layer returned, if its weight is float32: autocast's work.
    linear_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)  # the places whose dropout was switched off
    under_autocast: bool = False  # the CPU's, for some call
    compiled: bool = False  # a part ran where no hook can see
    shortcuts: Shortcuts = field(default_factory=Shortcuts)  # that the device was allowed

    def keep_loss(self, loss: torch.Tensor) -> None:
        if not isinstance(loss, torch.Tensor):
            raise InputError(
                f"train_step returned a {type(loss).__name__}.", "Return the loss as a tensor."
            )
        name = numbered(RETURNED_LOSS, self.outputs)
        self.outputs[name] = loss.detach().clone()
        self.output_devices[RETURNED_LOSS] = loss.device

    def on_host(self) -> Seen:
        """Move it to the host, once the device has finished: an early read cuts a lazy graph."""
        for kept in (self.outputs, self.gradients, self.choices, self.dropout_samples):
            kept.update(to_host(kept))
        return self


@dataclass
class Recording:
    """One step as the device took it.

    Comparing consumes it: each tensor is dropped once it has been used.
    """

    step: int  # from 1
    before: State
    seen: Seen
    after: State  # the device's own tensors, so valid until its next step
    groups: list[dict[str, Any]] = field(default_factory=list)  # the optimizer's hyperparameters
    loss_scale: float = 1.0
    skipped: bool = False  # by the loss scaler
    counters: dict[str, float] = field(default_factory=dict)  # the optimizer's own attributes
    altered_settings: dict[str, str] = field(default_factory=dict)  # by the device, with how


def numbered(name: str, taken: Container[str]) -> str:
    """Return the name, or for a later use the first free one of "name #2", "name #3" and so on."""
    candidates = chain([name], (f"{name} #{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)
