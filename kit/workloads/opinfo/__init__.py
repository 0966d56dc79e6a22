"""Every operator and optimizer that PyTorch has samples for, each in a process of its own."""

from kit.workloads.opinfo.sweep import CHECKS, OperatorSweep

__all__ = ["CHECKS", "OperatorSweep"]
