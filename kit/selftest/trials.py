"""Plant each change in turn, run the checks, and score them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from kit import checks
from kit.checks.display import Table
from kit.checks.judge import count_problems, judge
from kit.checks.locating.locate import locate
from kit.devices import Device
from kit.records import write_record
from kit.results import Check, Finding
from kit.selftest import compiling, dropout, kernels, operators, settings, steps
from kit.selftest.kernels import KernelChange
from kit.selftest.planted import Mutant, Planted, Setting
from kit.selftest.scoring import Failures, Planting, score, trial_table
from kit.selftest.subject import make_experiment
from kit.selftest.ways import RECIPE, WATCH, WAYS
from kit.watcher.recipe.surveying import survey_recipe
from kit.workloads.recipe.experiment import Experiment

_KINDS = (operators, dropout, steps, settings, compiling)
FAULTS: list[Mutant] = [change for kind in _KINDS for change in kind.FAULTS]
HARMLESS: list[Mutant] = [change for kind in _KINDS for change in kind.HARMLESS]
# Largest first. The kit promises to catch 0.1% in float32, and 3% in bf16.
_GRADIENT_ERRORS = (0.5, 0.1, 0.03, 0.02, 0.01, 1e-3, 5e-4, 2e-4, 1e-4, 1e-5)
_PROMISED = {"float32": 1e-3, "bf16": 0.03}
# One kernel's, from what the kit promises downwards.
_KERNEL_ERRORS = {
    "float32": (2e-5, 1e-5, 5e-6, 2e-6, 1e-6),
    "bf16": (0.01, 0.007, 0.005, 0.003),
    "fp16": (0.002, 0.001, 7e-4, 5e-4),
}


class Selftest:
    """Plant faults in a device, and score the checks on them.

        selftest = Selftest(open_device("cpu"))
        assert selftest.caught() and selftest.false_alarms()

    `launched` are the trials that `kit.selftest.launched` made in other processes.
    """

    def __init__(self, device: Device, seed: int = 0, launched: Sequence[Planting] = ()) -> None:
        device.keep_few_graphs()
        self.device, self.seed, self.launched = device, seed, list(launched)
        self._own: dict[tuple[Setting, str], Failures] = {}
        self._own_operators: dict[str, set[str]] = {}

    @property
    def own_failures(self) -> Failures:
        """The device's real faults. They count neither as catches nor as false alarms."""
        return self._unplanted(Setting(), RECIPE)

    @cached_property
    def faults(self) -> list[Planting]:
        changes = [change for change in FAULTS if change.applies(self.device)]
        as_recipes = [self.trial(change) for change in changes]
        watched = [self.trial(change, WATCH) for change in changes if change.check_of_a_loop]
        return [*as_recipes, *watched, *(trial for trial in self.launched if trial.check)]

    @cached_property
    def harmless(self) -> list[Planting]:
        trials = [self.trial(change, way) for way in WAYS for change in HARMLESS]
        for trial in (trial for trial in self.launched if not trial.check):
            own = {name for name, _ in self._unplanted(Setting(), WATCH)}
            trials.append(replace(trial, failed=sorted(set(trial.failed) - own)))
        return trials

    def trial(self, change: Mutant, way: str = RECIPE) -> Planting:
        write_record("progress", f"Planting {change.name}, {way}")
        experiment = self._experiment(change)
        own = self._unplanted(change.setting if change.check else Setting(), way)
        new = WAYS[way](experiment) - own
        idle = new & _idle_statistics(experiment) if new and not change.check else set()
        due = change.check if way == RECIPE else change.check_of_a_loop
        trial = Planting(change.name, way, due, sorted({check for check, _ in new - idle}))
        trial.idle_statistics = bool(idle)
        if way == RECIPE and change.stage:
            trial.due_at, trial.located = change.stage, checks.compiler(experiment).where
        elif way == RECIPE and change.direction:
            trial.due_at, location = f"{change.module} {change.direction}", locate(experiment)
            trial.located = f"{location.module} {location.direction}" if location else None
        return trial

    def table(self, trials: Sequence[Planting]) -> Table:
        return trial_table(trials)

    def caught(self) -> Check:
        missed = [trial for trial in self.faults if not trial.is_right]
        return score("caught", missed, self.faults, "Planted faults that were caught")

    def located(self) -> Check:
        tried = [trial for trial in self.faults if trial.due_at]
        wrong = [trial for trial in tried if trial.located != trial.due_at]
        return score("located", wrong, tried, "Operator and compiler faults rightly located")

    def false_alarms(self) -> Check:
        alarms = [trial for trial in self.harmless if not trial.is_right]
        check = score("false-alarms", alarms, self.harmless, "Harmless changes that passed")
        if own := sorted({name for name, _ in self.own_failures}):
            check.detail += f" With nothing planted, the device itself fails: {', '.join(own)}."
        if idle := dict.fromkeys(trial.name for trial in self.harmless if trial.idle_statistics):
            check.detail += f" It never moves batch norm's statistics with: {', '.join(idle)}."
        special = {change.name for change in HARMLESS if change.setting != Setting()}
        if any(trial.name in special for trial in alarms):
            check.detail += " An alarm in another way of training may be the device's real fault."
        return check

    def sensitivity(self, precision: str) -> Check:
        """Find the smallest error in one gradient that is caught, as are all larger ones tried."""
        smallest = None
        for error in _GRADIENT_ERRORS:
            write_record("progress", f"Planting a gradient error of {error:g} in {precision}")
            check = checks.gradients(self._experiment(steps.scaled_gradient(error), precision))
            if [finding.where for finding in check.findings] != ["linear.weight"]:
                break
            smallest = error
        detail = "No gradient error was caught on its own."
        if smallest:
            detail = f"The smallest gradient error caught in {precision} is {100 * smallest:g}%."
        finding = Finding("linear.weight", smallest, _PROMISED[precision])
        return judge(f"sensitivity-{precision}", [finding], detail)

    @cached_property
    def planted_kernels(self) -> dict[KernelChange, list[str]]:
        """Each planted kernel, with the operators that fail for it."""
        strided = [] if self.device.is_lazy else [kernels.STRIDED_FAULT]
        changes = [*kernels.FAULTS, *strided, *kernels.HARMLESS]
        return {change: self.accused(change) for change in changes}

    def kernel_table(self) -> Table:
        rows = [
            [c.name, ", ".join(accused) or "none"] for c, accused in self.planted_kernels.items()
        ]
        return Table(["Planted", "Operators that failed"], rows)

    def named(self) -> Check:
        """Pass if each wrong kernel fails as its own operator alone, and a harmless one as none."""
        wrong = [
            Finding(change.name, 1, 0)
            for change, accused in self.planted_kernels.items()
            if accused != ([] if change.is_harmless else [change.operator])
        ]
        right, harmless = len(self.planted_kernels) - len(wrong), len(kernels.HARMLESS)
        detail = (
            f"{right} of {len(self.planted_kernels)} planted kernels were rightly judged and named"
        )
        return count_problems("named", wrong, f"{detail}; {harmless} are harmless.")

    def kernel_sensitivity(self, precision: str) -> Check:
        """Find the smallest scale error of a kernel that is named, as are larger ones tried."""
        smallest = None
        for error in _KERNEL_ERRORS[precision]:
            if self.accused(change := kernels.scaled(error, precision)) != [change.operator]:
                break
            smallest = error
        detail = f"No kernel's error was named in {precision}."
        if smallest:
            detail = f"The smallest error of a kernel named in {precision} is {100 * smallest:g}%."
        finding = Finding("aten.gelu_backward", smallest, _KERNEL_ERRORS[precision][0])
        return judge(f"sensitivity-kernel-{precision}", [finding], detail)

    def accused(self, change: KernelChange) -> list[str]:
        write_record("progress", f"Planting {change.name}")
        if change.precision not in self._own_operators:
            self._own_operators[change.precision] = self._faults(change.precision)
        with kernels.PlantedKernel(change):
            new = self._faults(change.precision) - self._own_operators[change.precision]
        return sorted({place.partition(" ")[0] for place in new})

    def _faults(self, precision: str) -> set[str]:
        subject = make_experiment(self.device, precision, self.seed)
        survey = survey_recipe(subject.recipe, self.device, subject.batches, reproduce=False)
        return set(survey.faults)

    def _experiment(self, change: Mutant, precision: str | None = None) -> Experiment:
        return make_experiment(Planted(self.device, change), precision, self.seed)

    def _unplanted(self, setting: Setting, way: str) -> Failures:
        if (setting, way) not in self._own:
            experiment = self._experiment(Mutant("nothing", setting=setting))
            self._own[setting, way] = WAYS[way](experiment)
        return self._own[setting, way]


def _idle_statistics(experiment: Experiment) -> Failures:
    """Return those that end training bit for bit as they began, which no rounding explains."""
    final = experiment.training.final.buffers
    return {
        ("buffers", name)
        for name, first in experiment.recipe.new_model().named_buffers()
        if ".running_" in name and torch.equal(first, final[name])
    }
