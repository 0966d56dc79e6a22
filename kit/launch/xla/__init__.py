"""torch_xla's launcher, and its SPMD mode."""

from kit.launch.xla.launcher import XlaLauncher

__all__ = ["XlaLauncher"]
