"""What is kept of a step that is over the budget: its calls, and hardly any of their values.

No twin can replay an outline. It still shows which weights the step uses, and how much each
micro-batch counts.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor

from kit.private.torch import DisableTorchFunction
from kit.replay.choices import BACKWARDS
from kit.replay.loop import tape
from kit.replay.loop.hollowing import hollow
from kit.replay.loop.tape import Constant, Op
from kit.tensors import is_dense

_FEW, _MOST_LABELS = 1 << 10, 1 << 20


def is_dropped(tensor: Tensor) -> bool:
    """Return whether an outline does without this input. It keeps numbers, and labels."""
    most = _FEW if tensor.is_floating_point() else _MOST_LABELS
    return is_dense(tensor) and tensor.numel() > most


def drop_values(events: list[tape.Event]) -> None:
    """Free a tape's tensors, but for the first pass's inputs, which the equivalences take."""
    is_first = True
    for event in events:
        if isinstance(event, tape.Load):
            event.values, event.gradients = {}, {}
        packed = None if is_first else tape.packed_in(event)
        for item in packed.references if packed else ():
            if isinstance(item, Constant) and is_dropped(item.tensor):
                item.tensor = hollow(item.tensor)
        is_first &= getattr(event, "func", None) not in BACKWARDS


class Slopes:
    """The step's scalars and the gradients that reach them, as a `Playback` gives them.

    These are the device's own, so they count only if they have 32 bits.
    """

    def __init__(self) -> None:
        self.scalars: dict[str, float] = {}
        self.slopes: dict[str, dict[int, float]] = defaultdict(dict)
        self.sums: dict[str, tuple[int, int]] = {}
        self.is_exact = True
        self.backward: Op | None = None  # that is under way
        self._scalars: dict[str, Tensor] = {}
        self._slopes: list[tuple[str, Op, Tensor]] = []

    def follow(self, label: str, tensor: Tensor) -> None:
        if not tensor.dim() and (node := tensor.grad_fn):
            self._scalars[label] = tensor.detach().clone()
            node.register_prehook(partial(self._note, label, tensor.output_nr))

    def read(self, events: list[tape.Event]) -> None:
        """Bring them to the host, once the device has finished."""
        places = {id(event): place for place, event in enumerate(events)}
        self.scalars = {label: float(value.real) for label, value in self._scalars.items()}
        for label, backward, slope in self._slopes:
            self.slopes[label][places[id(backward)]] = float(slope.real)
            self.is_exact &= slope.element_size() >= 4
        self.slopes, self._scalars, self._slopes = dict(self.slopes), {}, []

    def _note(self, label: str, number: int, gradients: Any) -> None:
        if self.backward and (gradient := gradients[number]) is not None:
            with DisableTorchFunction():
                self._slopes.append((label, self.backward, gradient.detach().clone()))
