"""A released name of `kit.checks.plots.ranks`."""

from kit.checks.plots.ranks import *  # noqa: F403
