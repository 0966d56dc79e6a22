"""Results that only the matching backward operator reads. They are the back end's own affair.

A forward operator may save them in a form of its own, as long as its backward operator is right.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

from torch import Tensor

from kit.replay.operators import numbers
from kit.replay.operators.calls import Call, Operand
from kit.replay.operators.kinds import plain_name
from kit.replay.operators.measures import Reading
from kit.replay.operators.reference import Results

# By a part of both operators' names: what the backward one calls the results after the first.
_SAVED = {
    "batch_norm": ("save_mean", "save_invstd", "reserve"),
    "layer_norm": ("mean", "rstd"),
    "group_norm": ("mean", "rstd"),
    "rms_norm": ("rstd",),
    "nll_loss": ("total_weight",),
    "log_sigmoid": ("buffer",),
    "ctc_loss": ("log_alpha",),
    "embedding_bag": ("offset2bag", "bag_size", "maximum_indices"),
    "weight_norm": ("saved_norms",),
}


@dataclass
class Unusual:
    """What a forward call saved that is not what PyTorch's own would."""

    call: Call
    readings: list[Reading]
    true: dict[str, Tensor]  # by the backward operator's names


def saved_results(call: Call) -> dict[str, str]:
    """Each with the name that it has in the backward operator."""
    name = plain_name(call.op)
    names = next((names for part, names in _SAVED.items() if part in name), ())
    return {} if "backward" in name else {f"result {n}": s for n, s in enumerate(names, 1)}


def saved_inputs(call: Call) -> tuple[str, ...]:
    name = plain_name(call.op)
    return next(
        (names for part, names in _SAVED.items() if part in name and "backward" in name), ()
    )


class Saved:
    def __init__(self) -> None:
        self._unusual: dict[bytes, Unusual] = {}

    def note(self, call: Call, readings: list[Reading], true: Results) -> None:
        values = {s: true[result] for result, s in saved_results(call).items() if result in true}
        self._unusual[_key(call)] = Unusual(call, readings, values)

    def behind(self, call: Call) -> Unusual | None:
        """For a backward call."""
        return self._unusual.get(_key(call)) if self._unusual and saved_inputs(call) else None


def with_true_inputs(call: Call, unusual: Unusual) -> Call:
    true = {name: Operand(value) for name, value in unusual.true.items() if name in call.operands}
    return replace(call, arguments=call.arguments | true)


def _key(call: Call) -> bytes:
    """The two calls are known by the input that they share."""
    shared = next((t for n in ("input", "self") if (t := call.argument(n)) is not None), None)
    return hashlib.sha1(b"" if shared is None else numbers.flat(shared).tobytes()).digest()
