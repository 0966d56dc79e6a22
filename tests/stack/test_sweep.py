"""The sweep's own processes, on a CPU that is made to fail for one architecture or another."""

from pathlib import Path

import pytest

from kit.errors import InputError
from kit.records import KEPT_VARIABLE
from kit.results import Architecture, Check, Finding, Status
from kit.workloads.architectures.row import select
from kit.workloads.architectures.stepping import Step
from kit.workloads.models import tiny
from kit.workloads.sweep import Sweep, columns
from kit.workloads.sweep.messages import SweepRequest

FAULTY = """
import os, time
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from kit.devices.cpu import Cpu

class Lacking(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            raise NotImplementedError("no convolution")
        return func(*args, **(kwargs or {}))

def prepare_model(self, model):
    match faults.get(model.config.model_type):
        case "crash": os.abort()
        case "hang": time.sleep(600)
        case "greed": held = b"x" * 1_500_000_000; time.sleep(600)
        case "kernel": faults.clear(); Lacking().__enter__()
    return model

Cpu.prepare_model = prepare_model
"""


def sweep(folder, faults, seconds=300):
    (folder / "sitecustomize.py").write_text(f"faults = {faults}{FAULTY}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        patch.setenv(KEPT_VARIABLE, str(folder))
        swept = Sweep("cpu", ",".join(faults), row_seconds=seconds, row_gigabytes=1.2)
        swept.run()
    return {row.model_type: row for row in swept.rows}


def cell(row, name):
    return next(check for check in row.checks if check.name == name)


@pytest.mark.e2e
def test_a_failing_row_costs_only_itself_and_a_second_run_keeps_the_finished(tmp_path):
    faults = {"gpt2": "crash", "bert": "greed", "resnet": "kernel", "vit": None}
    rows = sweep(tmp_path, faults)
    runs = columns.column("runs", [*rows.values()], "architecture")
    assert {f.where.partition(":")[0] for f in runs.findings} == {"gpt2", "bert", "resnet"}
    assert "SIGABRT" in cell(rows["gpt2"], "runs").detail
    assert "1.2 GB" in cell(rows["bert"], "runs").detail
    assert rows["resnet"].blocked_by == ["aten.convolution"]
    assert not any(row.unbuilt for row in rows.values())
    assert {cell(rows["vit"], n).status for n in ("gradients", "reload")} == {Status.PASSED}

    again = sweep(tmp_path, {"gpt2": "hang", "vit": "crash"}, seconds=5)
    assert "took over 5 s" in cell(again["gpt2"], "runs").detail
    assert again["vit"] == rows["vit"]


def step_checks(device):
    specimen = tiny.build("bert", tiny.heads("bert")[0], seed=0)
    request = SweepRequest("cpu", None, (1, 1), "float32", 0, None, 1, 1, Path())
    return {check.name: check for check in Step(specimen, device, request).checks()}


def test_an_exception_in_the_compared_step_is_the_devices_or_the_kits(cpu, monkeypatch):
    moves = iter([True])  # it takes the first step, and raises in the second
    monkeypatch.setattr(cpu, "prepare_model", lambda model: model if next(moves, 0) else 1 / 0)
    found = step_checks(cpu)
    assert found["runs"] and found["gradients"].status is Status.FAILED
    assert "on the device it raises ZeroDivisionError" in found["gradients"].detail

    monkeypatch.undo()
    monkeypatch.setattr("kit.watcher.recipe.observed.Comparison", lambda *_: 1 / 0)
    check = step_checks(cpu)["gradients"]
    assert check.status is Status.ERROR and "cannot be judged. The kit" in check.detail


def test_types_are_read_as_people_type_them():
    assert select(" Llama, gpt-neox llama,") == (["llama", "gpt_neox"],) * 2
    types, named = select("popular,xlm")
    assert (set(types), named) == ({*tiny.POPULAR, "xlm"}, ["xlm"])
    with pytest.raises(InputError, match="Did you mean 'llama'"):
        select("lama")


def test_an_unbuilt_type_is_never_a_pass_and_an_error_if_it_was_named():
    rows = [Architecture("bert"), Architecture("odd", unbuilt="OddModel: It needs timm.")]
    swept, named = (columns.built(rows, names, "architecture") for names in ([], ["odd"]))
    assert (swept.status, swept.applicable) == (Status.SKIPPED, True)
    assert (named.status, named.where) == (Status.ERROR, "odd: building")


def test_an_error_keeps_a_finding_of_its_own_beside_another_rows_failure():
    failed = Check("gradients", Status.FAILED, 1, 0.1, "a: w", findings=[Finding("a: w", 1, 0.1)])
    lost = Check("gradients", Status.ERROR, where="b: a step", detail="Lost in rounding.")
    rows = [Architecture("a", checks=[failed]), Architecture("b", checks=[lost])]
    column = columns.column("gradients", rows, "architecture")
    assert [finding.where[:2] for finding in column.findings] == ["a:", "b:"]
