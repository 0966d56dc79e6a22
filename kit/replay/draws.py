"""The functions that draw random numbers, and how a dropout's mask is read and imposed."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from kit.private.torch import DropoutNd, sample_dirichlet, standard_gamma
from kit.replay import compiled
from kit.replay.operation import Operation

# With the number of trailing dimensions that share one draw.
DROPOUTS = {
    F.dropout: 0, torch.dropout: 0, torch.dropout_: 0, F.dropout1d: 1, F.dropout2d: 2,
    F.dropout3d: 3, torch.ops.aten.dropout.default: 0,
}  # fmt: skip
# Kernels that keep their mask to themselves, with the place of their argument `dropout_p`.
EVERY_ATTENTION = [
    SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]  # fmt: skip
FUSED_DROPOUTS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
# A reference takes the device's results as they are. Gamma's gradient is a function of its result.
DRAWS = {
    torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.randint, torch.randint_like,
    torch.randperm, torch.bernoulli, torch.multinomial, torch.normal, torch.poisson, torch.binomial,
    standard_gamma, sample_dirichlet, Tensor.bernoulli, Tensor.multinomial,
    Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_, Tensor.exponential_, Tensor.random_,
    Tensor.cauchy_, Tensor.log_normal_, Tensor.geometric_, nn.init.uniform_, nn.init.normal_,
    nn.init.kaiming_uniform_,
}  # fmt: skip
# A function mode sees each as one call, so their draws are found among the operators inside.
_COMPOSITES = {
    F.gumbel_softmax, F.rrelu, F.rrelu_, torch.rrelu, F.alpha_dropout, torch.alpha_dropout,
    F.feature_alpha_dropout, torch.feature_alpha_dropout, torch.feature_dropout,
    torch.native_dropout, F.fractional_max_pool2d, F.fractional_max_pool2d_with_indices,
    F.fractional_max_pool3d, F.fractional_max_pool3d_with_indices,
}  # fmt: skip
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_aten = torch.ops.aten
_RRELUS = (_aten.rrelu_with_noise.default, _aten.rrelu_with_noise_.default)
_OPERATORS = {func.__name__ for func in DRAWS} | {"native_dropout"}
_SAMPLE = 256


@dataclass(frozen=True)
class Dropout:
    """What one call of a dropout is meant to do."""

    rate: float
    in_place: bool
    shared_dimensions: int = 0

    @staticmethod
    def of_function(call: Operation) -> Dropout | None:
        rate = call.argument(1, "p", 0.5)
        if not (rate and call.argument(2, "training", call.kwargs.get("train", True))):
            return None
        in_place = call.func is torch.dropout_ or bool(call.argument(3, "inplace"))
        # That one takes any input as rows of channels.
        shared = call.input.dim() - 2 if call.func is F.dropout2d else DROPOUTS[call.func]
        return Dropout(float(rate), in_place, shared)

    @staticmethod
    def of_module(module: nn.Module) -> Dropout | None:
        active = type(module) is nn.Dropout and module.training and module.p
        return Dropout(float(module.p), bool(module.inplace)) if active else None  # type: ignore[arg-type]

    @staticmethod
    def of_operator(call: Operation) -> Dropout | None:
        """Return the dropout of an operator that draws a mask, on one device or another."""
        if call.func is _aten.bernoulli_.float:
            return Dropout(1 - call.argument(1, "p", 0.5), False)
        is_fused = call.func is _aten.native_dropout.default and call.args[2] is not False
        return Dropout(call.args[1], False) if is_fused else None

    def apply(self, inputs: Tensor, kept: Tensor) -> Tensor:
        return inputs * kept * (1 / (1 - self.rate) if self.rate < 1 else 0.0)


def draws_inside(call: Operation) -> bool:
    """Return whether the call is made of operators, of which some may draw."""
    if call.func in _RECURRENT:  # its only real number is the rate
        return any(isinstance(value, float) and value for value in call.args)
    if call.func is F.multi_head_attention_forward:  # without the weights, it is one kernel
        return bool(call.kwargs.get("need_weights", True) and without_fused_dropout(call))
    return call.func in _COMPOSITES


def is_drawing_operator(call: Operation) -> bool:
    if call.func in _RRELUS:
        return bool(call.argument(4, "training"))
    return call.func.__name__.partition(".")[0] in _OPERATORS


def drawn_by(call: Operation, result: Any) -> Tensor:
    """Return the tensor that holds the call's random numbers."""
    drawn: Tensor = call.args[1] if call.func in _RRELUS else result
    return drawn[1] if call.func is _aten.native_dropout.default else drawn


def rehearse(call: Operation) -> Any:
    """Run a draw for the form of its result. No generator moves."""
    kwargs = {key: value for key, value in call.kwargs.items() if key != "generator"}
    args = (call.input.clone(), *call.args[1:]) if call.func in _RRELUS else call.args
    with torch.random.fork_rng(devices=[]):
        return call.func(*args, **kwargs)


def impose(call: Operation, rehearsed: Any, noted: Tensor) -> Any:
    """Return the call's result, had it drawn these numbers."""
    (drawn := drawn_by(call, rehearsed)).data.copy_(noted)
    if call.func in _RRELUS:
        return call.input * drawn if call.func is _RRELUS[0] else call.input.mul_(drawn)
    if call.func is _aten.native_dropout.default:
        return Dropout(call.args[1], False).apply(call.input, drawn), drawn
    return rehearsed


class MaskReader:
    """Read the mask from the real kernel's result, and leave that as it would have been.

    A zero says nothing of its mask, and its gradient needs it. So the kernel gets a one there.
    """

    def __init__(self, inputs: Tensor) -> None:
        self._zeros = inputs.detach() == 0
        self.input = inputs + self._zeros.to(inputs.dtype)
        self._before = _sample(self.input)

    def read(self, result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the result for the real input, the mask, and a sample of inputs and results."""
        plain = result.detach()
        sample = torch.stack([self._before.to(plain.dtype), _sample(plain)])
        return result - plain.masked_fill(~self._zeros, 0), plain != 0, sample


def _sample(tensor: Tensor) -> Tensor:
    own: Tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor cannot be flattened
    return own.detach().flatten()[:: own.numel() // _SAMPLE + 1].clone()


def without_fused_dropout(call: Operation) -> Operation | None:
    """Return the call with its dropout off, or None if it has none anyway."""
    place = FUSED_DROPOUTS[call.func]
    if not (call.argument(place, "dropout_p") and call.kwargs.get("training", True)):
        return None
    if place < len(call.args):
        return Operation(call.func, (*call.args[:place], 0.0, *call.args[place + 1 :]), call.kwargs)
    return Operation(call.func, call.args, call.kwargs | {"dropout_p": 0.0})


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each rate above zero, as its module and attribute."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        # Attention, stochastic depth and layer drop keep their rates as plain attributes.
        if ("drop" in name and isinstance(value, float) and value)
        or (name == "p" and isinstance(module, DropoutNd) and value)
    ]


def disable_dropout(model: nn.Module) -> None:
    """Zero every dropout rate, but stay in training mode, which batch norm needs."""
    for module, name in dropout_rates(model):
        setattr(module, name, 0.0)


@contextmanager
def without_hidden_dropout(model: nn.Module, is_compiled: bool = False) -> Iterator[set[str]]:
    """Switch off each dropout whose mask cannot be read, and yield why, as sentences."""
    hidden = {
        rate: "A recurrent layer" if isinstance(part, nn.RNNBase) else "Compiled code"
        for part in model.modules()
        # The CPU's has a plain dropout between its layers.
        if (isinstance(part, nn.RNNBase) and not all(w.is_cpu for w in part.parameters()))
        or compiled.is_wrapper(part)
        or compiled.in_place_call(part)
        or (is_compiled and part is model)
        for rate in dropout_rates(part)
        if rate[0].training
    }
    with ExitStack() as undo:
        for module, name in hidden:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, 0.0)
        yield {f"{what} hides its dropout's mask." for what in hidden.values()}


def host_random_state() -> Any:
    """Return the state of Python's and NumPy's generators, which layer drop may draw from."""
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and numpy.random.get_state()


def seeded_host_random() -> Any:
    """Return a state that is the same in every process."""
    numpy = sys.modules.get("numpy")
    return random.Random(0).getstate(), numpy and numpy.random.RandomState(0).get_state()


def set_host_random_state(state: Any) -> None:
    random.setstate(state[0])
    if state[1]:
        sys.modules["numpy"].random.set_state(state[1])
