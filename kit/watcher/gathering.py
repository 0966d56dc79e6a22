"""Turns what a watcher saw into evidence, once the loop has stopped."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from kit.errors import AbsentError, UnjudgedError
from kit.replay.budget import Budget
from kit.replay.compiling.account import Compilation
from kit.replay.layout import Place, Placement, count_non_finite
from kit.replay.loop.step import apart
from kit.replay.loop.tape import UnreplayableError
from kit.replay.parity import some
from kit.replay.recording import RETURNED_LOSS
from kit.replay.state import Tensors
from kit.replay.team import TeamError
from kit.replay.twin import Repeatable
from kit.watcher import description
from kit.watcher.blocks.shallow import LAYERS, shallow_step
from kit.watcher.evidence import EQUIVALENCES_OFF, Evidence, Later
from kit.watcher.probes.loaders import NOT_SEEN, Loaders
from kit.watcher.probes.probe import Probe
from kit.watcher.ranks.merging import merged_sentences
from kit.watcher.replays import Replays, cause_of
from kit.watcher.shares import window_of
from kit.watcher.watched import Watched
from kit.watcher.watcher import WRAPPED, Watcher
from kit.wording.text import plural


def gather_evidence(watcher: Watcher) -> Evidence:
    """Replay the checked steps, of which there must be one, and return the evidence.

    Call it on every rank, after the watcher's block.
    """
    watcher.device.synchronize()
    evidence = apart(lambda: _gather(watcher))
    if watcher.surveyor:  # not apart: a back end may live in this thread's dispatch modes
        evidence.add(survey=watcher.finish_survey())
    evidence.add(**probed_parts(watcher))
    return evidence


def probed_parts(watcher: Watcher) -> dict[str, Later]:
    """Return each probe's part. One that raises makes only its own checks an error."""
    for probe in watcher.probes:
        probe.failure = probe.failure or watcher.failure
    return {probe.part: Later(partial(_part_of, probe)) for probe in watcher.probes}


def _part_of(probe: Probe) -> Any:
    if probe.failure:
        raise UnjudgedError(probe.failure)
    try:
        return probe.result()
    except (AbsentError, UnjudgedError):
        raise
    except Exception as error:
        raise UnjudgedError(cause_of(error)) from error


def _gather(watcher: Watcher) -> Evidence:
    watcher.note_unfinished_step()
    watched, last = watcher.watched, watcher.watched.steps[-1]
    # A lazy device compiles a step's graph only in the next, and the first is cut short.
    warmup = 1 if watcher.device.compilations() is None else 3
    evidence = Evidence(
        watcher.device,
        watched.team,
        timed=replace(watcher.timer.steps, warmup=warmup, is_whole_loop=True),
        # Before the replay, which may run code that holds the loop's weights.
        losses=_losses(watcher),
        non_finite=_non_finite(watched),
        placement=placement_of(watched),
        step=EQUIVALENCES_OFF,
    )
    with ExitStack() as listening:
        for probe in watcher.probes:
            listening.enter_context(probe.replaying())
        replays = Replays(watched.steps, watched.team)
    evidence.add(parity=replays.parity)
    evidence.gaps, evidence.phases = replays.problems, watched.phases
    _add_windows(evidence, replays)
    for name in ("gradients", "updates") if watched.unchecked else ():
        evidence.gaps[name].append(
            f"Weights trained only in the script's last step: {some(watched.unchecked)}. "
            "Choose their steps with -p checked_steps."
        )
    if watcher.plan.equivalences:
        evidence.add(step=Later(lambda: _repeatable(watched)))
    if spread := watched.spread:
        own = AbsentError("The loop's own scaling counts, which gradients and accumulation judge.")
        evidence.add(spread=spread, single=own, max_norm=own)
        sums = AbsentError("gradients judges the sums of the loop's own group.")
        evidence.add(rank_sums=spread.rank_sums or sums)
        evidence.seeded_alike = spread.seeded_alike
    evidence.timing = description.timing(watched.team, evidence.timed, description.rows(last))
    _add_compilation(evidence, watcher)
    evidence.observed = description.describe(watched) | {
        "checked steps": ", ".join(str(step.number) for step in watched.steps),
        "timed steps": str(len(evidence.timed.seconds)),
        "epochs": _epochs(watcher),
        "wrapped by the kit": f"{', '.join(WRAPPED)} of torch; each keeps its result",
    }
    warnings = [*description.warnings(watched, replays.parity), *sorted(replays.doubts)[:1]]
    evidence.warnings = merged_sentences([*warnings, *watcher.warnings], watched.team)
    evidence.caveats = [*watcher.caveats, *description.caveats(watched, replays.parity)]
    if watcher.budget:
        _add_coverage(evidence, watcher.budget, watched, replays)
    if replaced := watcher.names.adapted.replaced:
        evidence.caveats.append(
            f"The adapter put modules of its own at {some(replaced)}, and the references run those."
        )
    if watcher.swallowed.is_tracing:
        evidence.caveats.append(
            "A handler around the loop could hide a crash, so Python was traced, which slows its "
            "share of each timed step."
        )
    return evidence


def _add_coverage(evidence: Evidence, budget: Budget, watched: Watched, replays: Replays) -> None:
    """Say what stood for the steps that were over the budget."""
    if budget.was_exceeded and not budget.is_over:
        evidence.caveats.append(
            "It is over the budget, and was replayed whole all the same: no single module could "
            "be recorded, as under compiled code or tensor parallelism."
        )
        return
    if not (outlines := [step for step in watched.steps if step.stage.is_outline]):
        return
    remedy = "-p budget_gb and -p budget_seconds raise it."
    weights, parity = outlines[-1].stage.live.weights, replays.parity
    sizes = {
        n: outlines[-1].stage.sharding.shape(w).numel()
        for n, w in weights.items()
        if w.requires_grad
    }
    compared = sum(sizes.get(name, 0) for name in {error.where for error in parity.gradients})
    evidence.blocks = list(dict.fromkeys(replays.blocks))
    evidence.observed["replayed blocks"] = ", ".join(evidence.blocks) or "none"
    share = compared / (sum(sizes.values()) or 1)
    evidence.caveats.append(
        f"Sampled: {plural(len(evidence.blocks), 'block')} with {share:.0%} of the trained "
        f"weights, parts of each update and operator, and {LAYERS} layers for the "
        f"equivalences. {budget.estimate} {remedy}"
    )
    evidence.warnings += [
        f"{name} was not replayed. {why}" for name, why in replays.lost_blocks.items()
    ]
    why = next(iter(replays.lost_blocks.values()), outlines[0].writer.problem)
    if parity.shared and not why:
        why = (
            f"{budget.estimate} No block can be replayed alone: {some(parity.shared)} also get a "
            f"gradient through values that are taken from inside their block. {remedy}"
        )
    why = why or f"{budget.estimate} No single module fits it, or can be recorded alone. {remedy}"
    for name in ("outputs", "gradients") if not parity.gradients else ():
        evidence.gaps[name].append(why)
    if not (replays.played or evidence.gaps["accumulation"]):
        evidence.add(
            windows=AbsentError("In sampled steps it needs a loss of 32 bits.", applies=True)
        )


def _epochs(watcher: Watcher) -> str:
    seconds = (probe.second_epoch for probe in watcher.probes if isinstance(probe, Loaders))
    second = next(seconds, None)
    return f"The second began at step {second.steps[0]}." if second else NOT_SEEN


def _losses(watcher: Watcher) -> dict[str, float]:
    by_step = watcher.losses.by_step()
    for step in watcher.watched.steps:
        for name, loss in step.taping.seen.outputs.items():
            if name.startswith(RETURNED_LOSS) and not loss.isfinite().all():
                by_step[step.number] = float(loss.sum())
    losses = {f"loss at step {number}": by_step[number] for number in sorted(by_step)}
    if hopeless := watcher.skipped.hopeless_step:
        losses[f"gradients of step {hopeless}, which the loss scaler skips at any scale"] = math.nan
    return losses


def _non_finite(watched: Watched) -> dict[str, int]:
    tensors: Tensors = {}
    first: Tensors = {}
    for step in watched.steps:
        live = step.stage.live
        weights = live.weights | {n: w for u in step.updates for n, w in u.weights.items()}
        tensors |= {name: step.stage.sharding.local(weight) for name, weight in weights.items()}
        first = step.stage.before.buffers | first
        tensors |= {name: buffer for name, buffer in live.named_buffers() if name in first}
    return count_non_finite(tensors, first)


def placement_of(watched: Watched) -> Placement:
    """Place the trained weights. A frozen model may stay on the host, as a teacher does."""
    names = {id(w): name for step in watched.steps for name, w in step.stage.live.weights.items()}
    weights: Tensors = {}
    for step in watched.steps:
        trained = {n: u.weights[n] for u in step.updates for n in u.gradients}
        weights |= trained or step.stage.live.weights
    after = {name: Place(w.device, w.dtype, True, name) for name, w in weights.items()}
    before = dict(after)
    for tied in watched.moves.untied():
        first, *others = [name for key, name in names.items() if key in map(id, tied)] or [""]
        for name in others:
            after[name] = Place(watched.device.torch_device, tied[0].dtype, True, name)
            before[name] = replace(after[name], tied_to=first)
    damaged = {names[id(weight)] for weight in watched.moves.damaged if id(weight) in names}
    prepared = watched.moves.prepared
    for name, was in prepared.before.items():
        # Only what the adapter got wrong: the loop may go on to move, tie or freeze weights.
        now = prepared.after.get(name)
        if now and now != replace(was, device=now.device):
            before[name], after[name] = was, now
    return Placement(before, after, damaged=damaged | prepared.damaged)


def _add_windows(evidence: Evidence, replays: Replays) -> None:
    evidence.add(windows=[])
    try:
        evidence.add(windows=[window_of(*pair) for pair in replays.played if pair[0].updates])
    except (UnreplayableError, TeamError) as error:
        evidence.gaps["accumulation"].append(str(error))


def _add_compilation(evidence: Evidence, watcher: Watcher) -> None:
    account, steps = watcher.compiler.account, watcher.watched.steps
    checked = {step.number: account.steps[step.number] for step in steps}
    timed = {number: account.steps[number] for number in evidence.timed.numbers}
    found = Compilation(account, checked, timed)
    if not any(tally.calls or tally.executions for tally in checked.values()):
        trained = {w for step in steps for u in step.updates for w in u.weights.values()}
        idle = (m for m in watcher.compiler.uncalled if not trained.isdisjoint(m.parameters()))
        found.bypassed = sorted({type(module).__name__ for module in idle})
    if evidence.team.any(bool(account.backends or found.bypassed)):
        evidence.add(compilation=found)
        if evidence.timing:  # most of it came before the timed steps
            evidence.timing.compile_seconds = watcher.timer.counters()[1]


def _repeatable(watched: Watched) -> Repeatable:
    step = watched.steps[-1]
    playback = step.playback()
    if step.stage.is_outline:
        return shallow_step(step)
    return Repeatable(step.twin(), playback, step.stage.before, [playback.redirection])
