"""What a backward pass descends: its loss's terms, and who multiplied them by what."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.replay.loop import tape
from kit.replay.loop.outline import Slopes
from kit.replay.loop.playback import Playback
from kit.replay.loop.tape import Constant, Op
from kit.watcher.probes.sites import Site

COUNT = "num_items_in_batch"
# Those that accumulate on a script's behalf, by package.
LIBRARIES = {
    "transformers": "the Trainer", "accelerate": "accelerate", "deepspeed": "DeepSpeed",
    "lightning": "Lightning", "pytorch_lightning": "Lightning",
}  # fmt: skip
_KEEPS_THE_VALUE = ("to", "float", "double", "type_as", "clone", "contiguous", "neg", "squeeze")
_MOST_TERMS = 64


@dataclass
class Factor:
    value: float
    divides: bool
    site: Site
    is_of_whole: bool  # loss, and not of one of its terms


@dataclass
class Term:
    """A number that the loss adds up."""

    factors: list[Factor]  # the last to be applied comes first
    site: Site
    is_mean: bool = False  # over its micro-batch alone
    # Of a sum: its addends that are not zero, its rows, and what it is divided by at once.
    addends: int = 0
    rows: int = 0
    divisor: float | None = None


@dataclass
class Pass:
    """One backward pass."""

    library: str | None  # that was handed the loss
    factor: float  # the library's own, without a loss scaler's
    terms: list[Term]  # of the loss that it was handed
    site: Site

    @property
    def divisor(self) -> int:
        """The number of micro-batches for which the library scales the loss."""
        return round(1 / self.factor) if self.library and 0 < self.factor < 1 else 1


def pass_of(
    backward: Op, makers: dict[str, Op], playback: Playback | Slopes, unscale: float
) -> Pass:
    reader = _Reader(makers, playback)
    label, library, factor = next(iter(backward.arguments.values), ""), None, unscale
    while (op := makers.get(label)) and op.caller in LIBRARIES:
        scaling = _scaling(op, True)
        if scaling is None or reader.normalizes(op):
            break
        label, factor = op.arguments.values[0], factor * scaling.value
        library = LIBRARIES[op.caller]
    terms = [*islice(reader.terms(label), _MOST_TERMS)]
    return Pass(library, factor, terms, site_of(backward))


def site_of(op: Op) -> Site:
    return Site(*op.line, library=op.caller if op.is_by_library else "")


@dataclass
class _Reader:
    makers: dict[str, Op]
    playback: Playback | Slopes

    def terms(self, label: str) -> Iterator[Term]:
        waiting: list[tuple[str, list[Factor], bool]] = [(label, [], True)]
        while waiting:
            label, factors, is_whole = waiting.pop()
            if not (op := self.makers.get(label)):
                yield Term(factors, Site())
                continue
            values, scaling = op.arguments.values, _scaling(op, is_whole)
            are_scalars = bool(values) and all(value in self.playback.scalars for value in values)
            if scaling and self.normalizes(op):
                addends, rows = self.playback.sums[values[0]]
                yield Term(factors, site_of(op), False, addends, rows, 1 / scaling.value)
            elif scaling and are_scalars:
                waiting.append((values[0], [*factors, scaling], is_whole))
            elif are_scalars and _name(op) in ("add", "sub", "mean", "sum", *_KEEPS_THE_VALUE):
                waiting += [(v, factors, is_whole and len(values) == 1) for v in values]
            elif label in self.playback.sums and (count := _innermost_division(factors)):
                addends, rows = self.playback.sums[label]  # as in `(a_sum + 0.5 * b_sum) / count`
                others = [factor for factor in factors if factor is not count]
                yield Term(others, count.site, False, addends, rows, 1 / count.value)
            else:
                yield Term(factors + self._earlier(op), site_of(op), _is_mean(op))

    def normalizes(self, op: Op) -> bool:
        """Return whether this scaling divides a sum by its count."""
        scaling, is_of_sum = _scaling(op, False), op.arguments.values[0] in self.playback.sums
        return bool(is_of_sum and scaling and scaling.divides and scaling.value)

    def _earlier(self, reduction: Op) -> list[Factor]:
        """Return the factor on each addend, as in `(losses / 4).mean()`."""
        op = self.makers.get(next(iter(reduction.arguments.values), ""))
        scaling = _scaling(op, False) if op and _name(reduction) == "mean" else None
        return [scaling] if scaling else []


def _innermost_division(factors: list[Factor]) -> Factor | None:
    return next((factor for factor in factors[::-1] if factor.divides and factor.value), None)


def _name(op: Op) -> str:
    name: str = getattr(op.func, "__name__", "").strip("_")
    is_variant = name[:1] in ("i", "r") and name[1:] in ("add", "sub", "mul")
    return name[1:] if is_variant else name


def _arguments(op: Op) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return them with None for whatever carries a gradient."""
    found: tuple[tuple[Any, ...], dict[str, Any]] = op.arguments.unpack(
        lambda item: item.tensor if isinstance(item, Constant) else None
    )
    return found


def _scaling(op: Op, is_of_whole: bool) -> Factor | None:
    """Return the number by which it multiplies one tensor, if that is what it does."""
    divides = _name(op) in ("div", "truediv", "itruediv", "idiv", "divide", "true_divide")
    if len(op.arguments.values) != 1 or not (divides or _name(op) in ("mul", "multiply")):
        return None
    args, kwargs = _arguments(op)
    first, number = (*args, *kwargs.values())[:2]
    number = first if number is None and not divides else number
    if number is None or (isinstance(number, Tensor) and number.numel() != 1):
        return None
    value = float(number)
    inverse = 1 / value if value else math.inf
    return Factor(inverse if divides else value, divides, site_of(op), is_of_whole)


def _is_mean(op: Op) -> bool:
    args, kwargs = _arguments(op)
    if op.func is tape.call_module:  # which knows only its micro-batch, unless it is told more
        told = [v for v in (*args, *kwargs.values()) if isinstance(v, Tensor) and not v.dim()]
        sums = any(term.summed for term in op.loss_terms)
        return not (told or sums or kwargs.get(COUNT) is not None)
    function: Callable[..., Any] = op.func
    if getattr(F, _name(op), None) is function and "reduction" in kwargs:
        return kwargs["reduction"] in ("mean", "batchmean")
    return function in (torch.mean, Tensor.mean, torch.nanmean, Tensor.nanmean)
