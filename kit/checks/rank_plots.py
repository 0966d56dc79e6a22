"""A released name of `kit.checks.ranks.plots`."""

from kit.checks.ranks.plots import *  # noqa: F403
