"""Where a fault is, and whose."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from kit import checks
from kit.data import make_loader
from kit.records import FILES_VARIABLE, PINNED_VARIABLE, RECORDS_VARIABLE, read_evidence
from kit.results import Status
from kit.selftest import steps
from kit.selftest.planted import Mutant, Planted
from kit.selftest.subject import make_experiment
from kit.watcher.operators.confirming import shows_fault
from kit.watcher.operators.keeping import keep
from kit.workloads.models import llama


@pytest.fixture
def evidence(tmp_path, monkeypatch):
    monkeypatch.setenv(RECORDS_VARIABLE, str(tmp_path / "records"))
    monkeypatch.setenv(FILES_VARIABLE, str(tmp_path))
    monkeypatch.setenv("KIT_PRIVATE", str(tmp_path / "private"))
    return partial(read_evidence, tmp_path / "records")


@pytest.fixture
def tried(monkeypatch):
    """The scripts that the kit tries. They run in this process, which saves their imports."""
    scripts = []
    monkeypatch.setattr(
        "kit.checks.locating.reproducer.shows_fault",
        lambda files, _: scripts.append(files) or shows_fault(files, in_this_process=True),
    )
    return scripts


def reproduce(script):
    """Runs it where the kit cannot be imported."""
    assert "import kit" not in script.read_text()
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, script]
    return subprocess.run(command, cwd=script.parent, env=variables, capture_output=True, text=True)


def errors_of(output, name):
    line = next(line for line in output.splitlines() if line.startswith(name))
    return [float(figure) for figure in line[40:].partition("<-")[0].split()]


def tiny_llama(device):
    plan = llama.make_plan("tiny", steps=2)
    rows = llama.make_data(plan, llama.make_tokenizer(plan), 0)

    def train_step(model, batch, optimizer, device):
        loss = model(**batch).loss
        device.backward(loss)
        device.step(optimizer)
        return loss

    adamw = lambda model: torch.optim.AdamW(model.parameters())  # noqa: E731
    recipe = checks.Recipe(partial(llama.make_skeleton, plan), adamw, train_step)
    return checks.Experiment(recipe, device, *(make_loader(split, 8) for split in rows))


def test_nothing_is_searched_when_parity_passes(cpu, evidence, tmp_path):
    assert "No output, gradient or buffer differs" in repr(checks.explain(make_experiment(cpu)))
    assert evidence().location is None
    assert not (tmp_path / "reproducer").exists()


def test_a_fault_inside_a_library_module_is_located_and_rebuilt(cpu, evidence, tried, tmp_path):
    def wrong_scale(device):
        device.model.model.layers[1].self_attn.scaling *= 1.05

    checks.explain(tiny_llama(Planted(cpu, Mutant("scale", prepared=wrong_scale))))
    location = evidence().location
    assert (location.module, location.direction) == ("model.layers.1.self_attn", "forward")
    # The fault was the planted device's, so only the record of it differs from float64.
    assert location.reproducer is None and "No script is offered" in location.detail
    assert not (tmp_path / "reproducer").exists() and not (tmp_path / "private").exists()
    keep(tried[-1], tmp_path / "tried")
    result = reproduce(tmp_path / "tried/reproduce.py")
    now, recorded = errors_of(result.stdout, "output/0")
    assert now < 1e-5 < 1e-3 < recorded
    assert result.returncode == 0


def test_a_backward_fault_is_not_blamed_on_the_tied_output_layer(cpu, evidence, tried):
    def doubled_backward(module, x):
        return type(module).forward(module, 2 * x - x.detach())

    fault = Mutant("backward", module="model.layers.0.mlp.act_fn", forward=doubled_backward)
    checks.explain(tiny_llama(Planted(cpu, fault)))
    assert (evidence().location.module, evidence().location.direction) == (fault.module, "backward")


@pytest.mark.xla
def test_the_script_shows_xlas_biased_variance_live(xla, evidence, tmp_path):
    checks.explain(make_experiment(xla))
    assert evidence().location.module == "batch_norm"
    result = reproduce(tmp_path / evidence().location.reproducer)
    assert "runs on made-up numbers" in evidence().location.detail
    assert errors_of(result.stdout, "own/running_var")[0] > 1e-4
    assert result.returncode == 1


class TestMatchesPinned:
    @pytest.fixture(autouse=True)
    def pinned(self, cpu, tmp_path, monkeypatch):
        make_experiment(cpu).save_pinned(str(tmp_path / "pinned"))
        monkeypatch.setenv(PINNED_VARIABLE, str(tmp_path / "pinned"))

    def test_it_uses_the_pinned_weights_and_batch(self, cpu, evidence):
        assert checks.matches_pinned(make_experiment(cpu, seed=1)).status is Status.PASSED
        assert evidence().blame.sentence == "Neither side changed the result."

    def test_a_library_wrong_on_every_device_fails_it_alone(self, cpu, evidence):
        experiment = make_experiment(cpu)
        experiment.recipe.initial_model.layer_norm.eps = 1e-3
        assert checks.gradients(experiment).status is Status.PASSED
        assert checks.matches_pinned(experiment).status is Status.FAILED
        assert "libraries changed the result" in evidence().blame.sentence

    def test_another_optimizer_default_fails_it(self, cpu):
        experiment = make_experiment(cpu)
        experiment.recipe.make_optimizer = lambda m: torch.optim.Adam(m.parameters(), lr=0.03)
        check = checks.matches_pinned(experiment)
        assert check.findings
        assert all(finding.where.endswith("(update)") for finding in check.findings)

    def test_a_lost_tie_fails_it(self, cpu):
        experiment = make_experiment(cpu)
        head = experiment.recipe.initial_model.head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        assert checks.matches_pinned(experiment).where == "head.weight"

    def test_a_weight_that_begins_to_train_is_named_as_such(self, cpu):
        experiment = make_experiment(cpu)
        experiment.recipe.initial_model.positions.requires_grad = True
        (finding,) = checks.matches_pinned(experiment).findings
        assert finding.detail == "positions was frozen before the overrides, and trains with them."

    def test_a_frozen_weight_may_become_a_buffer(self, cpu):
        experiment = make_experiment(cpu)
        model = experiment.recipe.initial_model
        model.register_buffer("positions", model._parameters.pop("positions").data)
        assert checks.matches_pinned(experiment).status is Status.PASSED

    def test_weights_that_cannot_be_paired_are_an_error_and_blame_nobody(self, cpu, evidence):
        experiment = make_experiment(cpu, seed=1)
        model = experiment.recipe.initial_model
        model.linear = torch.nn.Sequential(model.linear)
        check = checks.matches_pinned(experiment)
        assert check.status is Status.ERROR
        assert "linear.weight and 1 more cannot be paired" in check.detail
        assert evidence().blame is None

    def test_a_device_fault_is_put_on_the_device(self, cpu, evidence):
        experiment = make_experiment(Planted(cpu, steps.scaled_gradient(0.01)))
        assert checks.matches_pinned(experiment).status is Status.PASSED
        blame = evidence().blame
        assert (blame.old_device, blame.new_cpu, blame.new_device) == ("passed", "passed", "failed")
        assert "cpu side is at fault" in blame.sentence
