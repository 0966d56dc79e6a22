"""Evidence for the `known` entries on XLA's batch norm. No limit allows for these faults.

One stores the biased variance. The other takes the variance as the mean of squares less the squared
mean, which lays bare the rounding of their float32 sums; a deep model amplifies that.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kit.private.torch import BatchNorm
from kit.replay.choices import Following
from kit.replay.compare import KINDS, Comparison
from kit.replay.limits import LIMITS, TensorError, Ties, distance
from kit.replay.operators import numbers
from kit.replay.operators.arrays import as_array, as_tensor, running_sums
from kit.replay.operators.calls import Call
from kit.replay.operators.judging import Judge, worst
from kit.replay.operators.measures import Reading
from kit.replay.operators.reference import true_results
from kit.replay.twin import Arithmetic, Replayed
from kit.results import Finding, share_of_limit

BIASED = "biased_variance_error"
ONE_PASS = "one_pass_variance_error"


def add_evidence(comparison: Comparison) -> None:
    """Add each error as a share of what a fault would allow. Up to 1, that fault explains it."""
    parity, modules = comparison.parity, comparison.twin.hollow(exact=True).modules()
    has_norm = any(isinstance(module, BatchNorm) for module in modules)
    if parity.precision != "float32" or not has_norm:
        return
    noise: dict[str, Any] = {kind: {} for kind in KINDS}
    ties: dict[str, float] = {}
    if _fail(parity.outputs + parity.gradients):
        imitation = comparison.replay(Arithmetic.WORKING, _OnePass)
        noise = comparison.distances(imitation)
        if _fail([error for error in parity.outputs if error.where not in noise["outputs"]]):
            ties = _tie_limits(comparison, imitation)
        del imitation
    variances = [error for error in parity.buffers if error.where.endswith("running_var")]
    biased = comparison.replay(Arithmetic.EXACT, _Biased).buffers if _fail(variances) else {}
    for kind in KINDS:
        for error in getattr(parity, kind):
            room = comparison.limits.noise * noise[kind].get(error.where, 0) / error.size
            room = max(error.limit, room, ties.get(error.where, 0))
            error.evidence[ONE_PASS] = share = share_of_limit(Finding("", error.error, room))
            if error.share > 1 >= share:
                error.remark = "a batch norm that takes its variance in one pass is as far off"
            if error.where.endswith("running_var"):
                if error.share > 1:
                    stored = comparison.recording.after.buffers.get(error.where)
                    away = distance(stored, biased[error.where]) / error.size
                    share = share_of_limit(Finding("", away, room))
                    error.remark = "it matches the biased variance instead" if share <= 1 else ""
                error.evidence[BIASED] = share


def operator_evidence(judge: Judge, call: Call, reading: Reading) -> dict[str, float]:
    """Return those shares for one call that fails `operators`."""
    if call.operator != "aten.native_batch_norm" or not call.argument("training"):
        return {}
    name, true, inputs = reading.result, true_results(call), call.argument("input")
    if name == "running_var":
        rows = numbers.widened(inputs).movedim(1, -1).flatten(0, -2)
        excess = call.argument("momentum") * rows.var(0) / len(rows)
        return {BIASED: worst(judge.against(call, {name: true[name] - excess})).share}
    if not name.startswith("result") or call.dtype is not torch.float32:
        return {}
    imitation = _one_pass(inputs, *map(call.argument, ("weight", "bias", "eps")))[int(name[-1])]
    error, room = (distance(result, true[name]) for result in (call.results[name], imitation))
    return {ONE_PASS: share_of_limit(Finding("", error, LIMITS["float32"].noise * room))}


def _tie_limits(comparison: Comparison, imitation: Replayed) -> dict[str, float]:
    """Return how far from a tie a device that errs as `imitation` does may branch otherwise."""
    truth = comparison.replay(Arithmetic.EXACT)
    theirs, truths = (cast(Following, run.choices).branches for run in (imitation, truth))
    ties, noise_alone = Ties(truths), replace(comparison.limits, values=0)
    return {error.where: error.limit for error in ties.errors(noise_alone, ties.gaps(theirs))}


def _fail(errors: list[TensorError]) -> bool:
    return any(error.share > 1 for error in errors)


class _Biased(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is F.batch_norm and kwargs["training"] and args[2] is not None:
            rows = args[0].detach().movedim(1, -1).flatten(0, -2)
            args[2].data.sub_(kwargs["momentum"] * rows.var(0) / len(rows))
        return result


class _OnePass(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        usual = func(*args, **kwargs)  # also moves the running statistics
        if func is not F.batch_norm or not kwargs["training"]:
            return usual
        return _one_pass(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])[0]


def _one_pass(
    inputs: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the result, the mean and the inverse deviation."""
    inputs = inputs.movedim(1, -1)
    rows = inputs.flatten(0, -2)
    mean = _mean_in_order(rows)
    inverse = torch.rsqrt(_mean_in_order(rows.square()) - mean**2 + eps)
    result = (inputs - mean) * inverse
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return result.movedim(-1, 1).contiguous(), mean, inverse


def _mean_in_order(rows: torch.Tensor) -> torch.Tensor:
    """Return the mean with the rounding of a plain running sum, which torch's own sums avoid."""
    mean = rows.mean(0)
    total = as_tensor(running_sums(as_array(rows.detach().T))[:, -1])
    return mean + (total / len(rows) - mean).detach()
