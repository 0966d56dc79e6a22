"""The program for a loop that cannot be run again: its recorded module calls, one by one.

It trusts the loop's own scaling of the loss, which is in the gradients that came back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from kit.replay import state
from kit.replay.recording import Call
from kit.replay.twin import Program, Reference
from kit.tensors import named_tensors


def recorded_calls(calls: Sequence[Call], precision: str, max_norm: float | None) -> Program:
    """`max_norm` is the norm to which the loop says that it clips the whole gradient."""

    def program(reference: Reference) -> None:
        modules = state.modules(reference.model)
        for call in calls:
            args, kwargs = reference.batch(call.arguments)
            with reference.autocast(precision), torch.set_grad_enabled(bool(call.gradients)):
                outputs = dict(named_tensors(modules[call.module](*args, **kwargs)))
            if call.gradients:
                roots = [outputs[key] for key in call.gradients]
                torch.autograd.backward(roots, reference.batch(list(call.gradients.values())))
        if max_norm:
            nn.utils.clip_grad_norm_(reference.model.parameters(), max_norm)
        reference.step(reference.optimizer)

    return program


def optimizer_like(
    optimizer: torch.optim.Optimizer, model: nn.Module
) -> Callable[[nn.Module], torch.optim.Optimizer]:
    """Makes one of the same class, with the same weights in each group, for another model."""
    names = {id(weight): name for name, weight in state.parameters(model).items()}
    kind: Any = type(optimizer)
    groups = [[names[id(weight)] for weight in group["params"]] for group in optimizer.param_groups]

    def make(other: nn.Module) -> torch.optim.Optimizer:
        weights = state.parameters(other)
        made: torch.optim.Optimizer = kind([{"params": [weights[n] for n in g]} for g in groups])
        return made

    return make
