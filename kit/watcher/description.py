"""How a watched script trains, in words: what the report shows, warns of, and leaves out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from kit.replay.layout import is_on
from kit.replay.limits import LIMITS
from kit.replay.loop import tape
from kit.replay.loop.by_hand import ByHand
from kit.replay.loop.playback import UNSCALE
from kit.replay.loop.step import LoopStep
from kit.replay.parity import Parity, some
from kit.replay.state import Tensors
from kit.replay.team import Team
from kit.results import Timing
from kit.watcher.shares import backward_passes
from kit.watcher.timing import TimedSteps
from kit.watcher.watched import Watched

_MOST_LISTED = 12


def describe(watched: Watched) -> dict[str, str]:
    updates = [update for step in watched.steps for update in step.updates]
    weights = _weights(watched)
    trained = {name for update in updates for name in update.gradients}
    rates: dict[str, dict[str, None]] = {}
    for update in updates:
        used = (f"{group['lr']:.3g}" for group in update.groups if group.get("lr") is not None)
        rates.setdefault(type(update.optimizer).__name__, {}).update(dict.fromkeys(used))
    clips = {
        f"{'by value, at' if 'value' in name else 'to a norm of'} {limit:g}": None
        for name, limit, in_time in watched.clips
        if in_time
    }
    passes = sorted({len(backward_passes(step)) for step in watched.steps})
    spread = watched.spread
    return ({"ranks": f"{spread.size}, under {spread.strategy}"} if spread else {}) | {
        "models": ", ".join(watched.models.values()) or "none: only tensors",
        "optimizer": "; ".join(
            "none: the weights are updated by hand"
            if name == ByHand.__name__
            else f"{name}, at a rate of {', '.join(used) or 'its own'}"
            for name, used in rates.items()
        ),
        "precision": _precision(watched, weights),
        "micro-batches a step": " or ".join(map(str, passes)),
        "clipping": "; ".join(clips) or "none by torch.nn.utils",
        "trained weights": _count(watched, [weights[name] for name in trained]),
        "frozen weights": _count(watched, [w for w in weights.values() if not w.requires_grad]),
        "in the optimizer, with no gradient": _listed(_starved(watched)),
        "with a gradient, in no optimizer": _listed(watched.unheld),
        "taken on trust": "the data, and what is computed outside a model with no gradient",
    }


def warnings(watched: Watched, parity: Parity) -> Iterator[str]:
    if watched.keeps_changing:
        yield (
            f"The script keeps making new weights. Those after step {watched.steps[-1].number} "
            "were not checked."
        )
    if watched.unstepped:
        yield (
            f"Not checked, as their optimizer took no step in time: {some(watched.unstepped)}. "
            "-p checked_steps chooses other steps."
        )
    if stalled := _stalled_sums(watched, parity):
        yield (
            f"The gradients of {some(stalled)} are up to {max(stalled.values()):.0%} off. torch's "
            "layer norm on the CPU adds them up in 16 bits, and long sums stall. Give those "
            "layers float32 inputs."
        )
    later = [update for step in watched.steps[1:] for update in step.updates]
    if later and all(any(u.optimizer.state.values()) and not u.had_state for u in later):
        yield "The optimizer starts each step with no state. Is it made or cleared inside the loop?"


def caveats(watched: Watched, parity: Parity) -> Iterator[str]:
    target = watched.device.torch_device
    hidden = sorted(parity.hidden_masks)
    hidden += ["Fused attention hides its dropout's mask."] if parity.fused_dropouts else []
    for cause in hidden:
        yield (
            f"{cause} That dropout was off in the watched steps, so the weights differ from an "
            "unwatched run's."
        )
    updates = [update for step in watched.steps for update in step.updates]
    if any(isinstance(update.optimizer, ByHand) for update in updates):
        yield (
            "The weights are updated by hand, so step 1 only shows which they are, and each "
            "operator of an update was judged from the device's own inputs."
        )
    uncopied = (u for u in updates if not (u.problem or isinstance(u.optimizer, ByHand)))
    for cause in sorted({update.obstacle for update in uncopied} - {""})[:1]:
        yield (
            f"{cause} So each operator of an update was judged from the device's own inputs, and "
            "any compiled part of it ran eagerly in the checked steps."
        )
    if any(step.taping.left_fast_path for step in watched.steps):
        yield (
            "Watching takes nn.MultiheadAttention off its fast path, so the weights may differ "
            "from an unwatched run's by rounding."
        )
    if calls := sum((step.taping.uncompared for step in watched.steps), Counter()):
        yield (
            f"Of a model's calls with no gradient, each step's first is compared: {calls.total()} "
            f"more, of {some(calls)}, are not."
        )
    frozen = {name: w for name, w in _weights(watched).items() if not w.requires_grad}
    if away := [name for name, w in frozen.items() if not is_on(w.device, target)]:
        yield f"These frozen weights are not on {target}: {some(away)}."
    if parity.precision != "float32":
        yield f"In {parity.precision}, a whole step shows only gross faults."


def timing(team: Team, timed: TimedSteps, rows: int) -> Timing | None:
    """Return the slowest rank's speed. Peak memory would count the checked steps' copies."""
    if not timed.seconds:
        return None
    seconds, rows_by_rank = zip(*team.gather((timed.seconds, rows), "timing"), strict=True)
    slowest = [max(times) for times in zip(*seconds, strict=False)]
    rows = sum(rows_by_rank) // len(team.peers)  # tensor-parallel ranks share theirs
    return replace(timed, seconds=slowest).summary(rows)


def rows(step: LoopStep) -> int:
    """Return how many rows one rank trains on in the step."""
    return _rows(step) * len(backward_passes(step)) if len(step.updates) == 1 else _rows(step)


def _weights(watched: Watched) -> Tensors:
    held = {n: w for step in watched.steps for u in step.updates for n, w in u.weights.items()}
    return held | {n: w for step in watched.steps for n, w in step.stage.live.weights.items()}


def _stalled_sums(watched: Watched, parity: Parity) -> dict[str, float]:
    """Return the errors of layer norms' gradients that pass only as the CPU's own rounding."""
    modules = watched.steps[-1].stage.live.members
    if parity.precision == "float32" or watched.device.torch_device.type != "cpu":
        return {}
    return {
        error.where: error.error
        for error in parity.deciding("gradients")
        if isinstance(modules.get(error.where.rpartition(".")[0]), torch.nn.LayerNorm)
        if LIMITS[parity.precision].gradients < error.error <= error.limit and not error.truly_zero
    }


def _starved(watched: Watched) -> set[str]:
    updates = [update for step in watched.steps for update in step.updates]
    return {n for u in updates for n in u.weights} - {n for u in updates for n in u.gradients}


def _precision(watched: Watched, weights: Tensors) -> str:
    autocast = {step.precision for step in watched.steps} - {"float32"}
    types = sorted({str(weight.dtype).removeprefix("torch.") for weight in weights.values()})
    scaled = any(
        update.loss_scale != 1 for step in watched.steps for update in step.updates
    ) or any(op.func is UNSCALE for step in watched.steps for op in _ops(step))
    parts = [f"{name} autocast" for name in autocast] + ["a loss scaler"] * scaled
    short = {pair for s in watched.steps for pair in s.taping.seen.shortcuts.products.items()}
    parts += [f"{precision} allowed in {kind}" for kind, precision in sorted(short)]
    return ", ".join([*parts, f"weights in {' and '.join(types)}"])


def _ops(step: LoopStep) -> list[tape.Op]:
    return [event for event in step.writer.events if isinstance(event, tape.Op)]


def _rows(step: LoopStep) -> int:
    calls = [
        op for op in _ops(step) if (op.func is tape.call_module or op.is_compiled) and op.results
    ]
    given = (r for op in calls for r in op.arguments.references if isinstance(r, tape.Constant))
    return next((len(item.tensor) for item in given if item.tensor.dim()), 0)


def _count(watched: Watched, weights: list[torch.Tensor]) -> str:
    values = sum(watched.steps[0].stage.sharding.shape(weight).numel() for weight in weights)
    return f"{len(weights)} tensors, {values:,} values" if weights else "none"


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(sorted(names)[:_MOST_LISTED]) + more or "none"
