"""The checks of any model's step, on the Trainer's."""

from __future__ import annotations

from kit.checks.display import Table
from kit.checks.step import dropout, parity
from kit.checks.step import operators as by_operator
from kit.checks.trainer.experiment import Experiment, independent
from kit.results import Check

_MEASURES = {
    "outputs": parity.outputs,
    "gradients": parity.gradients,
    "updates": parity.updates,
    "buffers": parity.buffers,
    "dropout": dropout.dropout,
}
STEP_CHECKS = tuple(_MEASURES)


def step_checks(experiment: Experiment) -> list[Check]:
    """All of STEP_CHECKS. They trust the Trainer's scaling of the loss, which the others judge."""
    return [independent(name)(measure)(experiment) for name, measure in _MEASURES.items()]


@independent("operators")
def operators(experiment: Experiment) -> Check:
    return by_operator.operators(experiment)


def operator_table(experiment: Experiment) -> Table | str:
    if "survey" not in vars(experiment):  # an exception ends only the check that met it
        return "No operator was judged."
    return by_operator.operator_table(experiment)
