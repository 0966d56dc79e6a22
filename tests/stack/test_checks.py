"""Each model check passes on an honest device, and fails when its fault is planted."""

import dataclasses
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kit import checks
from kit.devices import device_class
from kit.replay.float64 import Widening
from kit.results import Status
from kit.selftest import steps
from kit.selftest.planted import Mutant, Planted, Setting
from kit.selftest.subject import make_experiment
from kit.selftest.trials import FAULTS, HARMLESS, Selftest
from kit.selftest.ways import WATCH, WAYS, as_recipe
from kit.watcher.recipe.recorder import Recorder


@pytest.fixture(scope="module")
def selftest():
    """Shared, so that each setting's honest run is made once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USE_TORCH_XLA", "0")
        return Selftest(device_class("cpu")())


def named(changes, name):
    return next(change for change in changes if change.name == name)


def failing_places(check):
    return {finding.where for finding in check.findings}


@pytest.mark.parametrize("precision", ["float32", "bf16", "fp16"])
def test_an_honest_cpu_passes(cpu, precision):
    experiment = make_experiment(cpu, precision)
    statuses = {name: getattr(checks, name)(experiment).status for name in checks.MODEL_CHECKS}
    uncounted = {"recompiles": Status.SKIPPED, "fallbacks": Status.SKIPPED}
    assert statuses == dict.fromkeys(checks.MODEL_CHECKS, Status.PASSED) | uncounted
    assert checks.dropout(experiment).status is Status.PASSED


@pytest.mark.parametrize(
    "fault",
    [fault for fault in FAULTS if fault.check not in ("recompiles", "fallbacks")],
    ids=lambda fault: fault.name,
)
def test_a_planted_fault_fails_its_check(cpu, selftest, fault):
    if fault.direction or fault.setting != Setting():
        trial = selftest.trial(fault)
        assert fault.check in trial.failed
        assert trial.located == trial.due_at
    else:
        check = getattr(checks, fault.check)(make_experiment(Planted(cpu, fault)))
        assert check.status is Status.FAILED
        assert check.where


@pytest.mark.parametrize(
    "fault",
    [f for f in FAULTS if f.check_of_a_loop not in (None, "recompiles", "fallbacks")],
    ids=lambda fault: fault.name,
)
def test_a_fault_of_the_adapter_shows_in_a_watched_loop_too(selftest, fault):
    assert fault.check_of_a_loop in selftest.trial(fault, WATCH).failed


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", HARMLESS, ids=lambda change: change.name)
def test_a_harmless_change_passes(cpu, change, way):
    assert WAYS[way](make_experiment(Planted(cpu, change))) == set()


def test_statistics_that_move_wrongly_in_a_harmless_change_count_as_an_alarm(selftest):
    def hurry(device):
        device.model.batch_norm.momentum = 0.5

    change = dataclasses.replace(named(HARMLESS, "weights kept in bf16"), prepared=hurry)
    trial = selftest.trial(change)
    assert "buffers" in trial.failed and not trial.idle_statistics


def test_a_tenth_of_a_percent_in_one_gradient_fails_that_tensor_alone(cpu):
    fault = steps.scaled_gradient(1e-3, "layer_norm.bias")
    check = checks.gradients(make_experiment(Planted(cpu, fault)))
    assert failing_places(check) == {"layer_norm.bias"}
    assert check.measured == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("stack", ["any", pytest.param("xla", marks=pytest.mark.xla)])
def test_the_tensors_that_a_step_makes_are_float64_in_the_reference(cpu, stack):
    def forward(model, batch):
        return (model(batch).relu().float() @ torch.ones(4)).square().mean()

    def train_step(model, batch, optimizer, device):
        loss = checkpoint(forward, model, batch, use_reentrant=False)
        device.backward(loss)
        device.step(optimizer)
        return loss

    batches = [torch.ones(2, 4)]
    recipe = checks.Recipe(
        lambda: nn.Linear(4, 4), lambda model: torch.optim.SGD(model.parameters(), 0.1), train_step
    )
    experiment = checks.Experiment(recipe, cpu, batches, batches)
    assert {checks.gradients(experiment).status, checks.checkpoint(experiment).status} == {
        Status.PASSED
    }
    assert torch.get_default_dtype() is torch.float32


def test_a_cast_to_float32_does_not_round_the_reference():
    third = torch.tensor([1 / 3, 0.0], dtype=torch.float64)
    with Widening({torch.float32}).running():
        casts = [third.float(), third.to(torch.float32), third.to(dtype=torch.float32)]
        assert third.softmax(0, dtype=torch.float32).dtype is torch.float64
    assert [cast.tolist() for cast in casts] == [[1 / 3, 0.0]] * 3


def test_a_recorded_step_is_freed_at_once():
    model = nn.Linear(2, 2)
    with Recorder(model, torch.optim.SGD(model.parameters(), 0.1), model) as recorder:
        with recorder.step(1):
            model(torch.ones(2))
        alive = weakref.ref(recorder.collect().seen.outputs["model: output"])
        assert alive() is None


def test_a_gross_gradient_fault_shows_in_bf16(cpu):
    experiment = make_experiment(Planted(cpu, steps.scaled_gradient(0.5)), "bf16")
    assert failing_places(checks.gradients(experiment)) == {"linear.weight"}


def test_a_wrong_update_shows_at_a_learning_rate_too_small_to_resolve(cpu):
    def overshoot(device, optimizer):
        optimizer.param_groups[0]["lr"] *= 1.01
        device.device.step(optimizer)
        optimizer.param_groups[0]["lr"] /= 1.01

    def updates(device):
        experiment = make_experiment(device)
        experiment.recipe.make_optimizer = lambda model: torch.optim.SGD(model.parameters(), 1e-7)
        return checks.updates(experiment).status

    assert updates(cpu) is Status.PASSED
    assert updates(Planted(cpu, Mutant("1% too far", step=overshoot))) is Status.FAILED


def test_a_fault_in_the_cpus_own_float32_is_not_taken_for_noise(cpu):
    def wrong_in_float32(_module, _inputs, output):
        return output * 1.05 if output.dtype == torch.float32 else output

    experiment = make_experiment(cpu)
    experiment.recipe.initial_model.linear.register_forward_hook(wrong_in_float32)
    check = checks.gradients(experiment)
    assert check.status is Status.FAILED
    assert "CPU's own" in check.detail


def test_autocast_that_does_nothing_fails_placement(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "autocast", lambda _: torch.autocast("cpu", enabled=False))
    assert failing_places(checks.placement(make_experiment(cpu, "bf16"))) == {"autocast"}


def test_a_frozen_weight_that_drifts_fails_placement(cpu):
    def decay_everything(device, optimizer):
        device.device.step(optimizer)
        device.model.positions.mul_(0.9999)

    experiment = make_experiment(Planted(cpu, Mutant("drift", step=decay_everything)))
    assert failing_places(checks.placement(experiment)) == {"positions"}


def test_a_run_too_short_to_learn_is_skipped_and_one_long_enough_fails(cpu):
    experiment = make_experiment(cpu)
    assert checks.learns(experiment, 0.99, after_steps=100).status is Status.SKIPPED
    assert checks.learns(experiment, 0.99, after_steps=12).status is Status.FAILED


class Rectifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.relu = nn.ReLU(inplace=True)
        self.pool = nn.MaxPool1d(2)

    def forward(self, x):
        return self.pool(self.relu(x + self.shift))


def near_a_tie(cpu, values, nudge):
    """A device whose ReLU gets its second input `nudge` too large."""

    def train_step(model, batch, optimizer, device):
        loss = model(batch).sum()
        device.backward(loss)
        device.step(optimizer)
        return loss

    offset = torch.tensor([0, nudge, 0, 0])
    change = Mutant("nudge", module="relu", forward=lambda m, x: nn.ReLU.forward(m, x + offset))
    recipe = checks.Recipe(Rectifier, lambda m: torch.optim.SGD(m.parameters(), 0.1), train_step)
    batches = [torch.tensor([values])]
    return checks.Experiment(recipe, Planted(cpu, change), batches, batches)


@pytest.mark.parametrize("values", [[-1, -1e-7, 1, 2], [1, 1 - 1e-7, 1, 2]], ids=["relu", "pool"])
def test_the_references_follow_the_device_at_a_tie(cpu, values):
    experiment = near_a_tie(cpu, values, nudge=3e-7)
    assert checks.gradients(experiment).status is Status.PASSED
    assert checks.outputs(experiment).status is Status.PASSED


@pytest.mark.parametrize(
    ("values", "place"),
    [([-1, -0.01, 1, 2], "relu (ReLU) branch"), ([1, 0.99, 1, 2], "pool (max-pool) branch")],
)
def test_another_branch_far_from_a_tie_fails(cpu, values, place):
    assert place in failing_places(checks.outputs(near_a_tie(cpu, values, nudge=0.02)))


def cubed_output_experiment(make_model, device, batch):
    def train_step(model, batch, optimizer, device):
        loss = model(batch).pow(3).mean()
        device.backward(loss)
        device.step(optimizer)
        return loss

    recipe = checks.Recipe(
        make_model, lambda model: torch.optim.SGD(model.parameters(), 0.01), train_step
    )
    return checks.Experiment(recipe, device, [batch], [batch])


@pytest.mark.xla
class TestOnXla:
    def test_only_the_biased_variance_fails_and_is_recognized(self, xla):
        experiment = make_experiment(xla)
        results = {name: getattr(checks, name)(experiment) for name in checks.MODEL_CHECKS}
        assert [n for n, check in results.items() if check.status is not Status.PASSED] == [
            "buffers"
        ]
        [finding] = results["buffers"].findings
        assert finding.where == "batch_norm.running_var"
        assert finding.evidence["biased_variance_error"] < 1

    @pytest.mark.slow("selftest")
    def test_bf16_statistics_that_autocast_never_moves_are_a_fault_and_no_false_alarm(self, xla):
        change = named(HARMLESS, "weights kept in bf16")
        assert as_recipe(make_experiment(Planted(xla, change))) == {
            ("buffers", "batch_norm.running_mean"),
            ("buffers", "batch_norm.running_var"),
        }
        selftest = Selftest(xla)
        selftest.harmless = [selftest.trial(change)]
        check = selftest.false_alarms()
        assert check.status is Status.PASSED
        assert "never moves batch norm's statistics with: weights kept in bf16" in check.detail

    def test_the_biased_variance_hides_no_other_fault_in_the_same_buffer(self, xla):
        def drift(device, optimizer):
            device.device.step(optimizer)
            device.model.batch_norm.running_var.mul_(1.0005)

        late = Mutant("drift", step=drift, from_step=10)
        [finding] = checks.buffers(make_experiment(Planted(xla, late))).findings
        assert finding.evidence["biased_variance_error"] > 1

    def test_a_one_pass_variance_fails_and_is_told_from_a_larger_fault(self, xla):
        def make_model():
            return nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2))

        def evidence(device):
            # Far from zero, where the squares' mean and the mean's square all but cancel.
            batch = 100 + torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
            check = checks.gradients(cubed_output_experiment(make_model, device, batch))
            return {f.where: f.evidence["one_pass_variance_error"] for f in check.findings}

        assert 0 < max(evidence(xla).values()) <= 1
        assert evidence(Planted(xla, steps.scaled_gradient(0.1, "1.weight")))["1.weight"] > 1

    def test_a_one_pass_variance_explains_the_ties_that_it_tips_and_no_others(self, xla):
        def make_model():
            model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
            nn.init.ones_(model[0].bias)  # at the mean, no variance could tip a tie
            return model

        def shift(device):
            device.model[0].register_forward_hook(lambda _module, _inputs, out: out + 0.5)

        # The first image lies closely on both sides of the tie, so that any processor's rounding
        # tips some of it. That moves the statistics, and with them the tie, until they settle.
        batch = 60 + torch.randn(8, 8, 16, 16, generator=torch.Generator().manual_seed(0))
        for _ in range(20):
            deviation, mean = torch.std_mean(batch.double(), (0, 2, 3), correction=0)
            at_tie = (mean - deviation).view(8, 1, 1)
            batch[0] = at_tie + torch.linspace(-3e-3, 3e-3, 256).view(16, 16)

        def evidence(device):
            experiment = cubed_output_experiment(make_model, device, batch)
            [tie] = [f for f in checks.outputs(experiment).findings if f.where.endswith("branch")]
            return tie.evidence["one_pass_variance_error"]

        assert 0 < evidence(xla) <= 1
        assert evidence(Planted(xla, Mutant("a shifted batch norm", prepared=shift))) > 1

    def test_a_recompile_is_counted(self, xla):
        fault = dataclasses.replace(named(FAULTS, "a recompile each step"), from_step=12)
        check = checks.recompiles(make_experiment(Planted(xla, fault)))
        assert (check.status, check.where, check.measured) == (Status.FAILED, "step 12", 1)

    def test_a_fallback_is_named_unless_expected(self, xla):
        experiment = make_experiment(Planted(xla, named(FAULTS, "a fallback to the CPU")))
        check = checks.fallbacks(experiment)
        assert check.status is Status.FAILED
        assert "zeta" in check.where
        assert checks.fallbacks(experiment, expected=[check.where]).status is Status.PASSED

    def test_a_plain_move_unties_the_weights(self, xla, monkeypatch):
        monkeypatch.setattr(xla, "prepare_model", lambda model: model.to(xla.torch_device))
        experiment = make_experiment(xla)
        assert failing_places(checks.placement(experiment)) == {"head.weight"}
        assert "embedding.weight" in failing_places(checks.gradients(experiment))

    def test_a_model_left_on_the_cpu_fails_placement(self, xla, monkeypatch):
        monkeypatch.setattr(xla, "prepare_model", lambda model: model)
        monkeypatch.setattr(xla, "prepare_batch", lambda batch: batch)
        check = checks.placement(make_experiment(xla))
        assert {"linear.weight", "linear", "returned loss"} <= failing_places(check)
