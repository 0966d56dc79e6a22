"""How much each micro-batch counted in a step, read from its tape and the gradients on it."""

from __future__ import annotations

import gc
import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from kit.private.torch import foreach_zero_
from kit.replay.choices import BACKWARDS
from kit.replay.limits import TensorError
from kit.replay.loop import operations, tape
from kit.replay.loop.outline import Slopes
from kit.replay.loop.playback import UNSCALE, Playback
from kit.replay.loop.reach import is_compiled_call
from kit.replay.loop.step import LoopStep
from kit.replay.loop.tape import Constant, Op, UnreplayableError
from kit.watcher.scalings import COUNT, LIBRARIES, Pass, pass_of

_LABELS = ("labels", "label", "targets", "target", "start_positions")
_MEAN_LOSSES = (
    F.cross_entropy, F.nll_loss, F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits,
)  # fmt: skip


@dataclass
class MicroBatch:
    """One call of a model with labels. Each share is a factor on its mean loss."""

    backward: int  # the place of its pass on the tape
    labels: int
    unshifted: int  # with the first of each row, which a causal model never predicts
    share: float
    library_share: float  # without what the script's own code did to the loss
    library: str | None  # that scaled it
    is_alone: bool  # the script added nothing to the model's loss
    is_causal: bool  # a decoder of transformers, for which the Trainer promises to count labels
    rank: int = 0


@dataclass
class Movement:
    """How a step moved the weights, where its shares were read from that and from no tape."""

    extra_steps: int = 0  # that the optimizer took, beside the `due_steps` of the whole run
    due_steps: int = 0
    errors: list[TensorError] = field(default_factory=list)  # of the update, from the shares' own
    scale: float | None = None  # of the update, over that of one batch
    residual: float | None = None  # its relative error after that scale
    one_batch_scale: float | None = None  # if one batch is wrong, and the shares are relative to it


@dataclass
class Window:
    """The micro-batches of one step, on all ranks."""

    step: int
    batches: list[MicroBatch]  # the calls that got labels and returned a loss
    own_shares: list[float]  # of a mean loss that the loop computes itself
    later: float  # the loop's own factor on the gradients, after the last backward pass
    ranks: int
    sums_gradients: bool  # over the ranks, by the loop's own all-reduce
    is_by_trainer: bool
    counts_over_ranks: bool  # the Trainer is told to, and otherwise weighs them alike
    is_compiled: bool  # a compiled function may hide the loss
    movement: Movement | None = None
    passes: list[Pass] = field(default_factory=list)  # this rank's that reached the update
    wiped: int = 0  # earlier ones, whose gradients were cleared before it


def window_of(step: LoopStep, playback: Playback | Slopes) -> Window:
    """Read a replayed step's shares. Call it on every rank."""
    ranks, ops, kept = step.stage.sharding.team.size, dict(_ops(step)), backward_passes(step)
    makers, unscale = _makers(ops), _unscale(step)
    return Window(
        step.number,
        _micro_batches(step, playback),
        _own_losses(step, playback),
        _later_factor(step),
        ranks,
        step.writer.sums_gradients,
        _is_by_trainer(step),
        ranks > 1 and _trainer_counts_over_ranks(),
        any(is_compiled_call(op.func) for op in ops.values()),
        passes=[pass_of(ops[place], makers, playback, unscale) for place in kept],
        wiped=sum(op.func in BACKWARDS for op in ops.values()) - len(kept),
    )


def backward_passes(step: LoopStep) -> list[int]:
    """Return the places of those whose gradients reached the step's first update."""
    places: list[int] = []
    cleared, wanted = 0.0, len(step.updates[0].gradients) if step.updates else 0
    for place, op in _ops(step):
        if op.func in BACKWARDS:
            places, cleared = [place] if cleared and cleared >= wanted else [*places, place], 0
        else:
            cleared += clears(op)
    return places


def clears(op: Op) -> float:
    """Return how many gradients it wipes out or replaces."""
    if op.func in (foreach_zero_, tape.drop_gradients):
        return math.inf
    is_set = operations.attribute(op.func) == "grad" and op.func.__name__ == "__set__"
    return op.func is Tensor.zero_ or is_set


def _is_by_trainer(step: LoopStep) -> bool:
    return "transformers.trainer" in step.writer.drivers


def _trainer_counts_over_ranks() -> bool:
    kind = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", ())
    made = [found for found in gc.get_objects() if issubclass(type(found), kind)]
    return all(getattr(arguments, "average_tokens_across_devices", False) for arguments in made)


def _rank_share(step: LoopStep) -> float:
    """Return the factor on each rank's gradient. Tensor-parallel peers count as one rank."""
    team = step.stage.sharding.team
    return 1 if step.writer.sums_gradients else len(team.peers) / team.size


def _micro_batches(step: LoopStep, playback: Playback | Slopes) -> list[MicroBatch]:
    team, factor = step.stage.sharding.team, _rank_share(step)
    with team.together():
        own = _own_micro_batches(step, playback)
    return [
        replace(b, share=b.share * factor, library_share=b.library_share * factor, rank=rank)
        for rank, batches in enumerate(
            team.gather(own if team.rank == team.peers[0] else [], "micro-batches")
        )
        for b in batches
    ]


def _own_micro_batches(step: LoopStep, playback: Playback | Slopes) -> list[MicroBatch]:
    ops, passes = dict(_ops(step)), backward_passes(step)
    makers, unscale = _makers(ops), _unscale(step)
    found = []
    for op in (op for op in ops.values() if op.func is tape.call_module):
        model, given = _bound(step, op)
        returned = [op.results.get("loss", ""), *op.results.values()]
        loss = next((label for label in returned if label in playback.slopes), "")
        slopes = {p: slope for p, slope in playback.slopes.get(loss, {}).items() if p in passes}
        targets = next((given[n] for n in _LABELS if isinstance(given.get(n), Tensor)), None)
        if targets is None or not slopes:
            continue
        place = max(slopes)
        handed, library = _handed_to_library(ops[place], makers)
        slope = sum(slopes.values())
        scaling = playback.slopes.get(handed, {}).get(place, slope)
        if math.isclose(scaling * unscale, 1, rel_tol=1e-6):
            library = None
        labels = _count_labels(op, targets)
        of_mean = _times_the_mean(op, given, labels, playback, slope) * unscale
        config = getattr(model, "config", None)
        found.append(
            MicroBatch(
                place,
                labels,
                int((targets != -100).sum()),
                slope * of_mean,
                scaling * of_mean,
                LIBRARIES["transformers"] if _is_by_trainer(step) else library,
                math.isclose(
                    playback.scalars.get(handed, math.nan) * scaling,
                    playback.scalars[loss] * slope,
                    rel_tol=1e-6,
                ),
                getattr(config, "is_encoder_decoder", False) is False
                and getattr(model, "can_generate", bool)(),
            )
        )
    return found


def _own_losses(step: LoopStep, playback: Playback | Slopes) -> list[float]:
    """Return the shares of a mean loss that the loop computes itself, if each pass has just one."""
    passes, shares = backward_passes(step), []
    for _, op in _ops(step):
        if op.func in _MEAN_LOSSES and _arguments(step, op)[1].get("reduction") == "mean":
            slopes = playback.slopes.get(op.results.get("", ""), {})
            shares += [(place, slope) for place, slope in slopes.items() if place in passes]
    is_one_each = [place for place, _ in shares] == passes and len(step.updates) == 1
    return [slope * _unscale(step) for _, slope in shares] if is_one_each else []


def _later_factor(step: LoopStep) -> float:
    last = max(backward_passes(step), default=0)
    for place, op in _ops(step):
        name = getattr(op.func, "__name__", "")
        if place > last and ("mul" in name or "div" in name):
            with suppress(TypeError, ValueError, RuntimeError, IndexError, ZeroDivisionError):
                return float(_arguments(step, op)[0][1]) ** (1 if "mul" in name else -1)
    return 1


def _unscale(step: LoopStep) -> float:
    """Return what takes a loss scaler's factor out again."""
    factors = [_arguments(step, op)[0][2] for _, op in _ops(step) if op.func is UNSCALE]
    return float(factors[-1]) if factors else 1 / step.updates[0].loss_scale


def _ops(step: LoopStep) -> Iterator[tuple[int, Op]]:
    for place, event in enumerate(step.writer.events):
        if isinstance(event, tape.Handover):
            return
        if isinstance(event, Op):
            yield place, event


def _makers(ops: dict[int, Op]) -> dict[str, Op]:
    return {label: op for op in ops.values() for label in op.results.values()}


def _arguments(step: LoopStep, op: Op) -> tuple[tuple[Any, ...], dict[str, Any]]:
    members = step.stage.hollow.members
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = op.arguments.unpack(
        lambda item: item.tensor if isinstance(item, Constant) else members.get(item.name)
    )
    return arguments


def _bound(step: LoopStep, op: Op) -> tuple[Any, dict[str, Any]]:
    (model, *args), kwargs = _arguments(step, op)
    if schema := getattr(model.forward, "schema", None):  # TorchScript has no signature
        names = [argument.name for argument in schema.arguments[1:]]
    else:
        names = list(inspect.signature(model.forward).parameters)
    return model, dict(zip(names, args, strict=False)) | kwargs


def _handed_to_library(backward: Op, makers: dict[str, Op]) -> tuple[str, str | None]:
    """Return the loss as the script's own code left it, and the library that took it from there."""
    label, library = next(iter(backward.arguments.values), ""), None
    while (op := makers.get(label)) and op.caller in LIBRARIES and op.func is not tape.call_module:
        if len(op.arguments.values) != 1:
            break
        label, library = op.arguments.values[0], library or LIBRARIES[op.caller]
    return label, library


def _count_labels(op: Op, labels: Tensor) -> int:
    """Count them as the model's own loss does, after any shift."""
    counts = [int(term.targets) for term in op.loss_terms]
    if not counts:
        return len(labels) if labels.dim() else 1
    return sum(counts) if op.loss_terms[0].summed else counts[0]


def _times_the_mean(
    op: Op, given: dict[str, Any], labels: int, playback: Playback | Slopes, slope: float
) -> float:
    """Return its loss over its mean loss. Given the step's count, it returns only a part."""
    terms, count = op.loss_terms, given.get(COUNT)
    is_summed = bool(terms) and terms[0].summed
    is_read = COUNT in op.read if isinstance(count, Tensor) else is_summed
    if count is None or not is_read or not slope:
        return 1
    if not terms or terms[0].label not in playback.slopes:
        raise UnreplayableError(f"The model uses {COUNT} in a loss that the kit cannot read.")
    inner = sum(playback.slopes[terms[0].label].values()) / slope
    return inner * labels if is_summed else inner
