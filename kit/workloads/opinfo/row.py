"""One entry's row: its samples run plainly, and then with every kernel under the judge."""

from __future__ import annotations

import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kit.checks.judge import judge, not_applicable, unjudged
from kit.checks.replay.operators import judge_survey
from kit.errors import headline
from kit.replay.operators.kinds import OpKind, kind_of_operator
from kit.replay.operators.survey import Survey
from kit.results import NOT_COMPARED, Check, Finding, Status, share_of_limit
from kit.watcher.operators.confirming import shows_fault
from kit.watcher.operators.surveying import Surveyor
from kit.workloads.opinfo import entries, whole
from kit.workloads.opinfo.entries import select
from kit.workloads.opinfo.large import draws_numbers
from kit.workloads.opinfo.samples import Sample, read
from kit.workloads.opinfo.script import script
from kit.workloads.opinfo.sweep import BACKWARD, FORWARD, IN_PLACE, LARGE, LAYOUTS
from kit.workloads.sweep.columns import joined
from kit.workloads.sweep.messages import RUNS, SweepRequest
from kit.workloads.sweep.rows import Raising, RowProcess, counting_fallbacks

__all__ = ["LATE_IMPORTS", "Row", "select"]

LATE_IMPORTS = (
    "torch._dynamo",
    "torch._meta_registrations",
    "torch._subclasses.schema_check_mode",
    "torch.fx.experimental.symbolic_shapes",
)
_TYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Row(RowProcess):
    def __init__(self, request: SweepRequest, name: str) -> None:
        super().__init__(request, name)
        self.dtype, self.row.kind = _TYPES[request.precision], entries.family(name)
        self.is_cpu = self.device.torch_device.type == "cpu"
        self.cells: dict[str, list[Check]] = defaultdict(list)
        self.fallbacks: Counter[str] = Counter()
        self.blockers: set[str] = set()
        self.tried: set[str] = set()  # the checks for which a script was run

    def examine(self) -> None:
        self.device.seed(self.request.seed)
        place = self.device.torch_device.type
        try:
            by_check = entries.samples_of(self.name, self.dtype, place, self.request.samples)
        except Exception as error:
            self.row.unbuilt = f"{self.name}: making its samples raised {headline(error)}"
            self.save("")
            return
        if not any(by_check.values()):
            reason = f"PyTorch has no samples of it in {self.request.precision} for this device."
            self.cells[RUNS].append(not_applicable(RUNS, reason))
        for check, samples in by_check.items():
            if samples:
                self._keep(check)
                ran = self._run(check, samples)
                try:
                    self._judge(check, ran)
                except Exception as error:
                    traceback.print_exception(error)
                    self._add(unjudged(check, f"The kit raises {headline(error)}"))
        self._keep("")

    def _run(self, check: str, samples: list[Sample]) -> list[tuple[Sample, whole.Phases]]:
        """Run each sample unobserved, and return what came of those that ran."""
        ran, raised = [], dict[str, Finding]()
        for sample in samples:
            got: whole.Phases = {}
            self.note_place(f"The sample is {sample}.")
            try:
                with counting_fallbacks(self.device, self.fallbacks):
                    for phase, tensors in sample.phases(self.device.torch_device):
                        got[phase] = read(tensors, self.device)
            except Exception as error:
                phase = BACKWARD if got else FORWARD
                if self._must_run(sample, phase):
                    place = f"{self.name}: {_column(check, phase)}"
                    detail = f"The {phase} pass on {sample} raises {headline(error)}"
                    finding = Finding(place, exception=headline(error), detail=detail)
                    raised.setdefault(finding.exception or "", finding)
                    self._note_raising(sample, phase, finding)
            else:
                name = _column(check, BACKWARD)
                if name not in self.tried and (lost := whole.lost_gradient(sample, got)):
                    self._add(judge(name, [lost], ""))
                    self._offer(name, lost, [[sample]], BACKWARD)
            ran += [(sample, got)] if got else []
        self.note_place("")
        if raised:
            self.cells[RUNS].append(judge(RUNS, raised.values(), ""))
        elif ran:
            self.cells[RUNS].append(
                Check(RUNS, Status.PASSED, detail="The device runs its samples.")
            )
        return ran

    def _must_run(self, sample: Sample, phase: str) -> bool:
        """Return whether it is the device's fault if the sample raises.

        PyTorch promises its CPU each sample, and in place those whose result has the input's type.
        """
        if not self.is_cpu:
            return phase in whole.on_cpu(sample)
        if not sample.out_of_place:
            return True
        results = whole.on_cpu(sample.out_of_place).get(FORWARD, [])
        return [result.dtype for result in results] == [sample.args[0].dtype]

    def _note_raising(self, sample: Sample, phase: str, finding: Finding) -> None:
        with suppress(Exception), Raising(self.blockers):
            list(sample.phases(self.device.torch_device))
        if RUNS not in self.tried:
            self._offer(RUNS, finding, [[sample]], phase)

    def _judge(self, check: str, ran: list[tuple[Sample, whole.Phases]]) -> None:
        surveyors = {
            _column(check, phase): Surveyor(self.device) for _, got in ran for phase in got
        }

        if BACKWARD in surveyors:
            surveyors[BACKWARD].follow(surveyors[FORWARD])

        def watch(phase: str) -> AbstractContextManager[None]:
            return surveyors[_column(check, phase)].watching(1, lambda _: "")

        hidden = [one for one in ran if not self._is_watched(*one, watch)]
        surveys = {name: one.finish(reproduce=False) for name, one in surveyors.items()}
        wholes, unit = [], _coarsest_unit(self.dtype, surveys.values())
        if check == LARGE and draws_numbers(self.name):
            wholes = [whole.drawn(*one, unit) for one in ran]
        elif self._needs_whole(surveys.values()):
            wholes = [whole.compared(self.name, *one, unit, self.is_cpu) for one in ran]
        for name, survey in surveys.items():
            survey.not_compared += Counter({(self.name, _REFUSES): len(hidden)})
            phases = [phase for phase in (FORWARD, BACKWARD) if _column(check, phase) == name]
            found = [(n, p, one[p]) for n, one in enumerate(wholes) for p in phases if p in one]
            self._add_kernels(name, survey, surveyors[name], bool(found) and not hidden)
            if found:
                self._add_whole(name, found, [sample for sample, _ in ran])

    def _needs_whole(self, surveys: Collection[Survey]) -> bool:
        """The CPU's formulas are the reference, so there it only stands in for unseen kernels."""
        if self.is_cpu and all(one.rows and not one.not_compared for one in surveys):
            return False
        return whole.has_one_answer(self.name) and not any(map(_draws, surveys))

    def _is_watched(self, sample: Sample, got: whole.Phases, watch: Callable[[str], Any]) -> bool:
        """Run a sample under the judge. Return False if the back end refuses any dispatch mode."""
        run = partial(sample.phases, self.device.torch_device, None, backward=BACKWARD in got)
        try:
            list(run(watch))
        except Exception:
            try:
                list(run(lambda _: Raising(set())))
            except Exception:
                return False
            raise
        return True

    def _add_kernels(self, name: str, survey: Survey, surveyor: Surveyor, has_whole: bool) -> None:
        """Add the judge's verdicts: on the calls as they came, and on their repeats."""
        for column in (name, LAYOUTS) if survey.repeats else (name,):
            faults = {
                p: w for p, w in survey.faults.items() if bool(w.layout) == (column == LAYOUTS)
            }
            rows = {key: w for key, w in survey.rows.items() if w.reading.share <= 1}
            if not has_whole and survey.not_compared:  # a view beside the kernel says nothing of it
                rows = {key: w for key, w in rows.items() if not _only_moves(key[0])}
            part = replace(survey, faults=faults, rows=rows, steps=[])
            if not (faults or rows or survey.unjudged):
                if not has_whole and column == name:
                    self.cells[name].append(_without_findings(name, survey))
                continue
            cell = replace(judge_survey(part, least=0), name=column)
            cell.evidence = {NOT_COMPARED: survey.not_compared.total() * (not has_whole)}
            self._add(cell)
            self.blockers |= {fault.operator for fault in faults.values()}
            if faults and column not in self.row.reproducers:
                worst = max(faults, key=lambda place: faults[place].reading.share)
                if not isinstance(shown := surveyor.reproducer(worst), str):
                    self.write_script(column, shown.files)

    def _add_whole(
        self, name: str, found: list[tuple[int, str, Finding]], samples: list[Sample]
    ) -> None:
        number, phase, worst = max(found, key=lambda one: share_of_limit(one[2]))
        # A wrong kernel, or a wrong forward pass, says more than all that follows from it.
        causes = (cell for cause in (FORWARD, BACKWARD, name) for cell in self.cells.get(cause, ()))
        if not any(cell.status is Status.FAILED for cell in causes):
            self._add(judge(name, [worst], "As a whole it agrees with float64."))
        is_red = any(cell.status is Status.FAILED for cell in self.cells[name])
        if is_red and share_of_limit(worst) > 1 and name not in self.row.reproducers:
            # A compiler's cache may hand a call the graph of an earlier one.
            self._offer(name, worst, [[samples[number]], samples[: number + 1]], phase)

    def _add(self, cell: Check) -> None:
        cell.where = f"{self.name}: {cell.where}"
        for finding in cell.findings:
            finding.where = f"{self.name}: {finding.where}"
        self.cells[cell.name].append(cell)

    def _offer(self, name: str, finding: Finding, tries: list[list[Sample]], phase: str) -> None:
        self.tried.add(name)
        title = f"{self.name} fails in {self.request.precision} on {self.device.name}"
        limit = math.inf if finding.limit is None else finding.limit
        for samples in tries:
            files = script(title, samples, self.device, phase == BACKWARD, limit, self.name)
            if shows_fault(files, self.device.serves_one_process):
                self.write_script(name, files)
                return

    def _keep(self, doing: str) -> None:
        order = (RUNS, FORWARD, BACKWARD, IN_PLACE, LAYOUTS, LARGE)
        self.row.checks = [joined(name, self.cells[name]) for name in order if self.cells.get(name)]
        self.row.fallbacks, self.row.blocked_by = dict(self.fallbacks), sorted(self.blockers)
        self.save(doing)


_UNSEEN = "It calls no kernel that the kit can see, and the CPU has no float64 form of it."
_REFUSES = "The back end raises under any dispatch mode, so its kernels cannot be seen."


def _without_findings(name: str, survey: Survey) -> Check:
    if survey.compared and not survey.not_compared:
        return Check(name, Status.PASSED, detail="Its kernels are wrong only in other layouts.")
    reasons = " ".join({reason for _, reason in survey.not_compared})
    return Check(name, Status.SKIPPED, detail=reasons or _UNSEEN)


def _coarsest_unit(dtype: torch.dtype, surveys: Iterable[Survey]) -> float:
    """Return one rounding in the shortest type of any kernel. Muon, for one, goes through bf16."""
    types = {dtype, *(getattr(torch, key[1]) for survey in surveys for key in survey.rows)}
    return max(torch.finfo(one).eps / 2 for one in types if one.is_floating_point)


def _column(check: str, phase: str) -> str:
    return BACKWARD if (check, phase) == (FORWARD, BACKWARD) else check


def _draws(survey: Survey) -> bool:
    """Return whether a kernel draws random numbers, which are others on the CPU."""
    forms = [form for key in (*survey.rows, *survey.not_compared) for form in _forms(key[0])]
    return any(torch.Tag.nondeterministic_seeded in form.tags for form in forms)


def _only_moves(operator: str) -> bool:
    return any(kind_of_operator(form) in (OpKind.VIEW, OpKind.EXACT) for form in _forms(operator))


def _forms(operator: str) -> list[Any]:
    packet = getattr(torch.ops.aten, operator[5:]) if operator.startswith("aten.") else None
    return [getattr(packet, form) for form in packet.overloads()] if packet else []
