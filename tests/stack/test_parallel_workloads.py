"""The notebooks that run under torchrun, each with one fault planted in its own code."""

from dataclasses import replace

import pytest

from kit.devices.cpu import Cpu
from kit.records import PINNED_VARIABLE
from kit.results import Status
from kit.workloads import parallel
from tests.stack.rank_support import start
from tests.stack.ray_support import ADAPTERS, WRONG_MODULE, Doubling, failures, first_run, notebook

pytestmark = pytest.mark.slow("ranks")

CLIP = "torch.nn.utils.clip_grad_norm_(wrapped.parameters(), max_norm)"
CLIP_EACH = "[torch.nn.utils.clip_grad_norm_(w, max_norm) for w in wrapped.parameters()]"
WEIGHTS = "return counts * distributed.get_world_size() / total"
STEP = "    wrapped, optimizer, schedule, setup = training\n"


@pytest.fixture(scope="module")
def ranks():
    with start() as started:
        yield started


@pytest.fixture(scope="module")
def fewer():
    with start(1) as started:
        yield started


@pytest.fixture
def made(ranks, monkeypatch):
    def job(name, edit=None):
        monkeypatch.setattr("kit.launch.torchrun.Ranks", lambda *_, **__: ranks)
        return notebook(name, edit, steps=3)["job"]

    return job


@pytest.fixture
def planted(ranks, made):
    def failed(name, edit=None, adapter=Cpu, **changes):
        experiment = parallel.TorchrunTraining(replace(made(name, edit), **changes), ranks)
        return failures(ranks.call(first_run(experiment, adapter))[0])

    return failed


def assert_failed(check, words=""):
    assert check.status is Status.FAILED, check.detail
    assert words in check.detail


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_references_do_not_repeat_an_adapters_fault(planted, adapter):
    failed = planted("llama-ddp", adapter=adapter)
    assert_failed(failed["matches-single"])
    if adapter is not Doubling:  # clipping hides that, but not from the run with SGD
        assert_failed(failed[ADAPTERS[adapter]])


def test_weights_that_are_damaged_as_they_are_sharded_fail(planted):
    edit = "    mesh = ", "    made.half().float()\n    mesh = "
    assert_failed(planted("llama-fsdp2", edit)["placement"], "changed its values")


def test_a_constant_factor_that_adam_and_clipping_hide_fails(planted):
    assert_failed(planted("llama-ddp", (WEIGHTS, "return counts / total"))["matches-single"])


def test_micro_batches_that_weigh_alike_despite_their_labels_fail(planted):
    failed = planted("llama-ddp", (WEIGHTS, "return torch.ones(len(window)) / len(window)"))
    assert_failed(failed["matches-single"])


def test_clipping_each_tensor_by_itself_fails(planted):
    assert_failed(planted("llama-ddp", (CLIP, CLIP_EACH))["clipping"])


def test_ranks_that_drop_the_same_values_fail(planted):
    edit = STEP, f"{STEP}    torch.manual_seed(schedule.last_epoch)\n"
    assert_failed(planted("llama-ddp", edit)["dropout"])


def test_a_loss_that_is_nan_only_in_the_whole_models_timed_steps_fails(planted):
    spoil = "    if len(wrapped.module.model.layers) > 1:\n"
    spoil += "        wrapped.module.lm_head.weight.data.fill_(torch.nan)\n"
    failed = planted("llama-ddp", (STEP, STEP + spoil), layers=1)
    assert failed["finite"].where == "the whole model's loss at step 1"


def test_a_gradient_that_is_wrong_only_in_the_whole_model_fails(planted):
    spoil = "    for weight in wrapped.module.model.layers[1:].parameters():\n"
    spoil += "        weight.register_hook(lambda g: g if g.dtype == torch.float64 else g * 1.01)\n"
    failed = planted("llama-ddp", (STEP, STEP + spoil), layers=1)
    assert failed["gradients"].detail.startswith("In the whole model")


def on_rank_one_at_step_five(code):
    return (
        STEP,
        f"{STEP}    if distributed.get_rank() and schedule.last_epoch == 4:\n        {code}\n",
    )


def test_weights_that_part_after_the_checked_steps_fail(planted):
    edit = on_rank_one_at_step_five("wrapped.module.model.norm.weight.data[0] += 1e-3")
    assert planted("llama-ddp", edit)["ranks-agree"].where == "rank 1: model.norm.weight"


def test_one_ranks_lost_loss_at_an_unchecked_step_fails(planted):
    edit = on_rank_one_at_step_five("window[0]['labels'].fill_(llama.IGNORED)")
    check = planted("llama-ddp", edit)["finite"]
    assert (check.where, check.detail[:7]) == ("loss at step 5", "Rank 1:")


def test_an_order_that_repeats_fails(planted):
    assert_failed(planted("llama-ddp", ("sampler.set_epoch(epoch)", "pass"))["shards"])


def test_a_fall_back_to_ddp_fails(planted):
    failed = planted("llama-ddp", ('Strategy("DDP")', 'Strategy("FSDP2")'))
    assert_failed(failed["sharded"], "FSDP2 was asked for, and DDP is in force")


def test_a_wrong_module_is_named(made, ranks):
    job = made("llama-ddp", ("    return made", WRONG_MODULE + "    return made"))
    experiment = parallel.TorchrunTraining(job, ranks, operators=False, equivalences=False)
    experiment.train()
    assert "layers.1.mlp" in repr(experiment.explain())


def test_a_checkpoint_that_loses_the_optimizers_state_fails(made, ranks, fewer):
    loading = "    set_state_dict("
    forget = '    [s["exp_avg"].zero_() for s in state["moments"]["state"].values()]\n'
    job = made("llama-fsdp2", (loading, forget + loading))
    options = {"operators": False, "equivalences": False, "fewer": fewer}
    experiment = parallel.TorchrunTraining(job, ranks, **options)
    experiment.train()
    (check,) = experiment.run_checks("resume")
    assert_failed(check, "exp_avg")
    assert {finding.where.split(":")[0] for finding in check.findings} == {
        "on 1 rank(s)",
        "on 2 rank(s)",
    }


def test_a_step_is_held_to_the_stack_before_the_overrides(made, ranks, tmp_path, monkeypatch):
    job = made("llama-fsdp2")
    parallel.TorchrunTraining(job, ranks).save_pinned(path := str(tmp_path / "pinned"))
    monkeypatch.setenv(PINNED_VARIABLE, path)

    def against_it(job):
        experiment = parallel.TorchrunTraining(job, ranks, operators=False, equivalences=False)
        experiment.train()
        return experiment.run_checks("matches-pinned")[0]

    assert against_it(job).status is Status.PASSED
    edit = "    mesh = ", "    made.model.norm.variance_epsilon = 1e-2\n    mesh = "
    assert_failed(against_it(made("llama-fsdp2", edit)))
