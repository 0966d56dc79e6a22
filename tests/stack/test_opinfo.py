"""The rows of `opinfo`, on a CPU whose kernels are made wrong."""

import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kit.errors import InputError
from kit.records import KEPT_VARIABLE
from kit.results import Status
from kit.workloads.opinfo import OperatorSweep, entries, whole
from kit.workloads.opinfo import row as rows
from kit.workloads.opinfo.samples import Sample
from kit.workloads.opinfo.script import script
from kit.workloads.sweep.messages import SweepRequest

aten = torch.ops.aten


def first(result):
    return result[0] if isinstance(result, tuple) else result


@contextmanager
def kernel(operator, change):
    """Give 32-bit and 16-bit calls another result. The judge's own, in float64, stay right."""

    class Faulty(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            is_hit = func.overloadpacket is operator and first(result).dtype is not torch.float64
            return change(result, *args) if is_hit else result

    with Faulty():
        yield


@pytest.fixture
def examine(tmp_path, monkeypatch):
    # A fault that is planted in this process is not in a script's.
    monkeypatch.setattr(rows, "shows_fault", lambda *_: "")
    monkeypatch.setattr(rows.Surveyor, "reproducer", lambda *_: "")

    def examined(name, precision="float32", device="cpu"):
        request = SweepRequest(device, None, (1, 1), precision, 0, None, 1, 1, tmp_path, samples=4)
        (process := rows.Row(request, name)).examine()
        return process.row

    return examined


def red(row):
    return {cell.name for cell in row.checks if cell.applicable and not cell}


@pytest.mark.parametrize("precision", ["float32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["erfinv", "softmax", "sort", "uniform", "optim.AdamW"])
def test_a_right_operator_passes(examine, name, precision):
    row = examine(name, precision)
    assert not red(row)
    assert {"runs", "forward"} <= {cell.name for cell in row.checks if cell}


@pytest.mark.xla
@pytest.mark.e2e
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("nn.functional.elu", {"backward"}),
        ("nn.functional.logsigmoid", set()),  # its forward kernel saves another buffer
        ("nn.functional.group_norm", set()),  # an empty batch norm would kill the CPU's reference
        ("sgn", set()),  # which torch_xla refuses under any dispatch mode
        ("stft", set()),  # its backward pass has a view that overlaps itself
    ],
)
def test_on_xla(examine, name, cells):
    assert red(examine(name, device="xla-cpu")) == cells


def lacking(*_):
    raise NotImplementedError("no such kernel")


FAULTS = {
    "forward": ("erf", aten.erf, lambda y, x: y * 1.001, {"forward"}),
    "backward": ("tanh", aten.tanh_backward, lambda y, *_: -y, {"backward"}),
    "in place": ("exp", aten.exp_, lambda y, x: y.mul_(1.001), {"in-place"}),
    "layout": ("sin", aten.sin, lambda y, x: y if x.is_contiguous() else y * 0, {"layouts"}),
    "long sum": ("mm", aten.mm, lambda y, a, b: y * 1.01 if a.shape[1] > 999 else y, {"large"}),
    "optimizer": ("optim.AdamW", aten.addcdiv_, lambda y, *_: y.mul_(1.001), {"forward"}),
    "draws": ("cauchy", aten.cauchy_, lambda y, *_: y.mul_(1.2), {"large"}),
    "missing": ("erfinv", aten.erfinv, lacking, {"runs"}),
    "missing in place": ("erfinv", aten.erfinv_, lacking, {"runs"}),
    "NaN is lost": ("sqrt", aten.sqrt, lambda y, x: y.nan_to_num(), {"forward"}),
    "total": ("sum", aten.sum, lambda y, x, *_: y * 1.01 if x.shape == (70_001,) else y, {"large"}),
    "missing backward": ("tanh", aten.tanh_backward, lacking, {"runs"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_fails_its_own_cell_and_is_named(examine, fault):
    name, operator, change, cells = FAULTS[fault]
    with kernel(operator, change):
        row = examine(name)
    assert red(row) == cells
    assert row.blocked_by == [str(operator)]
    assert all(f.where.startswith(f"{name}: ") for cell in row.checks for f in cell.findings)


def test_an_entry_with_no_samples_in_a_precision_is_neither_right_nor_wrong(examine):
    [runs] = examine("linalg.eigh", "bf16").checks
    assert (runs.status, runs.applicable) == (Status.SKIPPED, False)


def test_a_wrong_formula_of_right_kernels_shows_as_a_whole():
    sample = Sample(torch.tanh, (torch.linspace(-1, 1, 9).requires_grad_(),))
    got = whole.on_cpu(sample)
    got["backward"][0] *= 1.01
    found = whole.compared("tanh", sample, got, 2**-24)
    assert found["forward"].measured < found["forward"].limit
    assert found["backward"].measured > found["backward"].limit


def off_the_cpu(function):
    """Return a sample of tanh, what the device made of it with `function`, and the verdicts."""
    x = torch.linspace(-1, 1, 9).requires_grad_()
    sample, got = Sample(torch.tanh, (x,)), whole.on_cpu(Sample(function, (x,)))
    return sample, got, whole.compared("tanh", sample, got, 2**-24)


def test_a_result_of_another_type_is_wrong():
    found = off_the_cpu(lambda x: x.double().tanh())[2]["forward"]
    assert found.measured > found.limit
    assert "is float64[9], and on the CPU float32[9]" in found.detail


def test_a_formula_that_changes_its_input_is_wrong():
    found = off_the_cpu(lambda x: (x.tanh(), x.data.zero_())[0])[2]["forward"]
    assert found.measured > found.limit
    assert found.detail.startswith("After the call, input 0 is off")


def test_a_result_that_lost_its_gradient_is_wrong():
    assert whole.lost_gradient(*off_the_cpu(lambda x: x.detach().tanh())[:2])
    assert not whole.lost_gradient(*off_the_cpu(torch.tanh)[:2])
    counting = Sample(torch.argmax, (torch.ones(3, requires_grad=True),))
    assert not whole.lost_gradient(counting, whole.on_cpu(counting))


def test_on_the_cpu_a_result_does_not_set_its_own_limit():
    sample = Sample(lambda x: x * (1 + 0.01 * (x.dtype is torch.float32)), (torch.ones(3),))
    found = whole.compared("mul", sample, whole.on_cpu(sample), 2**-24, is_cpu=True)["forward"]
    assert found.measured > found.limit


@pytest.mark.parametrize(("scale", "is_wrong"), [(1, False), (0.9, True)])
def test_a_dropout_that_is_not_rescaled_shows_in_its_distribution(scale, is_wrong):
    [sample] = entries.samples_of("nn.functional.dropout", torch.float32, "cpu", 1)["large"]
    got = {"forward": [whole.on_cpu(sample)["forward"][0] * scale]}
    found = whole.drawn(sample, got, 2**-24)["forward"]
    assert (found.measured > found.limit) == is_wrong


def test_views_beside_a_kernel_with_no_reference_are_no_pass(examine):
    cells = {cell.name: cell for cell in examine("linalg.lu_factor").checks}
    assert cells["forward"].status is Status.SKIPPED


def test_a_sum_that_cancels_has_room_for_the_rounding_of_its_terms():
    for seed in range(300):
        terms = torch.randn(25, generator=torch.Generator().manual_seed(seed))
        terms[0] -= terms.sum() - 0.05
        sample = Sample(torch.sum, (terms,))
        got = {"forward": [terms.sum() + 2 * 2**-24 * terms.norm()]}
        found = whole.compared("sum", sample, got, 2**-24)["forward"]
        assert found.measured < found.limit


def test_either_of_two_equal_values_may_be_the_running_maximum(examine):
    def first_of_equals(result, x, dim):
        same = x.unsqueeze(-1) == result[0].unsqueeze(-2)
        return result[0], same.int().argmax(-2)

    ties = Sample(torch.cummax, (torch.tensor([1.0, 3, 3, 2]), 0))
    with patch.object(entries, "samples_of", lambda *_: {"forward": [ties]}):
        with kernel(aten.cummax, first_of_equals):
            assert not red(examine("cummax"))
        with kernel(aten.cummax, lambda result, *_: (result[0], result[1] * 0)):
            assert "forward" in red(examine("cummax"))


def test_a_tie_that_is_broken_another_way_is_no_fault():
    sample = Sample(lambda x: x.max(0).values, (torch.tensor([2.0, 2, 1], requires_grad=True),))
    got = {"backward": [whole.on_cpu(sample)["backward"][0][[1, 0, 2]]]}
    found = whole.compared("max", sample, got, 2**-24)["backward"]
    assert 1 < found.measured < found.limit


def test_names_take_variants_wildcards_and_a_last_part():
    chosen, _ = entries.select("div, gelu,torch.erfinv,optim.Adam*")
    assert {"div.floor_rounding", "nn.functional.gelu", "erfinv", "optim.AdamW"} <= {*chosen}
    assert "true_divide" not in chosen
    with pytest.raises(InputError, match="erfinv"):
        entries.select("erfinw")


@pytest.mark.e2e
def test_the_script_of_a_right_call_says_so(cpu, tmp_path):
    samples = entries.samples_of("einsum", torch.float32, "cpu", 3)["forward"]
    for name, content in script("einsum", samples, cpu, True, 1e-5, "einsum").items():
        (tmp_path / name).write_bytes(content)
    run = subprocess.run([sys.executable, "reproduce.py"], cwd=tmp_path, capture_output=True)
    assert run.stdout.endswith(b"right\n"), run.stderr


@pytest.mark.e2e
def test_importing_the_samples_starts_no_gpu():
    code = """if True:
        import torch
        torch.cuda.is_available = lambda: True
        torch.cuda._lazy_init = lambda: 1 / 0
        import kit.private.opinfo
        torch.backends.cudnn.enabled = False
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.e2e
def test_a_crash_costs_one_row(tmp_path, monkeypatch):
    crash = "import os, torch\ntorch.erfinv = lambda x: os.abort()"
    (tmp_path / "sitecustomize.py").write_text(crash)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv(KEPT_VARIABLE, str(tmp_path))
    (sweep := OperatorSweep("cpu", "erfinv,erf")).run()
    runs, forward = sweep.checks("runs", "forward")
    assert [finding.where for finding in runs.findings] == ["erfinv: forward"]
    assert "SIGABRT. The sample is [20, 20]" in runs.detail and forward
