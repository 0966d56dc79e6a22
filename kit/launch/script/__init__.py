"""A user's training script, run as Python would in a process of its own, and watched there."""

from kit.launch.script.experiment import CHECKS, Experiment

__all__ = ["CHECKS", "Experiment"]
