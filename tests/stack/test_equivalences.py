"""Each equivalence on a real Llama: green as it is, and red with one fault planted in it."""

import copy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import MethodType

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn.functional import cross_entropy

from kit import checks
from kit.checks.equivalences import ways
from kit.checks.equivalences.decoding import cache
from kit.checks.equivalences.judging import IN_FLOAT64, ON_DEVICE, BlindSpotError
from kit.checks.equivalences.pairs import Way, WayPair
from kit.checks.equivalences.script import reproducer
from kit.checks.equivalences.subject import plain_subject
from kit.checks.equivalences.verdict import _Runner, examine
from kit.errors import InputError
from kit.results import NOT_COMPARED, Status
from kit.workloads.models import whisper

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0}


def llama(kind=tf.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES | {"num_key_value_heads": 2} | settings))


def padded_batch():
    """Every row is padded, as in a real batch."""
    ids = torch.randint(3, 64, (4, 12), generator=torch.Generator().manual_seed(0))
    real = torch.arange(12) < torch.tensor([[11], [7], [9], [5]])
    return {"input_ids": ids * real, "attention_mask": real.long(), "labels": ids.where(real, -100)}


def outcome(name, model, device, batch=None):
    return examine(name, plain_subject(model, batch or padded_batch(), device))


def failing(check):
    return {finding.where.rpartition(", ")[2] for finding in check.findings}


def changed(change):
    """A Llama whose `forward` goes through `change(forward, inputs)`."""

    class Changed(tf.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **inputs):
            inputs |= {"input_ids": input_ids, "attention_mask": attention_mask}
            return change(super().forward, inputs | {"position_ids": position_ids})

    return llama(Changed)


@pytest.mark.parametrize("name", [name for name in checks.EQUIVALENCES if name != "merge"])
def test_llama_has_each(cpu, name):
    check = outcome(name, llama(), cpu).check()
    assert (check.status, check.evidence[NOT_COMPARED]) == (Status.PASSED, 0), check.detail


def test_later_tokens_that_are_seen_only_without_padding_fail_causal(cpu):
    def leaks(forward, inputs):
        mask = inputs["attention_mask"]
        if mask is not None and mask.all():
            inputs["attention_mask"] = torch.zeros(len(mask), 1, mask.shape[1], mask.shape[1])
        return forward(**inputs)

    check = outcome("causal", changed(leaks), cpu).check()
    assert failing(check) == {"no padding"}
    assert check.where.startswith("llama: ")
    assert "the fault is in the library's code" in check.detail
    evidence = check.findings[0].evidence
    assert evidence[IN_FLOAT64] == pytest.approx(check.measured, rel=1e-3)
    assert evidence[ON_DEVICE] < 1


def test_rows_within_a_window_are_tried_as_well_as_longer_ones(cpu):
    check = outcome("causal", llama(tf.MistralForCausalLM, sliding_window=8), cpu).check()
    assert "no padding, padding, no mask, rows within its window" in check.detail


def test_an_ignored_mask_fails_padding_on_the_left(cpu):
    model = changed(lambda forward, inputs: forward(**inputs | {"attention_mask": None}))
    assert failing(outcome("padding", model, cpu).check()) == {"left padding"}


def test_a_fault_that_the_cpu_does_not_have_is_put_down_to_the_device(cpu, monkeypatch):
    def prepare_model(model):
        model.lm_head.register_forward_hook(
            lambda *call: call[-1] * (1 + (len(call[-1]) > 1) / 100)
        )
        return model

    monkeypatch.setattr(cpu, "prepare_model", prepare_model)
    check = outcome("padding", llama(), cpu).check()
    assert check.measured == pytest.approx(0.01, rel=0.01)
    assert "the fault is the device's" in check.detail


def test_an_option_that_only_eager_attention_heeds_fails_attention(cpu, monkeypatch):
    model = llama(tf.GPT2LMHeadModel, scale_attn_by_inverse_layer_idx=True)
    assert outcome("attention", model, cpu).check().status is Status.PASSED
    usual = nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        nn.functional, usual.__name__, lambda *args, scale, **options: usual(*args, **options)
    )
    assert "no padding" in failing(outcome("attention", model, cpu).check())


def test_a_layer_that_is_not_the_same_when_run_again_fails_checkpointing(cpu):
    class Drifting(nn.SiLU):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            return super().forward(inputs * self.calls)

    model = llama()
    model.model.layers[0].mlp.act_fn = Drifting()
    assert "reentrant" in failing(outcome("checkpointing", model, cpu).check())


def test_a_cache_that_beams_do_not_reorder_fails_only_there(cpu, monkeypatch):
    monkeypatch.setattr(tf.Cache, "reorder_cache", lambda *_: None)
    assert failing(outcome("cache", llama(), cpu).check()) == {"beams"}


def test_a_window_that_decoding_forgets_fails_cache(cpu):
    class Forgetful(tf.MistralForCausalLM):
        def generate(self, **inputs):
            self.config.sliding_window = None
            return super().generate(**inputs)

    check = outcome("cache", llama(Forgetful, sliding_window=40), cpu).check()
    assert "past a window's edge" in failing(check)


def test_a_window_beyond_every_row_is_said_to_be(cpu):
    check = outcome("causal", llama(tf.MistralForCausalLM, sliding_window=4096), cpu).check()
    assert "No row reaches the edge of its window of 4096 tokens." in check.detail


def test_documents_that_see_each_other_fail_packing(cpu):
    def one_document(forward, inputs):
        return forward(**inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])})

    assert failing(outcome("packing", changed(one_document), cpu).check()) == {"two documents"}


def with_loss(formula):
    def change(forward, inputs):
        result = forward(**inputs)
        result.loss = formula(result, inputs["labels"])
        return result

    return changed(change)


def test_labels_that_are_shifted_twice_fail_loss(cpu):
    model = with_loss(lambda out, labels: cross_entropy(out.logits[:, :-2].mT, labels[:, 2:]))
    assert outcome("loss", model, cpu).check().status is Status.FAILED


def test_a_loss_of_the_users_own_making_is_not_judged(cpu):
    model = with_loss(lambda out, _: out.loss + 0.1 * out.logits.square().mean())
    check = outcome("loss", model, cpu).check()
    assert check.status is Status.SKIPPED
    assert "by another formula" in check.detail


def test_a_weight_that_is_not_saved_fails_reload(cpu):
    model = llama()
    model.model.norm.weight.data += 0.5
    model._keys_to_ignore_on_save = ["model.norm.weight"]
    check = outcome("reload", model, cpu).check()
    assert failing(check) == {"loaded"}
    assert "model.norm.weight" in check.detail


def test_a_save_that_freezes_the_live_model_fails_reload(cpu):
    class Freezing(tf.LlamaForCausalLM):
        def save_pretrained(self, folder):
            super().save_pretrained(folder)
            self.lm_head.requires_grad_(False)

    check = outcome("reload", llama(Freezing), cpu).check()
    assert failing(check) == {"saved"}
    assert "trainability of lm_head.weight" in check.detail


def test_a_head_that_a_script_swapped_is_no_fault_of_loading(cpu):
    model = llama()
    model.lm_head = nn.Sequential(nn.Linear(32, 64))
    check = outcome("reload", model, cpu).check()
    assert check.status is Status.PASSED
    assert "other modules than its configuration makes" in check.detail


@pytest.mark.parametrize("start", [True, "pissa"])
def test_a_fresh_adapter_reloads_and_merges_and_a_lost_scale_fails(cpu, monkeypatch, start):
    import peft
    from peft.tuners.lora import Linear

    settings = peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=start, task_type="CAUSAL_LM")
    model = peft.get_peft_model(llama(), settings)
    for name in ("reload", "merge"):
        check = outcome(name, model, cpu).check()
        assert (check.status, check.evidence[NOT_COMPARED]) == (Status.PASSED, 0), check.detail
    usual = Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *args: usual(*args) / 4)
    assert failing(outcome("merge", model, cpu).check()) == {"merged"}


def with_a_late_padding_token():
    model = llama(pad_token_id=None)
    model.config.pad_token_id = int(padded_batch()["input_ids"][1, 2])
    return model


def with_a_swapped_layer():
    model = llama()
    model.model.layers[0].mlp.act_fn = nn.Tanh()
    return model


def with_adapter(kind, model, **settings):
    import peft

    return peft.get_peft_model(model, getattr(peft, kind)(**settings))


AS_SCRIPTS_LEAVE_THEM = {
    "in bf16": lambda: llama().bfloat16(),
    "a late padding token": with_a_late_padding_token,
    "a swapped layer": with_a_swapped_layer,
    "a learned prompt": lambda: with_adapter(
        "PromptTuningConfig", llama(), task_type="CAUSAL_LM", num_virtual_tokens=3
    ),
    "a head beside the adapter": lambda: with_adapter(
        "LoraConfig", llama(tie_word_embeddings=True), modules_to_save=["lm_head"]
    ),
}


@pytest.mark.parametrize("name", AS_SCRIPTS_LEAVE_THEM)
def test_what_a_script_does_to_its_model_raises_no_alarm(cpu, name):
    subject = plain_subject(AS_SCRIPTS_LEAVE_THEM[name](), padded_batch(), cpu)
    found = {name: examine(name, subject).check() for name in checks.EQUIVALENCES}
    assert [check.detail for check in found.values() if check.findings] == []
    assert {found[name].status for name in ("attention", "loss", "reload")} == {Status.PASSED}


def test_long_prompts_whose_labels_are_ignored_still_leave_a_loss(cpu):
    ids = torch.randint(3, 64, (2, 60))
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(60) // 10 == 4, -100)}
    for name in ("loss", "checkpointing"):
        assert outcome(name, llama(), cpu, batch).check().status is Status.PASSED


def test_a_model_that_draws_noise_in_evaluation_is_not_accused(cpu):
    def noisy(forward, inputs):
        result = forward(**inputs)
        result.logits = result.logits + torch.randn(result.logits.mT.shape).mT
        return result

    check = outcome("padding", changed(noisy), cpu).check()
    assert check.status is Status.SKIPPED
    assert "draws random numbers" in check.detail


def test_experts_whose_scores_tie_exactly_raise_no_alarm(cpu):
    model = llama(tf.MixtralForCausalLM, num_local_experts=4)
    for name, weight in model.named_parameters():
        if name.endswith("gate.weight"):
            weight.data[:] = weight.data[0]
    assert outcome("padding", model, cpu).check().status is Status.PASSED


@pytest.mark.parametrize(
    ("kind", "name", "reason"),
    [
        (tf.BertForMaskedLM, "causal", "bidirectional"),
        (tf.BertLMHeadModel, "causal", "bidirectional"),
        (tf.FNetForMaskedLM, "padding", "no attention mask"),
        (tf.ConvBertForMaskedLM, "padding", "convolution"),
        (tf.MambaForCausalLM, "packing", "promises no packing"),
    ],
)
def test_an_honest_exception_is_skipped_with_its_reason(cpu, kind, name, reason):
    check = outcome(name, llama(kind, embedding_size=32), cpu).check()
    assert (check.status, check.applicable) == (Status.SKIPPED, False)
    assert reason in check.detail


def test_what_raises_on_the_cpu_too_cannot_be_judged_though_another_pair_agrees(cpu):
    def crashes(forward, inputs):
        if not inputs["attention_mask"][0, 0]:
            raise NotImplementedError("not on the left")
        return forward(**inputs)

    check = outcome("padding", changed(crashes), cpu).check()
    assert (check.status, failing(check)) == (Status.ERROR, {"left padding"})
    assert check.detail.startswith("It cannot be judged. The kit's own call")
    assert "NotImplementedError: not on the left" in check.detail


@pytest.mark.parametrize("part", ["rows.Batches.padded", "judging.differences", "judging.Twin"])
def test_a_crash_of_the_kits_own_cannot_be_judged(cpu, monkeypatch, part):
    def slightly_off(forward, inputs):  # so that float64 is asked
        result = forward(**inputs)
        result.logits = result.logits * (1 + len(result.logits) / 2000)
        return result

    monkeypatch.setattr(f"kit.checks.equivalences.{part}", lambda *_: 1 / 0)
    check = outcome("padding", changed(slightly_off), cpu).check()
    assert check.status is Status.ERROR
    assert all(words in check.detail for words in ("cannot be judged", "kit", "ZeroDivisionError"))


def test_a_device_that_raises_fails_though_its_tensors_are_the_cpus(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "prepare_batch", lambda _: 1 / 0)
    check = outcome("causal", llama(), cpu).check()
    assert check.status is Status.FAILED
    assert "on the device it raises ZeroDivisionError" in check.detail


def test_outputs_that_only_the_device_makes_zero_fail(cpu, monkeypatch):
    def prepare_model(model):
        model.lm_head.register_forward_hook(lambda *call: call[-1] * 0)
        return model

    monkeypatch.setattr(cpu, "prepare_model", prepare_model)
    assert outcome("causal", llama(), cpu).check().status is Status.FAILED


def test_a_way_that_the_library_refuses_in_so_many_words_is_not_compared(cpu):
    subject = plain_subject(llama(), padded_batch(), cpu)
    plain = Way(ways.forward, {"inputs": padded_batch()})
    unknown = replace(plain, change=partial(ways.switched, attention="unheard_of"))
    with pytest.raises(BlindSpotError, match="transformers refuses it: ValueError"):
        _Runner(subject).measured(WayPair("attention", "", plain, unknown))


def test_a_forward_that_a_trainer_patched_is_left_off_with_its_keywords(cpu):
    """As TRL does it: the patch closes over the live model, and its keyword needs labels."""
    live = llama()
    usual = live.forward

    def fused(self, *, fused_head=False, **inputs):
        return usual(**inputs | ({"labels": inputs["labels"]} if fused_head else {}))

    live.forward = MethodType(fused, live)
    subject = plain_subject(copy.deepcopy(live), padded_batch() | {"fused_head": True}, cpu)
    found = [examine(name, subject).check() for name in ("padding", "cache", "packing")]
    assert all(found) and all("is left off" in check.detail for check in found)
    assert all(weight.grad is None for weight in live.parameters())


def own_classifier(returns):
    class Own(tf.BertPreTrainedModel):
        def __init__(self, config, classes):
            super().__init__(config)
            self.bert, self.head = tf.BertModel(config), nn.Linear(32, classes)

        def forward(self, input_ids, attention_mask=None, labels=None):
            return returns(self.head(self.bert(input_ids, attention_mask).pooler_output), labels)

    return Own(tf.BertConfig(**SIZES), 2), padded_batch() | {"labels": torch.tensor([0, 1, 1, 0])}


def strict_llama():
    class Strict(tf.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            return super().forward(input_ids=input_ids, labels=labels)

    return llama(Strict), {key: padded_batch()[key] for key in ("input_ids", "labels")}


USERS_OWN = {
    "one tensor": lambda: own_classifier(lambda logits, _: logits),
    "a tuple, always with a loss": lambda: own_classifier(lambda z, y: (cross_entropy(z, y), z)),
    "only a loss": lambda: own_classifier(cross_entropy),
    "few arguments": strict_llama,
    "few positions": lambda: (llama(tf.GPT2LMHeadModel, n_positions=12), padded_batch()),
}


@pytest.mark.parametrize("name", USERS_OWN)
def test_a_right_model_of_the_users_own_making_is_judged_without_an_error(cpu, name):
    subject = plain_subject(*USERS_OWN[name](), cpu)
    found = {name: examine(name, subject).check() for name in checks.EQUIVALENCES}
    assert [check.detail for check in found.values() if check.findings] == []
    assert found["checkpointing"] and found["reload"]


@pytest.mark.parametrize("fault", ["outputs", "saved weights"])
def test_a_devices_fault_shows_beside_a_librarys_in_loading(cpu, monkeypatch, fault):
    """Mamba's weights shrink at every load, which a known entry excuses."""

    def prepare_model(model):
        if fault == "outputs":
            model.lm_head.register_forward_hook(lambda *call: call[-1] * 1.01)
        else:
            model.backbone.norm_f.weight.data[0] += 1e-6
        return model

    def loaded():
        model = llama(tf.MambaForCausalLM, rescale_prenorm_residual=True)
        return next(f for f in outcome("reload", model, cpu).findings if f.where.endswith("loaded"))

    alone = loaded()
    monkeypatch.setattr(cpu, "prepare_model", prepare_model)
    beside = loaded()
    assert alone.measured == beside.measured > 0.2
    assert alone.evidence[ON_DEVICE] <= 1 < beside.evidence[ON_DEVICE]


def experiment_on(make_model, device, **options):
    def train_step(model, batch, optimizer, device):
        device.backward(loss := model(**batch).loss)
        device.step(optimizer)
        return loss

    recipe = checks.Recipe(make_model, lambda m: torch.optim.SGD(m.parameters(), 0.1), train_step)
    return checks.Experiment(recipe, device, [padded_batch()], [padded_batch()], **options)


def test_the_model_is_found_inside_a_wrapper_and_left_as_it_was(cpu):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, input_ids, attention_mask, labels):
            return self.inner(input_ids, attention_mask, labels=labels)

    experiment = experiment_on(Wrapper, cpu)
    before = copy.deepcopy(experiment.recipe.initial_model.state_dict())
    generator = torch.get_rng_state()
    (check,) = checks.equivalence_checks(experiment, "cache")
    assert check.status is Status.PASSED
    assert experiment.subject.tokens_per_second > 0
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(experiment.recipe.initial_model.state_dict(), before)


def test_a_step_that_the_kit_cannot_follow_to_its_model_cannot_be_judged(cpu, monkeypatch):
    monkeypatch.setattr("kit.checks.equivalences.verdict.subject_of", lambda *_: 1 / 0)
    found = checks.equivalence_checks(experiment_on(llama, cpu))
    assert {check.status for check in found} == {Status.ERROR}


def test_they_can_be_switched_off_and_a_misspelt_one_is_refused(cpu):
    experiment = experiment_on(llama, cpu, equivalences=False)
    assert {check.applicable for check in checks.equivalence_checks(experiment)} == {False}
    with pytest.raises(InputError, match="Did you mean 'padding'"):
        checks.equivalence_checks(experiment, "pading")


@pytest.mark.e2e
def test_a_script_shows_the_fault_without_the_kit_and_only_a_real_one_is_offered(cpu, tmp_path):
    # RoBERTa counts positions from its padding token on, and `generate` from zero.
    model = llama(tf.RobertaForCausalLM, is_decoder=True)
    failure = outcome("cache", model, cpu).failing[0]
    settings = SIZES | {"is_decoder": True}
    source = (
        f"import transformers as tf\nmodel = tf.RobertaForCausalLM(tf.RobertaConfig(**{settings}))"
    )
    mended = f"{source}\nmodel.roberta.embeddings.position_embeddings.register_forward_hook("
    mended += "lambda *call: call[-1] * 0)"
    assert reproducer("", failure, model, mended, cpu, against_float64=False) is None
    files = reproducer("", failure, model, source, cpu, against_float64=False)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-I", "reproduce.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout[:13]) == (1, "WRONG: logits"), done.stderr


@pytest.mark.xla
@pytest.mark.e2e
def test_a_tied_model_is_saved_from_xla(xla):
    check = outcome("reload", llama(tie_word_embeddings=True), xla).check()
    assert (check.status, check.evidence[NOT_COMPARED]) == (Status.PASSED, 0), check.detail


@pytest.mark.xla
@pytest.mark.e2e
def test_what_concerns_only_library_code_compiles_nothing_and_says_so(xla):
    subject, before = plain_subject(llama(), padded_batch(), xla), xla.compilations()
    subject.spares_compiler = True
    check = examine("attention", subject).check()
    assert check and "On the CPU" in check.detail and xla.compilations() == before
    assert "On the CPU" not in examine("checkpointing", subject).check().detail
    assert xla.compilations() > before


@pytest.mark.xla
@pytest.mark.slow("models")
def test_whisper_generates_on_xla_with_nothing_left_to_compile_at_each_read(xla):
    """Its `generate` reads each row of each layer's cache on its own."""
    import torch_xla

    plan = whisper.make_plan("tiny")
    model = tf.WhisperForConditionalGeneration(whisper.make_config(plan, layers=1))
    batch = {"input_features": torch.randn(2, 16, 200), "labels": torch.randint(4, 32, (2, 12))}
    way = next(p for p in cache(plain_subject(model, batch, xla)) if "window" in p.name).second
    placed, pending = way.model_on(xla, model), []
    placed.register_forward_hook(
        lambda _, __, out: pending.append(torch_xla._XLAC._get_xla_tensors_text([out.logits]))
    )
    way.run(placed, xla.prepare_batch)
    assert pending and not any("softmax" in graph for graph in pending)


@pytest.mark.xla
@pytest.mark.e2e
def test_an_index_that_only_xla_lets_pass_accuses_nobody(xla):
    def with_a_lost_row(model, inputs):
        return {"logits": ways.forward(model, inputs)["logits"][torch.tensor([0, 1, 9, 3])]}

    subject = plain_subject(llama(), padded_batch(), xla)
    first, second = (
        Way(way, {"inputs": padded_batch()}) for way in (ways.forward, with_a_lost_row)
    )
    with pytest.raises(IndexError):  # which `examine` reports as the kit's own
        _Runner(subject).measured(WayPair("rows", "", first, second))
