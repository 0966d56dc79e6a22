"""The kernel's side of a sweep, and of the workload `architectures`."""

from __future__ import annotations

import importlib
import os
import re
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from kit.checks.display import Table
from kit.checks.equivalences.verdict import EQUIVALENCES
from kit.devices import device_class
from kit.devices.base import PRECISIONS
from kit.devices.info import DeviceInfo
from kit.errors import InputError, unknown_name
from kit.launch.child import Child
from kit.launch.process import NO_DEADLINE, seconds_left
from kit.records import KEPT_VARIABLE
from kit.results import Architecture, Check, Scope, Status
from kit.workloads.sweep import columns
from kit.workloads.sweep.messages import BUILT, STEP_CHECKS, ChosenRows, SavedRow, SweepRequest

CHECKS = (BUILT, *STEP_CHECKS, *EQUIVALENCES)
_SECONDS_TO_REPORT = 10  # before the kernel's own deadline


class Sweep:
    """Check many architectures, each as a tiny model in a process of its own.

        sweep = Sweep("cpu", "llama,t5")
        sweep.run()
        sweep.checks("gradients", "padding")

    `types` are separated by commas, and None takes all. `part` is "I/N".
    """

    noun, row_module = "architecture", "kit.workloads.architectures.row"

    def __init__(
        self,
        device: str,
        types: str | None = None,
        *,
        part: str | None = None,
        precision: str = "float32",
        seed: int = 0,
        operators: bool | None = None,
        switches: bool | None = None,
        row_seconds: float = 1800,
        row_gigabytes: float = 6,
    ) -> None:
        if precision not in PRECISIONS:
            raise unknown_name("precision", precision, PRECISIONS)
        match = re.fullmatch(r"(\d+)/(\d+)", part or "1/1")
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"part is {part!r}.", "Give I/N with I from 1 to N, as 2/4.")
        if min(row_seconds, row_gigabytes) <= 0:
            raise InputError("row_seconds and row_gigabytes must be above zero.")
        kept = Path(os.environ.get(KEPT_VARIABLE) or tempfile.mkdtemp(prefix="kit-"))
        self._request = SweepRequest(
            device, types, (int(match[1]), int(match[2])), precision, seed, operators, row_seconds,
            row_gigabytes, kept, switches,
        )  # fmt: skip
        self.rows: list[Architecture] = []
        self._selection: ChosenRows | None = None

    def run(self) -> Table:
        """Run the unfinished rows, and show how many of each kind were built."""
        self._run_rows()
        every = Counter(row.kind for row in self.rows)
        built = Counter(row.kind for row in self.rows if not row.unbuilt)
        counts = [[kind, str(count), str(built[kind])] for kind, count in every.most_common()]
        return Table(["Kind", f"{self.noun.capitalize()}s", "Built"], counts)

    @property
    def device(self) -> DeviceInfo:
        return self._selected().device

    @property
    def scope(self) -> Scope:
        return Scope("tiny", "random", covers="tiny architectures with random weights")

    def checks(self, *names: str) -> list[Check]:
        """Return each check over all rows. A finding's place starts with its row's name."""
        named = self._selected().named
        return [
            columns.built(self.rows, named, self.noun)
            if name == BUILT
            else columns.column(name, self.rows, self.noun)
            for name in names
        ]

    def failures(self) -> Table | str:
        """Show the cells that are red, before the runner has told known faults from new ones."""
        red = [
            [row.model_type, check.name, check.status, check.detail]
            for row in self.rows
            for check in row.checks
            if check.status in (Status.FAILED, Status.ERROR)
        ]
        # The runner moves the scripts, and links to them.
        notes = [] if KEPT_VARIABLE in os.environ else [f"Scripts are in {self._request.folder}."]
        return (
            Table([self.noun.capitalize(), "Check", "Status", "Detail"], red, notes)
            if red
            else "None is red."
        )

    def _selected(self) -> ChosenRows:
        if self._selection is None:
            raise InputError("The sweep has not run.", "Call run() first.")
        return self._selection

    def _run_rows(self) -> None:
        # Asking CUDA's runtime for a device before a fork would leave the rows without it.
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        variables |= device_class(self._request.device).environment()
        seconds = max(seconds_left(_SECONDS_TO_REPORT), 1)
        serve = partial(_load_and_sweep, self._request, self.noun, self.row_module)
        child = Child("The sweep", serve, variables, seconds=seconds, echo=True)
        ended = child.wait(teardown_seconds=NO_DEADLINE)
        if not child.results:
            raise child.explain_failure()
        self._selection = selection = child.results[0]
        saved = [SavedRow.read(self._request.folder, name) for name in selection.types]
        self.rows = [one.row for one in saved if not one.doing]
        selection.device.report_workaround(*(w for one in saved for w in one.workarounds))
        if child.error:
            raise child.error
        if len(self.rows) < len(saved):
            how = "timed out" if ended.timed_out else ended.describe()
            raise InputError(
                f"The sweep {how} after {len(self.rows)} of {len(saved)} {self.noun}s.",
                "The log has its last words. --resume goes on from there.",
            )


def _load_and_sweep(request: SweepRequest, noun: str, row_module: str) -> None:
    device_class(request.device).load()  # before transformers is imported
    from kit.workloads.sweep.forking import run_sweep

    run_sweep(request, noun, importlib.import_module(row_module))
