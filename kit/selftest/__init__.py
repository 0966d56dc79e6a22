"""Planted faults, to show on a user's own device that a green report means something."""

from kit.selftest.trials import Selftest

__all__ = ["Selftest"]
