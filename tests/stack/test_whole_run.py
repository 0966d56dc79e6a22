"""`kit.watch(whole_run=True)` follows every step, changes nothing, and places a late fault."""

import json
import random
import time
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import kit
from kit.errors import InputError
from kit.job.curves import CurveKeeper
from kit.live.job import numbers, surveys
from kit.selftest.kernels import PlantedKernel
from tests.stack.operator_support import aten, wrong
from tests.stack.script_support import batch

LATE = 30


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Job(nn.Module):
    """From step LATE on, `late` changes what its activation gives."""

    def __init__(self, late=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        self.first, self.norm, self.last = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)
        self.drop, self.middle, self.step = nn.Dropout(0.2), Middle(self, late), 0
        self.optimizer = torch.optim.AdamW(self.parameters(), 1e-2)

    def forward(self, x):
        return self.last(self.drop(self.middle(self.norm(self.first(x)))) * (1 + random.random()))

    def run(self, steps=40, each=lambda job, loss: loss, rows=batch):
        for self.step in range(1, steps + 1):
            inputs, labels = rows()
            if (loss := each(self, F.cross_entropy(self(inputs), labels))) is not None:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self


class Middle(nn.Module):
    def __init__(self, job, late):
        super().__init__()
        self.is_late, self.late = lambda: job.step >= LATE, late

    def forward(self, x):
        return self.late(F.gelu(x)) if self.is_late() else F.gelu(x)


def watched(job, *, kernel=None, **options):
    def late(op, x, **keywords):
        return kernel(op(x, **keywords)) if job.step >= LATE else op(x, **keywords)

    planted = PlantedKernel(wrong(aten.gelu.default, late)) if kernel else nullcontext()
    with planted, kit.watch(whole_run=True) as run:
        job.run(**options)
    return run


def skipping(job, loss):
    if job.step == LATE:
        loss = loss * (loss - loss).log() * 0
    return loss if torch.isfinite(loss) else None


@pytest.mark.parametrize("options", [{}, {"each": skipping}])
def test_the_weights_are_the_unwatched_runs_bit_for_bit(options, monkeypatch):
    monkeypatch.setattr(surveys, "_GRANT", 1e6)  # every other step is sampled
    plain, job = Job().run(**options), Job()
    run = watched(job, **options)
    torch.testing.assert_close(job.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert run.checks["operators"] and run.checks["loop"] and bool(run) == (not options)
    assert not (_get_current_function_mode_stack() or _get_current_dispatch_mode_stack())
    if options:
        assert "aten.log made it outside the model" in run.checks["finite"].detail


def test_a_kernel_that_goes_wrong_late_is_found_and_placed(monkeypatch):
    monkeypatch.setattr(surveys, "_QUICK_STEP", 1e6)  # so that every other step is sampled
    found = watched(Job(), kernel=lambda result: result * 1.001).checks["operators"]
    assert found.where == "aten.gelu (float32)" and "middle (Middle)" in found.detail
    assert found.findings[0].evidence == {"last right step": LATE - 2, "first wrong step": LATE}


def with_nan(result):
    result[0, 0] = torch.nan
    return result


def once(change):
    changes = iter([change])
    return lambda result: next(changes, lambda same: same)(result)


MASK = torch.zeros(16).index_fill(0, torch.tensor([3]), -torch.inf)
ORIGINS = {
    "mathematics": (
        {"late": lambda x: (x - 5).log()},
        {},
        "aten.log made it in middle.*Float64 makes it too",
    ),
    "overflow": (
        {"late": lambda x: (x.half() + 300).square().float()},
        {},
        "aten.pow .*overflow of float16",
    ),
    "backward": ({"late": lambda x: x + (x - x).sqrt()}, {}, "in middle .*, in the backward pass"),
    "behind a mask": (
        {"late": lambda x: ((x + MASK).softmax(1) - 2).sqrt()},
        {},
        "aten.sqrt made it",
    ),
    "kernel": ({}, {"kernel": with_nan}, "aten.gelu made it.*the kernel is wrong"),
    "hardware": ({}, {"kernel": once(with_nan)}, "hardware is unrepeatable: host .*, rank 0"),
}


@pytest.mark.parametrize("name", ORIGINS)
def test_the_first_nan_is_traced_to_its_cause(name, monkeypatch):
    monkeypatch.setattr(numbers, "_NORMS_SHARE", 1e6)
    model, options, says = ORIGINS[name]
    with pytest.raises(AssertionError, match=f"at step {LATE}.*{says}"):
        watched(Job(**model), **options).assert_ok()


def test_a_nan_in_the_data_is_told_from_the_models():
    def rows():
        inputs, labels = batch()
        return (with_nan(inputs) if job.step == LATE else inputs), labels

    job = Job()
    assert "came in with the data" in watched(job, rows=rows).checks["finite"].detail


def test_a_loop_that_stays_in_evaluation_mode_fails_from_then_on():
    run = watched(Job(), each=lambda job, loss: (job.eval() if job.step == LATE else job) and loss)
    assert f"At step {LATE + 1}, model trains in evaluation mode" in run.checks["loop"].detail


def test_a_failure_of_the_kit_never_stops_the_job(monkeypatch):
    monkeypatch.setattr(surveys.Surveys, "end", lambda self, step: step == LATE and 1 / 0)
    plain, job = Job().run(), Job()
    run = watched(job)
    assert not run and "The kit failed to follow the job" in run.error
    torch.testing.assert_close(job.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_folder_is_current_while_the_job_runs_and_passes_only_at_its_end(tmp_path):
    def status():
        return json.loads((tmp_path / "mine/results.json").read_text())["cases"][0]["status"]

    with kit.watch(whole_run=True, out="mine") as run:
        Job().run(5)
        assert status() == "unvalidated"
    assert run and status() == "passed" and run.folder == tmp_path / "mine"
    assert (tmp_path / "mine/index.html").read_text().count("<svg") == 3
    with (
        pytest.raises(InputError, match="not an empty folder"),
        kit.watch(whole_run=True, out="mine"),
    ):
        pass


def test_a_block_that_takes_no_step_does_not_pass():
    with kit.watch(whole_run=True) as run:
        pass
    with pytest.raises(AssertionError, match="No optimizer step was seen"):
        run.assert_ok()


def test_a_curve_keeps_its_size_its_peaks_and_its_nans():
    keeper = CurveKeeper("norm", keeps_peak=True)
    for step in range(1, 50_001):
        keeper.add(step, {777: 9.0, 40_000: torch.nan}.get(step, 1.0))
    curve = keeper.curve()
    assert 100 <= len(curve.steps) <= 200 and curve.steps[-1] == 50_000
    assert sorted(set(curve.values) - {None}) == [1, 9] and curve.values.count(None) == 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dice = nn.Linear(6, 32), torch.Generator().manual_seed(1)
        self.mean = nn.Parameter(torch.zeros(6), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.mean(0), 0.1)
        noisy = x - self.mean + torch.randn(x.shape, generator=self.dice)
        return (1 + self.layer(noisy).tanh() / 9).prod(-1)


def test_neither_a_repeat_nor_a_sample_changes_a_model_with_a_state_and_a_product():
    def train():
        optimizer = torch.optim.Adam((model := Stateful()).parameters())
        for step in range(9):
            loss = (model(torch.randn(8, 6)) - (torch.nan if step == 5 else 2)).square().mean()
            if torch.isfinite(loss):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [weight.tolist() for weight in model.parameters()]

    with kit.watch(whole_run=True) as run:
        weights = train()
    assert weights == train() and not run.checks["finite"]


@pytest.mark.parametrize("clips", [True, False])
def test_a_nan_fails_although_no_update_follows_it(clips):
    with kit.watch(whole_run=True) as run:
        job = Job(late=lambda x: (x - 9).log()).run(LATE - 1)
        job.step = LATE
        job(batch()[0]).sum().backward()
        if clips:
            nn.utils.clip_grad_norm_(job.parameters(), 1)
    assert "aten.log" in run.checks["finite"].detail


def test_a_buffer_that_ends_as_nan_fails_and_a_mask_does_not():
    (job := Job()).register_buffer("mask", torch.tensor([-torch.inf]))
    with kit.watch(whole_run=True) as run:
        job.run(4).norm.running_var[0] = torch.nan
    assert [f.where for f in run.checks["finite"].findings] == ["norm.running_var at the end"]


def test_a_validation_with_gradients_does_not_pile_up_its_batches(monkeypatch):
    monkeypatch.setattr(numbers, "_MOST_BYTES", 1000)
    with kit.watch(whole_run=True):
        job, batches = Job().run(4), []
        for _ in range(50):
            job(inputs := torch.randn(20, 6))
            batches.append(weakref.ref(inputs))
        assert sum(ref() is not None for ref in batches) < 5


def test_a_pause_of_the_jobs_own_is_not_charged_to_sampling(cpu):
    sampler = surveys.Surveys(str)
    for step in range(3):
        sampler.end(step)
    sampler.begin(3, cpu, [])
    time.sleep(0.3)
    sampler.end(3)
    assert sampler._credit > -0.1
