"""A released name of `kit.checks.ranks.training`."""

from kit.checks.ranks.training import *  # noqa: F403
