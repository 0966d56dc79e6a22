"""What an equivalence states: pairs of ways that must give one result."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from kit.checks.equivalences import traits, ways
from kit.devices import Device
from kit.replay import draws
from kit.replay.state import Tensors
from kit.tensors import map_tensors

GRADIENT, STORED = "gradient of ", "stored "  # how the names of such results begin
Change = partial[nn.Module]


class DoesNotApplyError(Exception):
    """The equivalence does not apply. The message is the reason that the report gives."""


@dataclass(eq=False)
class Way:
    """One way to a result: a `function` of `ways`, after a `change` that is made on the device."""

    function: Callable[..., Tensors]
    arguments: dict[str, Any]
    change: Change | None = None

    def model_on(self, device: Device | None, original: nn.Module) -> nn.Module:
        """Return a fresh, changed copy on the device, or with None on the plain CPU.

        A model may keep state between calls.
        """
        place = device.prepare_model if device else lambda model: model
        model = place(copy.deepcopy(original))
        torch.default_generator.manual_seed(0)  # loading draws the weights that it has lost
        model = place(self.change(model)) if self.change else model
        if (
            device
            and device.is_lazy
            and self.function is ways.decoded
            and traits.wraps_generate(model)
        ):
            # Whisper reads its cache back piece by piece, and each read would compile all steps.
            traits.bare(model).register_forward_hook(lambda *_: device.run_pending())
        return model

    def run(self, model: nn.Module, place: Callable[[Any], Any]) -> Tensors:
        # Models may write to their inputs.
        arguments = place(map_tensors(self.arguments, torch.clone))
        draws.set_host_random_state(draws.seeded_host_random())
        found = self.function(model.eval(), **arguments)
        return {name: tensor.detach() for name, tensor in found.items()}

    def on_cpu(self, original: nn.Module) -> Tensors:
        """Run it with no adapter's code."""
        model = self.model_on(None, original)
        torch.default_generator.manual_seed(0)
        return self.run(model, lambda batch: batch)


@dataclass
class WayPair:
    name: str  # what is varied, as "left padding"
    claim: str  # completes "It differs ...", as "from what the row gives alone"
    first: Way
    second: Way
    prepare: Change | None = None  # changes the model for both, on the CPU
    promised: bool = False  # the library says that it can, so raising is a fault
    may_raise: str = ""  # a pattern for the messages of torch's documented limits
    needs_device: bool = False  # it has device code that no step runs


@dataclass
class LeftOut:
    """A part of an equivalence that this model honestly does not have."""

    name: str
    reason: str
