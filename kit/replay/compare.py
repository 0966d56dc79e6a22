"""A recorded step against its references, which run one at a time beside the truth's results."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, cast

import torch

from kit.errors import InputError
from kit.replay import limits, masks
from kit.replay.anchors import is_anchor, is_norms_input
from kit.replay.choices import Following
from kit.replay.limits import Distances, Gradients, Ties, Values
from kit.replay.parity import Parity
from kit.replay.recording import RETURNED_LOSS, Recording, Seen
from kit.replay.state import Tensors
from kit.replay.team import Team
from kit.replay.tracing import Traced
from kit.replay.twin import Arithmetic, Program, Replayed, Twin
from kit.tensors import joined, return_freed_memory

KINDS = ("outputs", "gradients", "buffers")
# A device may keep other sums in fp16 than the CPU does, and so overflow this much sooner.
_OVERFLOW_MARGIN = 4
# Several grids, since the roundings of one may happen to cancel in a small tensor.
_SHIFTS = (1.0, 1.3, 1.7)
_FAINT = 1e-3  # of the largest gradient
_PAST_LUCK = 30  # times its limit: no other grid will explain that

Under = Callable[[], AbstractContextManager[Any]]


class HiddenDrawsError(InputError):
    """The step drew random numbers that no reference can be given."""


class Comparison:
    """Compare a recorded step with its references, and leave the errors in `parity`.

    `recordings` has the step of each rank. The first holds the state and the gradients. `under`
    changes how every reference computes. `traced` keeps each module's inputs and results. With a
    `team`, each rank compares its own step, and their references run side by side.
    """

    def __init__(
        self,
        twin: Twin,
        program: Program,
        recordings: Sequence[Recording],
        under: Sequence[Under] = (),
        traced: bool = False,
        team: Team | None = None,
        is_block: bool = False,
    ) -> None:
        self.is_block = is_block  # a part of a model, whose inputs are rounded already
        self.team = team or Team()
        self.twin = twin
        self.program = program
        self.recordings = recordings
        self.recording = recordings[0]
        self.under = under
        self.traced = traced
        self.limits = limits.LIMITS[twin.precision]
        self.parity = Parity(twin.precision)
        self.traces: dict[Arithmetic, dict[str, Traced]] = {}
        self.truths: dict[str, Values] = {}
        self._compiled = any(recording.seen.compiled for recording in recordings)
        self._noted = [part for r in recordings for part in self.team.of_peers(r.seen.choices)]
        self._gradient_size = 0.0  # on the device
        self._slopes: dict[str, float] = {}
        self._products = "float32"  # the coarsest precision of the step's float32 products
        self._compare()

    def replay(self, arithmetic: Arithmetic, *under: Under, **changes: Any) -> Replayed:
        return_freed_memory()
        settings = {
            "host_random": self.recording.seen.host_random,
            "loss_scale": self.recording.loss_scale,
            "under": [make() for make in (*self.under, *under)],
            "traced": self.traced,
            "shortcuts": self.recording.seen.shortcuts,
            "products": self._products,
        }
        start = self.recording.before
        replayed = self.twin.run(
            self.program, start, lambda: Following(self._noted), arithmetic, **settings | changes
        )
        self.traces.setdefault(arithmetic, replayed.traces)
        return replayed

    def distances(self, replayed: Replayed) -> dict[str, Distances]:
        """Return a reference's distance from the truth, for each kind and tensor."""
        results = _results(replayed)
        return {kind: self.truths[kind].distances(results.pop(kind)) for kind in KINDS}

    def _compare(self) -> None:
        truth, parity = self.replay(Arithmetic.EXACT), self.parity
        followed = cast(Following, truth.choices)
        still_on = [place for place in followed.fused if place not in self.recording.seen.fused]
        if self._compiled and (hidden := followed.missing_draws + still_on):
            raise _hidden(f"Compiled code hides the random numbers of {hidden[0]}.")
        found = self._device_distances(truth)
        working = self.replay(Arithmetic.WORKING)
        self._products = working.products
        self._require_repeatable(working)
        own_slopes = self._slopes_of(working.seen.gradients)
        noise = self.distances(working)
        self._allow_for_fewer_bits(noise)
        ties = Ties({place: f for place, f in followed.branches.items() if not is_anchor(place)})
        noise["ties"] = ties.gaps(cast(Following, working.choices).branches)
        parity.rewritten, linear_dtypes = working.rewritten, working.seen.linear_dtypes
        # Autocast finds nothing to lower in some steps, as in one of embeddings and sums.
        asked = limits.LIMITS[self.twin.precision].dtype
        lowers = asked in working.seen.dtypes or not working.seen.under_autocast
        del working
        self._judge(found, noise, ties)
        for error in parity.gradients if self.is_block else ():
            # A block's largest gradient may be far below the model's, which a zero is held against.
            if error.truly_zero and error.noise < _FAINT:
                error.limit = max(error.limit, self.limits.noise * error.noise)
        for error in parity.gradients if parity.precision != "float32" else ():
            if error.where in self._slopes and error.where in own_slopes:
                slopes = self._slopes[error.where], own_slopes[error.where]
                cast(Gradients, self.truths["gradients"]).sharpen(error, *slopes)
        if self.team.size > 1 and any(self.truths["gradients"].sizes.values()):
            true, own = self.truths["gradients"].sizes.values(), noise["gradients"].values()
            sizes = self._gradient_size, math.hypot(*true), math.hypot(*own)
            parity.gradients.append(limits.size_error(*sizes, self.limits))
        if followed.missing_draws and any(e.share > 1 for e in parity.outputs + parity.gradients):
            raise _hidden(f"The device hides the random numbers of {followed.missing_draws[0]}.")
        self._note_coverage(truth, followed)
        if lowers and any(self._ignores_autocast(r.seen, linear_dtypes) for r in self.recordings):
            parity.full_precision_steps[self.recording.step] = self.twin.precision
        parity.at(self.recording.step)

    def _device_distances(self, truth: Replayed) -> dict[str, Distances]:
        recording, true = self.recording, _results(truth)
        outputs = self._device_outputs(true["outputs"])
        if RETURNED_LOSS in outputs:
            losses = (
                float(outputs[RETURNED_LOSS].mean()),
                float(true["outputs"][RETURNED_LOSS].mean()),
            )
            self.parity.losses[recording.step] = losses
        true["outputs"] = {
            name: t for name, t in true["outputs"].items() if name not in self.parity.unseen_outputs
        }
        gradients, recording.seen.gradients = recording.seen.gradients, {}
        if recording.skipped:
            self.parity.skips[recording.step] = self._doubt_skip(gradients)
            gradients = true["gradients"] = {}
        if self.team.size > 1:
            self._gradient_size = math.hypot(*map(limits.norm, gradients.values()))
        self.truths = {
            kind: (Gradients if kind == "gradients" else Values)(true[kind], self.limits)
            for kind in KINDS
        }
        for name in filter(is_norms_input, true["outputs"]):
            self.truths["outputs"].centre(name)
        self._slopes = self._slopes_of(gradients)
        results = {"outputs": outputs, "gradients": gradients, "buffers": recording.after.buffers}
        return {kind: self.truths[kind].distances(results[kind]) for kind in KINDS}

    def _slopes_of(self, gradients: Tensors) -> dict[str, float]:
        is_short = self.twin.coarsest != "float32" or self.recording.seen.shortcuts.products
        return cast(Gradients, self.truths["gradients"]).slopes(gradients) if is_short else {}

    def _device_outputs(self, truths: Tensors) -> Tensors:
        """Join all ranks' outputs. A mean over one rank's rows is no part of the whole batch's."""
        outputs, of_peers = {}, self.team.of_peers(self.recording.seen.outputs)
        for name, truth in truths.items():
            parts = [recording.seen.outputs.get(name) for recording in self.recordings]
            several = len(parts) > 1
            whole = joined(parts, truth.shape) if several else parts[0]
            if is_anchor(name):
                whole = joined([choices.get(name) for choices in self._noted], truth.shape)
            elif len(of_peers) > 1 and whole is not None and whole.shape != truth.shape:
                whole = joined([shards.get(name) for shards in of_peers], truth.shape)
            if whole is not None and (truth.dim() or not several):
                outputs[name] = whole
            elif several or self._compiled:
                self.parity.unseen_outputs.add(name)
        return outputs

    def _allow_for_fewer_bits(self, noise: dict[str, Distances]) -> None:
        """Take the limits of short products, then of 16-bit weights, while the CPU shows rounding.

        A table that is just read must loosen nothing.
        """
        for allowed in (self._products, self.twin.coarsest):
            if any(e.capped for k in KINDS for e in self.truths[k].errors(noise[k], noise[k], {})):
                self.parity.precision = limits.coarser(self.parity.precision, allowed)
                self.limits = limits.LIMITS[self.parity.precision]
                for truths in self.truths.values():
                    truths.limits = self.limits

    def _judge(self, found: dict[str, Distances], noise: dict[str, Distances], ties: Ties) -> None:
        """Set each tensor's limit. Rounding is simulated only while one fails."""
        rounding: dict[str, dict[str, float]] = {kind: {} for kind in noise}
        level, within = 0.0, math.inf
        for shift in (*_SHIFTS[:: -1 if self.is_block else 1], None):  # 1 would not move those
            errors = [self.truths[k].errors(found[k], noise[k], rounding[k], level) for k in KINDS]
            errors[0] += ties.errors(self.limits, noise["ties"], rounding["ties"])
            doubtful = [e for e in chain(*errors) if 1 < e.share < within]
            if shift is None or not self.team.any(bool(doubtful)):
                break
            try:
                moves = self._moved_by_rounding(shift, ties)
            except Exception:
                # A model may insist that its probabilities add up. The CPU's noise must then do.
                if self.team.size > 1 or any(error.capped for error in doubtful):
                    raise
                break
            for kind, now in moves.items():
                rounding[kind] = {n: max(rounding[kind].get(n, 0), now[n]) for n in now}
            # Not of buffers, which a kernel changes where the simulation does not round them.
            kinds = ("outputs", "gradients")
            both = ((noise[k].get(n, 0), moved) for k in kinds for n, moved in rounding[k].items())
            level, within = limits.noise_level(both, self.limits), _PAST_LUCK
        self.parity.outputs, self.parity.gradients, self.parity.buffers = errors

    def _moved_by_rounding(self, shift: float, ties: Ties) -> dict[str, Distances]:
        rounded = self.replay(Arithmetic.ROUNDED, shift=shift)
        gaps = ties.gaps(cast(Following, rounded.choices).branches)
        return self.distances(rounded) | {"ties": gaps}

    def _doubt_skip(self, gradients: Tensors) -> str:
        if _finite(gradients):
            return "every gradient was finite"
        scale = self.recording.loss_scale * _OVERFLOW_MARGIN * len(self.recordings)
        if _finite(self.replay(Arithmetic.WORKING, loss_scale=scale).seen.gradients):
            return f"nothing overflows on the CPU, even at {_OVERFLOW_MARGIN} times its scale"
        return ""

    def _require_repeatable(self, working: Replayed) -> None:
        """Raise if the step draws numbers of its own, which would drown every comparison."""
        missing = cast(Following, working.choices).missing_draws
        if self.team.any(working.drew_unseen or bool(missing)):
            again = self.replay(Arithmetic.WORKING, seed=1).seen.outputs
            if any(limits.distance(again.get(n), t) > 0 for n, t in working.seen.outputs.items()):
                raise _hidden("The step draws random numbers that no reference can repeat.")

    def _note_coverage(self, truth: Replayed, followed: Following) -> None:
        parity = self.parity
        parity.narrowed, parity.trusted_draws = truth.narrowed, set(followed.draws)
        parity.fused_dropouts, parity.unheld = set(followed.fused), truth.unheld
        hidden = followed.missing_branches if self._compiled else []
        parity.unseen_branches = {place for place in hidden if not is_anchor(place)}
        for rank, recording in enumerate(self.recordings, self.team.rank):
            seen = recording.seen
            parity.masks += [
                masks.summarize(
                    place, recording.step, rank, dropout, seen.choices.get(place),
                    seen.dropout_samples.get(place),
                )
                for place, dropout in followed.dropouts.items()
            ]  # fmt: skip
        parity.output_devices = self.recording.seen.output_devices

    def _ignores_autocast(self, seen: Seen, on_cpu: dict[str, torch.dtype]) -> bool:
        """Return whether the device stayed in float32 where autocast lowers on the CPU.

        `on_cpu` has the types of the linear layers, since 16-bit weights prove nothing.
        """
        asked = limits.LIMITS[self.twin.precision].dtype
        if asked is torch.float32:
            return False
        lowered = [seen.linear_dtypes.get(name) for name in on_cpu if on_cpu[name] is asked]
        if lowered and all(dtype is torch.float32 for dtype in lowered):
            return True
        if self.is_block:  # which may honestly stay in float32
            return False
        # Compiled code shows no types, but 16 bits leave their mark on the gradients.
        errors = [error.error for error in self.parity.gradients if not error.truly_zero]
        unmarked = bool(errors) and statistics.median(errors) < torch.finfo(asked).eps / 20
        return asked not in seen.dtypes and (unmarked or not self._compiled)


def _results(replayed: Replayed) -> dict[str, Tensors]:
    seen, followed = replayed.seen, cast(Following, replayed.choices).branches
    outputs = {place: f.input for place, f in followed.items() if is_anchor(place)} | seen.outputs
    return {"outputs": outputs, "gradients": seen.gradients, "buffers": replayed.buffers}


def _finite(tensors: Tensors) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors.values())


def _hidden(cause: str) -> HiddenDrawsError:
    return HiddenDrawsError(
        cause, "Switch its dropout off, or draw them when the batches are made, and pass them in."
    )
