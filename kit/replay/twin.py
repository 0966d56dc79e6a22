"""The model on the CPU, in plain PyTorch. It shares no code with any adapter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from kit.devices import float32
from kit.replay import compiled, draws, optimizers, state
from kit.replay.choices import Choices, Following
from kit.replay.float64 import Widening
from kit.replay.imitation import Imitation, Shortcuts
from kit.replay.limits import LIMITS, coarser, coarsest, distance
from kit.replay.observer import Observer
from kit.replay.recording import Seen
from kit.replay.rounding import Grid, Rounding
from kit.replay.state import State, Tensors
from kit.replay.tracing import Traced, Tracer
from kit.tensors import is_dense, map_tensors


class Arithmetic(Enum):
    EXACT = auto()  # float64: the truth
    WORKING = auto()  # the device's precision: its error is the noise
    ROUNDED = auto()  # float64, rounded as the working precision would be: the noise's ceiling


@dataclass
class Reference:
    """One run of the twin. A training step gets this in place of a device."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    seen: Seen
    exact: bool
    loss_scale: float = 1
    unheld: set[str] = field(default_factory=set)  # with a gradient that the optimizer never gets
    torch_device = torch.device("cpu")

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        short = precision != "float32" and not self.exact
        return torch.autocast("cpu", LIMITS[precision].dtype if short else None, enabled=short)

    def backward(self, loss: Tensor) -> None:
        self._scale_gradients(self.loss_scale)  # of earlier micro-batches
        (loss * self.loss_scale).backward()
        self._scale_gradients(1 / self.loss_scale)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()

    def batch(self, batch: Any) -> Any:
        return map_tensors(batch, lambda tensor: copy_for(self.exact, tensor))

    def take_gradients(self, *_: Any) -> None:
        """Take the gradients away, so that the optimizer does nothing and allocates nothing."""
        held = optimizers.held(self.optimizer)
        for name, weight in state.weights(self.model).items():
            if weight.grad is not None and weight in held:
                self.seen.gradients[name] = weight.grad
            elif weight.grad is not None:
                self.unheld.add(name)
            weight.grad = None

    def _scale_gradients(self, factor: float) -> None:
        for weight in self.model.parameters() if factor != 1 else ():
            if weight.grad is not None:
                weight.grad.mul_(factor)


# What a reference runs: a notebook's own step again, or the recorded calls of a loop.
Program = Callable[[Reference], object]


@dataclass
class Replayed:
    choices: Choices
    buffers: Tensors
    narrowed: set[str]  # operators with no float64 kernel
    drew_unseen: bool
    traces: dict[str, Traced]
    unheld: set[str]
    rewritten: set[str]  # weights that the step changes itself, as by clamping
    products: str  # the coarsest precision to which it cut a product's factors

    @property
    def seen(self) -> Seen:
        return self.choices.seen


class Twin:
    """Run a step on a copy of the model on the CPU. It holds no weights between runs.

    `initial` is the host's model, which `copy_model` copies. Each run of a model that `keeps_state`
    in its attributes gets a new copy.
    """

    def __init__(
        self,
        initial: nn.Module,
        copy_model: Callable[[], nn.Module],
        make_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
        precision: str,
        keeps_state: bool = False,
    ) -> None:
        self.keeps_state = keeps_state
        self.initial = initial
        self.copy_model = copy_model
        self.make_optimizer = make_optimizer
        self.dtypes = {name: weight.dtype for name, weight in state.weights(initial).items()}
        self.precision = precision
        self.coarsest = coarsest(precision, self.dtypes.values())
        # Copying is slow, and some back ends never free a copy.
        self._hollow: dict[bool, nn.Module] = {}

    def hollow(self, exact: bool) -> nn.Module:
        """Return a copy of the model whose weights have their shapes and no memory."""
        if exact not in self._hollow:
            self._hollow[exact] = self.copy_model()
            for weight in self._hollow[exact].parameters():
                empty(weight, exact)
        return self._hollow[exact]

    @contextmanager
    def loaded(self, start: State, exact: bool) -> Iterator[nn.Module]:
        model = self.hollow(exact)
        for name, weight in state.weights(model).items():
            weight.data = start.weights[name].detach().to("cpu", weight.dtype, copy=True)
        for name, buffer in state.buffers(model).items():
            value = copy_for(exact, start.buffers.get(name, buffer))
            if is_dense(buffer):
                buffer.data = value
            else:  # a sparse one cannot take other data
                owner, _, key = name.rpartition(".")
                setattr(state.modules(model)[owner], key, value)
        try:
            yield model.train()
        finally:
            for weight in model.parameters():
                empty(weight, exact)
            if self.keeps_state:
                self._hollow.pop(exact, None)

    def run(
        self,
        program: Program,
        start: State,
        make_choices: Callable[[], Choices],
        arithmetic: Arithmetic,
        *,
        host_random: Any = None,
        loss_scale: float = 1,
        under: Sequence[AbstractContextManager[Any]] = (),
        traced: bool = False,
        seed: int = 0,
        shift: float = 1,
        shortcuts: Shortcuts | None = None,
        products: str = "float32",
    ) -> Replayed:
        """Run a program from this state, in this arithmetic. No generator of the caller's moves.

        All but the truth imitate the device's `shortcuts`. `products` is what the working run gave.
        """
        exact = arithmetic is not Arithmetic.WORKING
        dtype = LIMITS[coarser(self.coarsest, products)].dtype
        allowed = None if arithmetic is Arithmetic.EXACT else shortcuts
        imitation = Imitation(allowed or Shortcuts(), dtype if exact else None)
        widening = Widening(self._short_types() if exact else (), self._main_type())
        with self.loaded(start, exact) as model, ExitStack() as stack:
            rounding = [Rounding(Grid(dtype, shift))] if arithmetic is Arithmetic.ROUNDED else []
            for weight in model.parameters() if rounding else ():
                weight.data = rounding[0].grid.round(weight.data)
            optimizer = self.make_optimizer(model)
            stack.enter_context(float32.all_bits_on_host())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
            stack.callback(draws.set_host_random_state, draws.host_random_state())
            draws.set_host_random_state(host_random or draws.host_random_state())
            choices, tracer = make_choices(), Tracer(state.modules(model) if traced else {})
            reference = Reference(model, optimizer, choices.seen, exact, 1 if exact else loss_scale)
            stack.enter_context(optimizers.before_every_hook(optimizer, reference.take_gradients))
            observer = stack.enter_context(Observer(state.modules(model)))
            contexts: list[AbstractContextManager[Any]] = [
                compiled.eagerly(), tracer, *under, *[imitation] * imitation.is_needed, *rounding,
                observer.watching(choices), choices.inside_torchscript(), widening.running(),
            ]  # fmt: skip
            versions = {name: weight._version for name, weight in state.weights(model).items()}
            with ExitStack() as running:
                for context in contexts:
                    running.enter_context(context)
                program(reference)
            buffers = {n: b.detach() for n, b in state.buffers(model).items() if is_dense(b)}
            unseen = isinstance(choices, Following) and choices.drew_unseen()
            rewritten = {
                name
                for name, weight in state.weights(model).items()
                if not exact
                and (weight._version != versions[name] or distance(weight, start.weights[name]) > 0)
            }
        return Replayed(
            choices, buffers, widening.narrowed, unseen, tracer.calls, reference.unheld, rewritten,
            imitation.precision,
        )  # fmt: skip

    def _short_types(self) -> set[torch.dtype]:
        return {torch.float32, LIMITS[self.precision].dtype, *self.dtypes.values()}

    def _main_type(self) -> torch.dtype:
        real = [dtype for dtype in self.dtypes.values() if dtype.is_floating_point]
        return max(real, key=lambda dtype: dtype.itemsize, default=torch.float32)


@dataclass
class Repeatable:
    """A step that the CPU can take again. `under` makes the modes that its program needs."""

    twin: Twin
    program: Program
    start: State
    under: Sequence[Callable[[], AbstractContextManager[Any]]] = ()


def idle_optimizer(_model: nn.Module) -> torch.optim.Optimizer:
    """Return an optimizer with no weights, for a program that takes the gradients itself."""
    return torch.optim.Optimizer([{"params": []}], {})


def copy_for(exact: bool, tensor: Tensor) -> Tensor:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to("cpu", wide if exact and is_inexact else tensor.dtype, copy=True)


def empty(weight: Tensor, exact: bool) -> None:
    weight.grad = None
    weight.data = copy_for(exact, torch.zeros((), dtype=weight.dtype)).expand(weight.shape)
