"""Checks of the real `transformers.Trainer`. docs/trainer.md describes each."""

from kit.checks.trainer.arguments import read_arguments, usable_arguments
from kit.checks.trainer.compiling import compile_checks, speed_up
from kit.checks.trainer.decay import weight_decay
from kit.checks.trainer.evaluating import evaluation
from kit.checks.trainer.experiment import Experiment, make_experiment
from kit.checks.trainer.losses import finite, logged_loss
from kit.checks.trainer.mixing import precision
from kit.checks.trainer.pinned import matches_pinned
from kit.checks.trainer.plots import plot_errors, plot_loss
from kit.checks.trainer.resuming import resume
from kit.checks.trainer.rows import Epoch
from kit.checks.trainer.samples import samples_seen
from kit.checks.trainer.schedules import schedule
from kit.checks.trainer.spread import ranks_agree, sharded
from kit.checks.trainer.steps import (
    STEP_CHECKS,
    equivalences,
    operator_table,
    operators,
    step_checks,
)
from kit.checks.trainer.updates import accumulation, short_window, trainer_update

# Released notebooks declare these and record them one by one, so no name may join them.
CHECKS = ("trainer-update", "accumulation", "short-window", "logged-loss", "samples-seen", "resume")

__all__ = [
    "CHECKS", "STEP_CHECKS", "Epoch", "Experiment", "accumulation", "compile_checks",
    "equivalences", "evaluation", "finite", "logged_loss", "make_experiment", "matches_pinned",
    "operator_table", "operators", "plot_errors", "plot_loss", "precision", "ranks_agree",
    "read_arguments", "resume", "samples_seen", "schedule", "sharded", "short_window", "speed_up",
    "step_checks", "trainer_update", "usable_arguments", "weight_decay",
]  # fmt: skip
