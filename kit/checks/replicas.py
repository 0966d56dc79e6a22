"""A released name of `kit.checks.ranks.replicas`."""

from kit.checks.ranks.replicas import *  # noqa: F403
