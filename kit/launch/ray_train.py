"""A released name of `kit.launch.ray.train`."""

from kit.launch.ray.train import *  # noqa: F403
