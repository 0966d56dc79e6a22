"""The kernel's side of the workload `opinfo`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kit.errors import InputError
from kit.results import Scope
from kit.workloads.sweep import Sweep
from kit.workloads.sweep.messages import BUILT, RUNS

FORWARD, BACKWARD, IN_PLACE, LAYOUTS, LARGE = "forward", "backward", "in-place", "layouts", "large"
CHECKS = (BUILT, RUNS, FORWARD, BACKWARD, IN_PLACE, LAYOUTS, LARGE)


class OperatorSweep(Sweep):
    """Check PyTorch's samples of many operators, each operator in a process of its own.

        sweep = OperatorSweep("xla-cpu", "erfinv,nn.functional.gelu,optim.*")
        sweep.run()
        sweep.checks("forward", "backward")

    It takes so many `samples` of each, or with None all. The other options are `Sweep`'s.
    """

    noun, row_module = "operator", "kit.workloads.opinfo.row"

    def __init__(
        self, device: str, names: str | None = None, *, samples: int | None = 10, **options: Any
    ) -> None:
        if samples is not None and samples < 1:
            raise InputError(f"samples is {samples}.", "Give 1 or more, or null for all.")
        super().__init__(device, names, **options)
        self._request = replace(self._request, samples=samples)

    @property
    def scope(self) -> Scope:
        return Scope("tiny", "random", covers="single operators, on PyTorch's own samples")
