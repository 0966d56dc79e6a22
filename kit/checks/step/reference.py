"""The same step on the CPU, in plain PyTorch. It shares no code with any adapter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kit.checks.step.recipe import Recipe
from kit.errors import InputError
from kit.replay.branches import Followed
from kit.replay.float64 import all_in_float64
from kit.replay.observer import Observer
from kit.replay.state import State, Tensors
from kit.replay.tracing import Call, Tracer
from kit.tensors import map_tensors

_SLICE = 10_000_000  # values; their float64 gradients and moments take 240 MB


class Reference:
    """What `train_step` gets in place of a device. `exact` is float64: the truth."""

    torch_device = torch.device("cpu")

    def __init__(self, exact: bool) -> None:
        self.exact = exact

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16" and not self.exact)

    def running(self) -> AbstractContextManager[Any]:
        """Around a step."""
        return all_in_float64() if self.exact else nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        # Tensor.backward would leave `running`, which a checkpointed layer needs again.
        torch.autograd.backward(loss)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()
        optimizer.zero_grad()

    def model(self, recipe: Recipe, state: State) -> nn.Module:
        """In this state until the next call: the model is reused."""
        if self.exact not in recipe.reference_models:
            new = recipe.new_model(dropout=False)
            recipe.reference_models[self.exact] = new.double() if self.exact else new
        model = recipe.reference_models[self.exact]
        with torch.no_grad():
            for name, weight in model.named_parameters():
                weight.copy_(state.weights[name]).grad = None
            for name, buffer in model.named_buffers():
                buffer.copy_(state.buffers.get(name, buffer))
        return model

    def batch(self, batch: Any) -> Any:
        return map_tensors(batch, self.copy)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        widen = self.exact and tensor.is_floating_point()
        return tensor.to(torch.float64 if widen else tensor.dtype, copy=True)


@dataclass
class ReferenceStep:
    outputs: Tensors
    gradients: Tensors
    buffers: Tensors
    branches: dict[str, Followed]
    dtypes: set[torch.dtype]
    # What each running_var would be, had batch norm stored the biased variance.
    biased_variances: Tensors
    calls: dict[str, Call]  # empty unless traced


class _GradientTaker(Observer):
    """Takes the gradients away, so the optimizer does nothing and allocates nothing."""

    def before_update(self, *_: Any) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                self.gradients[name], parameter.grad = parameter.grad, None


def reference_step(
    recipe: Recipe, state: State, batch: Any, branches: Tensors, exact: bool, traced: bool = False
) -> ReferenceStep:
    reference = Reference(exact)
    model = reference.model(recipe, state)
    optimizer = recipe.make_optimizer(model)
    tracer = Tracer(model)
    with _GradientTaker(model, optimizer, branches) as seen, tracer if traced else nullcontext():
        counts = _count_batch_norm_inputs(model, seen)
        with reference.running():
            seen.keep_loss(recipe.train_step(model, reference.batch(batch), optimizer, reference))
    if not seen.gradients:
        raise InputError(
            "train_step gave the optimizer no gradients.",
            "It must call device.backward(loss), then device.step(optimizer).",
        )
    biased = {}
    for name, (module, count) in counts.items():
        kept = (1 - module.momentum) * state.buffers[name]
        biased[name] = kept + (module.running_var - kept) * (count - 1) / count
    after = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return ReferenceStep(
        seen.outputs,
        seen.gradients,
        after,
        seen.branches.followed,
        seen.dtypes,
        biased,
        tracer.calls,
    )


def require_repeatable(recipe: Recipe, state: State, batch: Any) -> None:
    """A step that draws random numbers would drown every comparison in its own noise."""

    def outputs() -> Iterable[torch.Tensor]:
        return reference_step(recipe, state, batch, {}, exact=False).outputs.values()

    before = torch.get_rng_state()
    first = outputs()
    if torch.equal(before, torch.get_rng_state()):
        return
    if not all(map(torch.equal, first, outputs())):
        raise InputError(
            "train_step draws random numbers, so no reference can repeat it.",
            "Draw them when the batches are made, and pass them in the batch.",
        )


def reference_updates(
    recipe: Recipe, state: State, gradients: Tensors, learning_rate: float | None
) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
    """Each weight and its optimizer state after the recipe's optimizer has stepped in float64.

    It gets the device's own gradients and prior state: Adam turns rounding in a tiny gradient into
    a whole step, so the reference's would not do. A large model is updated a slice at a time.
    """
    reference = Reference(exact=True)
    model = reference.model(recipe, state)
    optimizer = recipe.make_optimizer(model)
    if learning_rate is not None:
        set_learning_rate(optimizer, learning_rate)
    for weights in _slices(model):
        for name, weight in weights.items():
            weight.grad = reference.batch(gradients.get(name))
            if prior := state.optimizer.get(name):
                optimizer.state[weight] = reference.batch(prior)
        reference.step(optimizer)
        for name, weight in weights.items():
            yield name, weight.detach(), optimizer.state.pop(weight, {})


def reference_update(
    recipe: Recipe, state: State, gradients: Tensors, learning_rate: float | None
) -> State:
    """The weights alone, valid until the next reference is computed."""
    updates = reference_updates(recipe, state, gradients, learning_rate)
    return State({name: weight for name, weight, _ in updates}, {})


def _slices(model: nn.Module) -> Iterator[Tensors]:
    weights: Tensors = {}
    for name, weight in model.named_parameters():
        weights[name] = weight
        if sum(map(torch.numel, weights.values())) > _SLICE:
            yield weights
            weights = {}
    yield weights


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def _count_batch_norm_inputs(model: nn.Module, hooks: ExitStack) -> dict[str, tuple[Any, int]]:
    """Filled as the model runs: for each running_var, its module and the values per channel."""
    counts: dict[str, tuple[Any, int]] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats:

            def count(module: Any, inputs: Any, name: str = name) -> None:
                if module.training and module.momentum is not None:
                    per_channel = inputs[0].numel() // module.num_features
                    counts[f"{name}.running_var"] = module, per_channel

            hooks.enter_context(module.register_forward_pre_hook(count))
    return counts
