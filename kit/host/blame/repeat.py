"""Runs a recorded case again, where this machine can give it the same conditions."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from kit.errors import KitError
from kit.host.blame.recorded import Recorded, on_stack, option_lines
from kit.host.blame.speed import step_time
from kit.host.execution.machine import describe_machine
from kit.host.execution.run import Observer, run_cases
from kit.host.execution.shell import describe_shell
from kit.host.planning.catalog import load_catalog
from kit.host.planning.plan import Job, plan_jobs
from kit.host.report.files import file_inside
from kit.host.secrets import HIDDEN, Secrets
from kit.host.stacks.interpreters import named_python
from kit.host.stacks.mixing import exact_pin
from kit.host.stacks.tools import write_lines
from kit.results import CaseResult

_HARDWARE = ("processor", "cores")


class NotRepeatableError(KitError):
    """Its cause completes "Not measured again: …"."""


def hardware(side: Recorded) -> list[str | None]:
    return [*map(side.machine.get, _HARDWARE), side.case.device.get("hardware")]


class Repeater:
    """Raises NotRepeatableError. `typed` holds secret parameters, which no run has on record."""

    def __init__(
        self, side: Recorded, folder: Path, observer: Observer, typed: dict[str, str]
    ) -> None:
        self.side, self.folder, self.observer = side, folder, observer
        self.results: dict[int, CaseResult] = {}
        try:
            self._prepare(typed)
        except KitError as error:
            raise NotRepeatableError(error.cause) from None

    def time(self, number: int) -> float:
        if number not in self.results:
            self.observer.preparing(f"Timing {self.side.case.id} as in {self.side.folder}")
            out = self.folder / str(number)
            try:
                run = run_cases(self.selection, self.options, out, self.observer, self.catalog)
            except KitError as error:
                raise NotRepeatableError(error.cause) from None
            if run.result.interrupted:
                raise KeyboardInterrupt
            self.results[number] = run.result.cases[0]
        case = self.results[number]
        if case.device.get("hardware") != self.side.case.device.get("hardware"):
            raise NotRepeatableError("This machine has another device.")
        if (seconds := step_time(case)) is None:
            raise NotRepeatableError(f"It gave no step time here. {case.reason}")
        return seconds

    def _prepare(self, typed: dict[str, str]) -> None:
        side, here = self.side, describe_machine()
        if not side.case.rerun or not side.case.packages:
            raise KitError(f"{side.folder} does not say how it was run.")
        if any(side.machine.get(fact) != here[fact] for fact in _HARDWARE):
            raise KitError(f"{side.folder} ran on another kind of machine.")
        shell = Secrets().hide(describe_shell().get("shell variables", ""))
        if side.machine.get("shell variables", "") != shell:
            raise KitError(f"{side.folder} ran with other shell variables.")
        options = replace(side.options(), jobs=1, compare_with_pinned=False)
        for name, text in options.parameters.items():
            if HIDDEN in text and name not in typed:
                raise KitError(f"The parameter {name} is secret.")
            options.parameters[name] = typed[name] if HIDDEN in text else text
        catalog, self.selection = load_catalog(), side.selection()
        job, *others = plan_jobs(catalog, self.selection, options)
        if others or not _same_code(side, job):
            raise KitError(f"The notebook has changed since {side.folder} ran.")
        stack = side.stack(catalog, job.request.stack)
        self.catalog, self.options = on_stack(catalog, stack), options
        self.folder.mkdir(parents=True)
        if job.request.python and not stack.vendor_packages:
            if named_python(job.request.python).packages != side.case.packages:
                raise KitError(f"The packages of {job.request.python} have changed.")
            return
        resolution = side.resolve(replace(job.request, stack=stack), self.observer.preparing)
        lines = option_lines(resolution.options)
        lines += [str(exact_pin(package)) for package in resolution.packages.values()]
        write_lines(self.folder / "pins.txt", lines)
        environment = replace(options.environment, requirements=self.folder / "pins.txt")
        self.options = replace(options, environment=environment)


def _same_code(side: Recorded, job: Job) -> bool:
    """The notebook that runs is always this machine's own, never the copy in a run's folder."""
    path = file_inside(side.folder, side.case.notebook)
    if path is None:  # results.json was copied alone
        return True
    try:
        then = [
            "".join(cell["source"])
            for cell in json.loads(path.read_bytes())["cells"]
            if cell["cell_type"] == "code"
            and "injected-parameters" not in cell["metadata"].get("tags", [])
        ]
    except (ValueError, KeyError, TypeError):
        return False
    cells = job.notebook.node.cells
    return then == [Secrets().hide(cell.source) for cell in cells if cell.cell_type == "code"]
