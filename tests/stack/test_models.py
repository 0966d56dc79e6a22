from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch

from kit import checks
from kit.data import make_loader
from kit.errors import AbsentError, InputError
from kit.results import Status
from kit.selftest.planted import Mutant, Planted
from kit.workloads.models import bert, llama, resnet, sd2, sizing, t5
from kit.workloads.models.activations import activations


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_full_is_the_published_size():
    with torch.device("meta"):
        assert parameter_count(llama.make_skeleton(llama.make_plan("full"))) == 6_738_415_616
        assert parameter_count(sd2.make_skeleton(sd2.make_plan("full")).unet) == 865_910_724


def test_a_size_that_cannot_fit_is_refused_with_the_estimate(cpu, monkeypatch):
    monkeypatch.setattr(sizing, "host_memory", lambda: 24e9)
    plan = llama.make_plan("full")
    with pytest.raises(InputError, match=r"6,738,415,616 parameters.* \d{3}\.\d GB .* 24\.0 GB"):
        sizing.fit(plan, partial(llama.make_skeleton, plan), cpu)


@pytest.mark.parametrize(("family", "memory"), [(llama, 400e9), (sd2, 80e9)])
def test_parity_is_cut_to_the_first_layers_where_float64_cannot_fit(
    cpu, monkeypatch, family, memory
):
    monkeypatch.setattr(sizing, "host_memory", lambda: memory)
    plan = family.make_plan("full")
    fit = sizing.fit(plan, partial(family.make_skeleton, plan), cpu)
    assert "first 2 layers at full width" in fit.scope.caveats[0]
    recipe = checks.Recipe(partial(family.make_skeleton, plan), None, None)
    with torch.device("meta"):
        whole, cut = recipe.make_model(), fit.parity_recipe(recipe).make_model()
    assert parameter_count(cut) < 0.6 * parameter_count(whole)
    assert next(cut.parameters()).shape == next(whole.parameters()).shape


@pytest.mark.slow
def test_the_references_activations_count_on_a_host_that_could_hold_their_weights(cpu, monkeypatch):
    plan = llama.make_plan("full")
    monkeypatch.setattr(cpu, "own_memory", lambda: 32e9)  # a TPU v4-8
    fit = partial(sizing.fit, plan, partial(llama.make_skeleton, plan), cpu, 4, attention="eager")
    monkeypatch.setattr(sizing, "host_memory", lambda: 400e9)
    assert fit().parity_layers == 2
    monkeypatch.setattr(sizing, "host_memory", lambda: 192e9)
    with pytest.raises(InputError, match=r"kit's own .* at least 2\d\d\.\d GB .* batch_size"):
        _ = fit().parity_layers
    with pytest.raises(AbsentError, match="kit's own"):  # so a recipe's steps are still sampled
        fit().parity_recipe(checks.Recipe(None, None, None)).make_model()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "attention"),
    [(llama, "sdpa"), (llama, "eager"), (bert, "sdpa"), (resnet, None), (t5, None)],
)
def test_activations_are_near_the_peak_of_a_real_pass(family, attention):
    plan = replace(family.make_plan("tiny"), length=256 if family is llama else 32, batch_size=64)
    with torch.device("meta"):
        estimate = 8 * activations(family.make_skeleton(plan), plan, attention)
    model = family.make_skeleton(plan).double().eval()
    if attention:
        model.set_attn_implementation(attention)
    batch = {model.main_input_name: torch.ones(64, plan.length, dtype=torch.long)}
    if family is resnet:
        batch = {"pixel_values": torch.ones(64, model.config.num_channels, 32, 32).double()}
    elif family is t5:
        batch["decoder_input_ids"] = batch["input_ids"]
    with torch.profiler.profile(profile_memory=True) as profile:
        model(**batch).logits.log_softmax(-1).sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    print(estimate / peak)
    assert 0.7 < estimate / peak < 1.3


def test_text_rows_are_padded_unequally_and_follow_the_seed():
    for family in (bert, llama):
        plan = family.make_plan("tiny")
        rows = partial(family.make_data, plan, family.make_tokenizer(plan))
        masks = torch.stack([row["attention_mask"] for row in rows(0).train])
        assert len(masks.sum(1).unique()) > 2
        torch.testing.assert_close(rows(0).held_out, rows(0).held_out)
        assert not torch.equal(rows(0).train[0]["input_ids"], rows(1).train[0]["input_ids"])
    assert all(((r["labels"] == -100) == (r["attention_mask"] == 0)).all() for r in rows(0).train)


def test_a_classifier_that_predicts_wrongly_fails_accuracy(cpu):
    plan = resnet.make_plan("tiny")
    rows = resnet.make_data(plan, 0)

    def train_step(model, batch, optimizer, device):
        loss = model(**batch).loss
        device.backward(loss)
        device.step(optimizer)
        return loss

    def accuracy(device):
        sgd = lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)  # noqa: E731
        recipe = checks.Recipe(partial(resnet.make_skeleton, plan), sgd, train_step)
        loaders = [make_loader(split, plan.batch_size) for split in rows]
        return checks.accuracy(checks.Experiment(recipe, device, *loaders), plan.accuracy).status

    no_updates = Mutant("no updates", step=lambda _, optimizer: optimizer.zero_grad())
    assert accuracy(cpu) is Status.PASSED
    assert accuracy(Planted(cpu, no_updates)) is Status.FAILED
