"""A recipe, a device and data, as evidence that is gathered when a check first needs it."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from functools import cached_property, partial
from typing import Any

import torch

from kit.checks.display import Table, timing_table
from kit.checks.locating.traced import trace_step
from kit.checks.replay.operators import OFF, is_wanted, step_to_survey
from kit.devices import Device
from kit.errors import AbsentError, InputError
from kit.records import write_record
from kit.replay import state
from kit.replay.compiling.account import Compilation
from kit.replay.derivatives.verdict import Verdict
from kit.replay.layout import Placement, count_non_finite, read_layout
from kit.replay.operators.sampler import Sampler
from kit.replay.operators.survey import Survey
from kit.replay.parity import Parity
from kit.replay.twin import Repeatable
from kit.results import COMPILE_CHECKS
from kit.watcher.evidence import EQUIVALENCES_OFF, Evidence, Later
from kit.watcher.probes.shipped import PROBES
from kit.watcher.recipe.evaluation import mean_loss
from kit.watcher.recipe.observed import measure_parity
from kit.watcher.recipe.probing import probe_recipe
from kit.watcher.recipe.recipe import Recipe
from kit.watcher.recipe.sampled import sample_recipe
from kit.watcher.recipe.saving import reload
from kit.watcher.recipe.surveying import survey_recipe
from kit.watcher.recipe.training import Training, train
from kit.workloads.recipe.compiling import CompiledPasses
from kit.workloads.recipe.pinned import compare_with_pinned, save_first_step

_SAMPLED_STEPS = 3


class Experiment(Evidence):
    """Train a recipe on a device, once for each pass that a check needs.

        experiment = Experiment(recipe, open_device("cpu"), batches, held_out)
        experiment.train()
        assert checks.gradients(experiment)

    `batches` has one batch a step, on the CPU. `parity_recipe` is a shallower model, where float64
    cannot hold the whole one. Steps and operators are then sampled on the whole model, and other
    comparisons use the shallower. `operators` says whether that check runs; None leaves it to the
    device. `equivalences` says whether those run. `compile` trains under torch.compile, with the
    adapter's back end.
    """

    training: Training  # the unobserved pass

    def __init__(
        self,
        recipe: Recipe,
        device: Device,
        batches: Iterable[Any],
        held_out: Iterable[Any],
        *,
        checked_steps: int = 6,
        parity_recipe: Recipe | None = None,
        operators: bool | None = True,
        equivalences: bool = True,
        compile: bool = False,
    ) -> None:
        super().__init__(device)
        self.recipe, self.parity_recipe = recipe, parity_recipe or recipe
        self.batches, self.held_out = list(batches), list(held_out)
        self.checked_steps = checked_steps
        if not (self.batches and self.held_out and checked_steps > 0):
            raise InputError(
                "An experiment needs a training batch, a held-out batch and a checked step.",
                f"It got {len(self.batches)}, {len(self.held_out)} and {checked_steps}.",
            )
        compared = self.parity_recipe, device, self.batches
        self._passes = CompiledPasses(recipe, *compared, checked_steps) if compile else None
        self.compile_checks = COMPILE_CHECKS if compile else ()
        self.add(
            training=Later(self._train),
            parity=Later(partial(measure_parity, *compared, checked_steps)),
            survey=Later(partial(self._survey, operators)),
            step=Later(self._first_step) if equivalences else EQUIVALENCES_OFF,
            timed=Later(lambda: self.training.steps.timed),
            losses=Later(self._losses),
            non_finite=Later(self._non_finite),
            placement=Later(self._placement),
            evaluated=Later(lambda: self.training.held_out),
            reloaded=Later(lambda: reload(recipe, self.training, self.parity_recipe is recipe)),
            upgrade=Later(partial(compare_with_pinned, *compared[:2], lambda: self.parity)),
            trace=partial(trace_step, *compared),
        )
        self.add(**{probe.part: Later(partial(self._probed, probe.part)) for probe in PROBES})
        if passes := self._passes:
            self.add(parity=Later(passes.measure_parity), rerun=passes.rerun)
            self.add(derivatives=Later(partial(self._derivatives, passes)))
            self.add(compilation=Later(partial(self._compilation, passes)))
        measure = getattr(device, "measure_pieces", None)
        if parity_recipe and not (compile or measure):  # which hide single modules
            self.add(parity=Later(self._sampled))
        elif parity_recipe:
            _require_model(parity_recipe)
        if measure:
            one = AbsentError("Under SPMD one process drives all devices, so there are no ranks.")
            self.add(pieces=Later(partial(measure, recipe, self.batches[0])))
            self.add(spread=one, single=one, max_norm=one, rank_sums=one)
            self.add(
                step=AbsentError("Its rows need not split across a mesh. Run it on one device.")
            )

    def train(self) -> Table:
        """Run the unobserved pass now, and show its speed and memory."""
        return timing_table(self.training.timing)

    def save_pinned(self, path: str) -> None:
        """Save the reference that `matches-pinned` compares with. The runner calls it."""
        compared = self.parity_recipe, self.device, self.batches
        save_first_step(
            *compared, self.parity if self._passes else measure_parity(*compared, 1), path
        )

    def warn(self, sentence: str) -> None:
        super().warn(sentence)
        write_record("warning", sentence)

    def _train(self) -> Training:
        if self._passes:
            training = self._passes.train(self.held_out)
        else:
            training = train(self.recipe, self.device, self.batches, self.held_out)
        write_record("timing", training.timing)
        return training

    def _survey(self, asked: bool | None) -> Survey:
        if not is_wanted(asked, self.device, lambda: self.parity):
            raise copy(OFF)
        step = step_to_survey(self.parity if self.is_gathered("parity") else None)
        sampler = None if self.parity_recipe is self.recipe else Sampler(0)
        return survey_recipe(self.recipe, self.device, self.batches, step, sampler=sampler)

    def _sampled(self) -> Parity:
        steps = min(self.checked_steps, _SAMPLED_STEPS)
        found = sample_recipe(self.recipe, self.device, self.batches, steps)
        self.blocks = found.blocks
        self.gaps |= {name: gaps for name, gaps in found.gaps.items() if name != "accumulation"}
        if found.blocks is not None:
            write_record("observed", {"replayed blocks": found.observed["replayed blocks"]})
        return found.parity

    @cached_property
    def _probes(self) -> dict[str, Later]:
        return probe_recipe(self.parity_recipe, self.batches)

    def _probed(self, part: str) -> Any:
        return self._probes[part].gather()

    def _derivatives(self, passes: CompiledPasses) -> list[Verdict]:
        self.gather("training")
        return [*self._probed("derivatives"), *passes.graphs.verdicts()]

    def _first_step(self) -> Repeatable:
        recipe = self.parity_recipe
        start = state.host_state(recipe.initial_model)
        return Repeatable(recipe.twin(), recipe.program(self.batches[:1]), start)

    def _losses(self) -> dict[str, float]:
        training = self.training
        losses = {f"loss at step {n}": loss for n, loss in enumerate(training.steps.losses, 1)}
        losses |= {f"eager loss at step {n}": v for n, v in enumerate(training.eager_losses, 1)}
        losses["held-out loss"] = mean_loss(training.held_out.after)
        losses["held-out loss before training"] = mean_loss(training.held_out.before)
        return losses

    def _non_finite(self) -> dict[str, int]:
        final, first = self.training.final, state.buffers(self.recipe.initial_model)
        return count_non_finite(final.weights | final.buffers, first)

    def _placement(self) -> Placement:
        initial, final = self.recipe.initial_model, self.training.final.weights
        frozen = {name: w for name, w in state.weights(initial).items() if not w.requires_grad}
        return Placement(
            read_layout(initial),
            self.training.layout,
            thawed={
                name for name, weight in frozen.items() if not torch.equal(final[name], weight)
            },
            outputs=self.parity.output_devices,
            by_adapter=True,
        )

    def _compilation(self, passes: CompiledPasses) -> Compilation:
        self.gather("training")
        self.gather("parity")
        return passes.compilation()


def _require_model(recipe: Recipe) -> None:
    try:
        _ = recipe.initial_model
    except AbsentError as absent:
        raise InputError(str(absent), "Use a smaller batch_size, or a larger machine.") from None
