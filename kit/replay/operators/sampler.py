"""Decides which calls of a step are judged, and which of their values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kit.private.torch import DisableAutocast, tree_leaves
from kit.replay.operators import calls, projections
from kit.replay.operators.bench import unobserved
from kit.replay.operators.calls import NotComparedError
from kit.replay.operators.cuts import Arguments, cuts_of
from kit.replay.operators.kinds import OpKind, kind_of_operator, plain_name
from kit.replay.operators.samples import Sample, counts_within, drawn

_LARGEST = 1 << 23  # values of a sample, or of a call that cannot be cut
_LARGEST_WHOLE = 1 << 24
_TOO_LARGE = "It is too large for the budget, and no part of it can be judged alone."
_ITEMS = 3  # of a call on lists, with different shapes


@dataclass
class Sampler:
    """Have calls judged whole while `allowance` lasts, and sampled from then on.

    Of calls that differ only in their values, the 1st, 4th, 16th and so on are then sampled.
    """

    allowance: float = math.inf  # values
    size: int = 1 << 16  # values of a sample
    seed: int = 0
    turn: int | None = None  # take only this one of equal calls, counted round
    _seen: Counter[Any] = field(default_factory=Counter)
    _before: Counter[Any] = field(default_factory=Counter)  # in the last step

    def next_step(self) -> None:
        self._before, self._seen = self._seen, Counter()
        self.seed += 1
        self.turn = None if self.turn is None else self.turn + 1

    def takes_whole(self, args: Any) -> bool:
        """Spend the allowance on a call, if it covers it. Once one is refused, all are."""
        if 0 < self.allowance < math.inf:
            values = sum(leaf.numel() for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
            self.allowance = self.allowance - values if values <= _LARGEST_WHOLE else 0
        return self.allowance > 0

    def is_due(self, op: Any, args: Any) -> bool:
        """Count a call, and return whether to sample it. Every call comes here, so it is quick."""
        key = op, *map(_form, args)
        count = self._seen[key] = self._seen[key] + 1
        if self.turn is not None:
            return count - 1 == self.turn % self._before.get(key, 1)
        return count & (count - 1) == 0 and count.bit_length() % 2 == 1

    def samples(self, op: Any, arguments: Arguments) -> list[Sample]:
        if calls.is_on_lists(op):
            tensors = calls.first_list(arguments)
            shapes = {tensor.shape: item for item, tensor in enumerate(tensors)}
            items = sorted(shapes.values(), key=lambda item: -tensors[item].numel())
            items = [items[(self.seed * _ITEMS + n) % len(items)] for n in range(_ITEMS) if items]
            small = [i for i in dict.fromkeys(items) if self._of(op, arguments, i, quiet=True)]
            return [s for item in small or items[:1] for s in self._of(op, arguments, item)]
        return self._of(op, arguments)

    def suspects(
        self, op: Any, arguments: Arguments, returned: Any, samples: list[Sample]
    ) -> Iterator[Sample]:
        """Yield further samples, of the places that a projection of the results points at."""
        for sample in samples:
            if (cut := sample.cut) and sample.picks and (cut.linear or cut.separate):
                counts = cut.lengths | {letter: len(p) for letter, p in sample.picks.items()}
                with unobserved(), DisableAutocast():
                    picks = projections.suspects(op, arguments, returned, cut, counts, self.seed)
                yield Sample(cut, sample.picks | picks)

    def _of(
        self, op: Any, arguments: Arguments, item: int | None = None, quiet: bool = False
    ) -> list[Sample]:
        arguments, _ = Sample(item=item).items(arguments)
        if (values := _values(arguments)) <= self.size:
            return [Sample(item=item)]
        is_view = kind_of_operator(op) is OpKind.VIEW or plain_name(op) == "_unsafe_view"
        if is_view or kind_of_operator(op) is OpKind.UNSET:  # which compute nothing
            return []
        found = []
        for cut in cuts_of(op, arguments):
            counts, left = counts_within(cut, arguments, self.size)
            if left <= _LARGEST:
                found.append(Sample(cut, drawn(cut, counts, self.seed), item))
        if not found and values <= 16 * self.size:
            return [Sample(item=item)]
        if not (found or quiet):
            raise NotComparedError(_TOO_LARGE)
        return found


def _values(arguments: Arguments) -> int:
    given = sum(tensor.numel() for _, tensor in calls.named(arguments, Tensor))
    return given + math.prod(calls.asked_shape(arguments) or ())


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape if not value.is_nested else ()
    if isinstance(value, list | tuple):
        return len(value), *map(_form, value[:4])
    return value if isinstance(value, int | str) else type(value)
