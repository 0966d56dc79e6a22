"""The library's own `accelerate test`."""

from kit.launch.accelerate.command import AccelerateTest

__all__ = ["AccelerateTest"]
