"""Results that only the matching backward operator reads. They are the back end's own affair.

A forward operator may save them in a form of its own, as long as its backward operator is right.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kit.replay.operators import numbers
from kit.replay.operators.attention import saved_by_forward
from kit.replay.operators.calls import Call, Operand
from kit.replay.operators.kinds import is_attention, plain_name
from kit.replay.operators.measures import Reading
from kit.replay.operators.reference import Results, wide_arguments
from kit.tensors import raw_bytes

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
_SHARED = ("input", "self", "log_probs", "indices", "offsets", "v", "saved_v")
USUAL_EPSILON = 1e-5  # layer norm's backward operator is not told the real one


@dataclass
class Unusual:
    """What a forward call saved that is not what PyTorch's own would."""

    call: Call
    readings: list[Reading]
    true: dict[str, Tensor]  # by the backward operator's names


def saved_results(call: Call) -> dict[str, str]:
    """Return the results that a call saves, each with its name in the backward operator."""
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

    def may_be_unusual(self, call: Call) -> bool:
        """Return whether some forward call of this backward call's kind saved something unusual."""
        kinds = (tuple(saved_results(u.call).values()) for u in self._unusual.values())
        return bool(wanted := saved_inputs(call)) and wanted in kinds

    def behind(self, call: Call) -> Unusual | None:
        """Return what was unusual about the forward call that this backward call belongs to."""
        unusual = self._unusual.get(_key(call)) if self._unusual and saved_inputs(call) else None
        if unusual is None:
            return None
        # Another call may have had the same input, and a kernel trusts what it is handed.
        gave = {s: unusual.call.results.get(r) for r, s in saved_results(unusual.call).items()}
        pairs = [(t, call.argument(s)) for s, t in gave.items() if s in call.operands]
        return unusual if all(t is None or numbers.same_bits(t, u) for t, u in pairs) else None


def with_true_inputs(call: Call, unusual: Unusual) -> Call:
    true = {name: Operand(value) for name, value in unusual.true.items() if name in call.operands}
    return replace(call, arguments=call.arguments | true)


def saved_anew(call: Call) -> Call:
    """Give a backward call with changed inputs what its forward call would save for those.

    Kernels differ in what they read and what they work out again, so only then do they agree.
    Raises RuntimeError where a kernel keeps them in a shape of its own.
    """
    if "backward" not in plain_name(call.op):
        return call
    anew = {}
    for name, value in _would_save(call).items():
        if (old := call.operands.get(name)) and old.before.numel():
            tensor = torch.empty_like(old.before).copy_(value.reshape(old.before.shape))
            anew[name] = Operand(tensor, old.on_device)
    return replace(call, arguments=call.arguments | anew)


def can_save_anew(call: Call) -> bool:
    in_eval = call.argument("train") is False  # batch norm then reads nothing that was saved
    return not saved_inputs(call) or in_eval or bool(_would_save(call))


def _would_save(call: Call) -> dict[str, Tensor]:
    name = plain_name(call.op)
    if is_attention(call.op):
        return saved_by_forward(wide_arguments(call))
    if "softmax" in name and "output" in call.operands:
        output, axis = numbers.widened(call.argument("output")), call.argument("dim")
        logarithms = output if "log_softmax" in name else output.clamp(min=1e-300).log()
        logarithms = logarithms.log_softmax(axis)
        return {"output": logarithms if "log_softmax" in name else logarithms.exp()}
    if "nll_loss" in name:
        labels, weights = call.argument("target"), call.argument("weight")
        counted = labels[labels != call.argument("ignore_index")]
        return {"total_weight": (counted >= 0 if weights is None else weights[counted]).sum()}
    if "group_norm" in name:
        rows = call.argument("input").reshape(call.argument("N") * call.argument("group"), -1)
    elif "layer_norm" in name:
        rows = call.argument("input").flatten(-len(call.argument("normalized_shape")))
    elif "batch_norm" in name and call.argument("train"):
        rows = call.argument("input").transpose(0, 1).flatten(1)
    else:
        return {}
    variance, mean = torch.var_mean(numbers.widened(rows), -1, correction=0)
    statistics = mean, (variance + (call.argument("eps") or USUAL_EPSILON)).rsqrt()
    return dict(zip(saved_inputs(call), statistics, strict=False))


def _key(call: Call) -> bytes:
    """Return a key that a forward and its backward call share: their kind and their inputs."""
    digest = hashlib.sha1(next(part for part in _SAVED if part in plain_name(call.op)).encode())
    for name in _SHARED:
        if name in call.operands:
            digest.update(raw_bytes(numbers.widened(call.argument(name))))
    return digest.digest()
