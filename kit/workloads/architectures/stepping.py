"""A tiny model's step: whether the device runs it, and then the step against float64."""

from __future__ import annotations

import copy
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from kit import checks
from kit.checks.equivalences import ways
from kit.checks.equivalences.pairs import GRADIENT, Way, WayPair
from kit.checks.equivalences.verdict import Failure
from kit.checks.judge import judge, switched_off, unjudged
from kit.checks.replay.parity import KINDS, failing_checks
from kit.devices import Device
from kit.devices.cpu import Cpu
from kit.errors import headline
from kit.results import Check, Finding, Status
from kit.watcher.recipe.recipe import Recipe
from kit.workloads.models.tiny import Specimen
from kit.workloads.recipe.experiment import Experiment
from kit.workloads.sweep.messages import RUNS, STEP_CHECKS, SweepRequest
from kit.workloads.sweep.rows import Raising, counting_fallbacks

_LEARNING_RATE = 10.0  # for one step only, so that small gradients still move their weights


class Step:
    def __init__(self, specimen: Specimen, device: Device, order: SweepRequest) -> None:
        self.specimen, self.device, self.order = specimen, device, order
        self.recipe = Recipe(
            partial(_settled, specimen),
            lambda model: torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE),
            self._train_step,
            order.precision,
            order.seed,
        )
        self.fallbacks: Counter[str] = Counter()
        self.blocked_by: set[str] = set()
        self.operator_script: dict[str, bytes] | None = None

    def checks(self) -> Iterator[Check]:
        yield (runs := self._runs())
        if runs.status is not Status.PASSED:
            return
        experiment = self._experiment(self.device)
        yield from self._unless_it_raises(_replay, experiment, STEP_CHECKS[1:5])
        fails = experiment.is_gathered("parity") and failing_checks(experiment.parity)
        if not (self.order.operators or (fails and self.order.operators is None)):
            yield switched_off("operators", "It runs after a failure, or with -p operators=true.")
            return
        yield from self._unless_it_raises(
            lambda e: checks.run(e, "operators"), experiment, ["operators"]
        )
        if not experiment.is_gathered("survey"):
            return
        survey = experiment.survey
        self.blocked_by |= {fault.operator for fault in survey.faults.values()}
        shown = (s.files for s in survey.reproducers.values() if not isinstance(s, str))
        self.operator_script = next(shown, None)

    def failure(self, check: Check) -> Failure | None:
        """Return the failure in the form from which a reproducer is written."""
        place = check.where.rpartition(", ")[2]
        tensors = {RUNS: "", "outputs": "loss", "gradients": GRADIENT + place, "buffers": place}
        raised = check.name != RUNS and any(finding.exception for finding in check.findings)
        if raised or check.name not in tensors or self.order.precision != "float32":
            return None
        way = Way(ways.stepped, {"inputs": self.specimen.batch})
        return Failure(WayPair(check.name, "", way, way), tensors[check.name], check.limit or 0)

    def _experiment(self, device: Device) -> Experiment:
        batch = [self.specimen.batch]
        return Experiment(self.recipe, device, batch, batch, checked_steps=1)

    def _unless_it_raises(
        self, measure: Callable[[Experiment], list[Check]], own: Experiment, names: Sequence[str]
    ) -> list[Check]:
        """Return the checks. If they run on the CPU, an exception is the device's fault."""
        try:
            return measure(own)
        except Exception as error:
            traceback.print_exception(error)
            problem = headline(error)
        try:
            measure(self._experiment(Cpu()))
        except Exception:
            return [unjudged(name, f"The kit cannot replay its step: {problem}") for name in names]
        detail = f"It runs on the CPU, and on the device it raises {problem}"
        return [
            judge(name, [Finding("a step", exception=problem, detail=detail)], "") for name in names
        ]

    def _train_step(self, model: Any, batch: Any, optimizer: Any, device: Any) -> torch.Tensor:
        with device.autocast(self.order.precision):
            result = model(**batch)
            loss: torch.Tensor = (
                result.sample.float().square().mean() if "sample" in result else result.loss.mean()
            )
        device.backward(loss)
        device.step(optimizer)
        return loss

    def _take(self) -> None:
        device = self.device
        model = device.prepare_model(self.recipe.new_model())
        batch, optimizer = (
            device.prepare_batch(self.specimen.batch),
            self.recipe.make_optimizer(model),
        )
        self._train_step(model, batch, optimizer, device).detach().cpu()
        device.synchronize()

    def _runs(self) -> Check:
        try:
            with counting_fallbacks(self.device, self.fallbacks):
                self._take()
        except Exception as error:
            with suppress(Exception), Raising(self.blocked_by):
                self._take()
            return judge(RUNS, [Finding("a step", exception=headline(error))], "")
        detail = f"The device takes a step. {self.specimen.caveat}".strip()
        return Check(RUNS, Status.PASSED, detail=detail)


def _replay(experiment: Experiment) -> list[Check]:
    return checks.run(experiment, *KINDS)


def _settled(specimen: Specimen) -> Any:
    """Return a copy of its model. BigBird makes new layers in its first call, with new draws."""
    model = copy.deepcopy(specimen.model)
    if hasattr(getattr(model, "base_model", None), "set_attention_type"):
        model(**specimen.batch)
    return model
