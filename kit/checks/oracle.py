"""A released name of `kit.checks.step.observed`."""

from kit.checks.step.observed import *  # noqa: F403
