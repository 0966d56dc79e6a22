"""The checks of any model's step, on the Trainer's."""

from __future__ import annotations

from kit.checks.step import dropout, parity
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
