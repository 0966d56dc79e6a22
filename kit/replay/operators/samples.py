"""A part of a large call, gathered on the device. The judge takes it as a call of its own."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kit.replay.operators import calls
from kit.replay.operators.cuts import Arguments, Cut

_FEWEST = 3  # of an axis: both edges, and one more
_LEAST_PRODUCT = 1 << 12  # of a product's results, whose slope then shows 0.1%


@dataclass
class Sample:
    """The indices that are taken of each letter of a cut. With no cut, it is the whole call."""

    cut: Cut | None = None
    picks: dict[str, Tensor] = field(default_factory=dict)
    item: int | None = None  # of a call on lists

    def items(self, arguments: Arguments, returned: Any = None) -> tuple[Arguments, Any]:
        if self.item is None:
            return arguments, returned
        one = slice(self.item, self.item + 1)
        return calls.part(arguments, one), returned[one] if returned else returned

    def arguments(self, arguments: Arguments) -> Arguments:
        if not self.cut:
            return arguments
        counts = self.cut.lengths | {letter: len(picks) for letter, picks in self.picks.items()}
        return changed(arguments, self.take) | self.cut.settings(counts)

    def results(self, outcome: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: t for name, t in outcome.items() if not self.cut or name in self.cut.axes}

    def take(self, name: str, tensor: Tensor) -> Tensor:
        """Gather the picks of an argument or result. Its axes keep their order in memory."""
        if not (self.cut and (found := list(axes_of(self.cut, name, tensor)))):
            return tensor
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
        tensor = tensor.detach().permute(order)
        found = [(axis, letter, group) for axis, letter, group in found if letter in self.picks]
        lengths = self.cut.lengths
        for axis, letter, group in sorted(
            found, key=lambda f: len(self.picks[f[1]]) / lengths[f[1]]
        ):
            picks = self.picks[letter].to(tensor.device)
            if group > 1:
                picks = (
                    picks[:, None] * group + torch.arange(group, device=picks.device)
                ).flatten()
            tensor = tensor.index_select(order.index(axis), picks)
        return tensor.permute([order.index(axis) for axis in range(tensor.dim())])


def axes_of(cut: Cut, name: str, tensor: Tensor) -> Iterator[tuple[int, str, int]]:
    """Yield each axis that has a letter, with the size of its groups."""
    letters = cut.axes.get(name, "")
    for axis, letter in zip(reversed(range(tensor.dim())), reversed(letters), strict=False):
        length, side = cut.lengths.get(letter, 0), tensor.shape[axis]
        if letter.islower() and 1 < length <= side and not side % length:
            yield axis, letter, side // length


def changed(arguments: Arguments, change: Callable[[str, Tensor], Tensor]) -> Arguments:
    def one(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [one(f"{name}[{number}]", item) for number, item in enumerate(value)]
        return change(name, value) if isinstance(value, Tensor) else value

    return {name: one(name, value) for name, value in arguments.items()}


def counts_within(cut: Cut, arguments: Arguments, most: int) -> tuple[dict[str, int], int]:
    """Halve the longest axis until `most` values are left. Return the counts, and the values."""
    tensors = dict(calls.named(arguments, Tensor))
    given = [
        (tensor.numel(), [letter for _, letter, _ in axes_of(cut, name, tensor)])
        for name, tensor in tensors.items()
    ]
    made = {letters for name, letters in cut.axes.items() if name not in tensors}
    counts = dict(cut.lengths)

    def values() -> int:
        share = {letter: counts[letter] / max(n, 1) for letter, n in cut.lengths.items()}
        inputs = sum(size * math.prod(map(share.__getitem__, own)) for size, own in given)
        return int(inputs + max(math.prod(counts.get(c, 1) for c in own) for own in made))

    def is_large() -> bool:
        is_product = cut.linear == "mn" and counts["m"] * counts["n"] <= _LEAST_PRODUCT
        return values() > most * (16 if is_product else 1)

    while is_large() and (free := [c for c in counts if c.islower() and counts[c] > 1]):
        longest = max(free, key=counts.__getitem__)
        if counts[longest] <= _FEWEST and values() <= 16 * most:
            break
        counts[longest] = max(counts[longest] // 2, _FEWEST if counts[longest] > _FEWEST else 1)
    return counts, values()


def drawn(cut: Cut, counts: dict[str, int], seed: int) -> dict[str, Tensor]:
    """Pick both edges and some between. Equal axes get equal picks, forward and backward."""
    picks = {}
    for letter, count in counts.items():
        if count < (length := cut.lengths[letter]):
            dice = random.Random(f"{seed} {length}")
            edges = [0, length - 1] * (count >= _FEWEST)
            inner = range(1, length - 1) if edges else range(length)
            chosen = sorted([*edges, *dice.sample(inner, count - len(edges))])
            picks[letter] = torch.tensor(chosen, device="cpu")
    return picks
