"""A released name of `kit.launch.xla.spmd`."""

from kit.launch.xla.spmd import *  # noqa: F403
