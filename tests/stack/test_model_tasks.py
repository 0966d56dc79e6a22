"""A workload trains all of the user's model, at the depth that it states, or refuses it."""

from functools import partial

import pytest
import torch
import transformers

from benchmarks.cells import run_notebook
from kit.errors import InputError
from kit.replay.layers import stacks
from kit.results import Status
from kit.workloads.models import bert, llama, resnet, sd2, sizing, t5, whisper
from kit.workloads.models.building import build_model
from kit.workloads.models.own import Own
from kit.workloads.readers import audio, texts

WORKLOADS = {"llama": llama, "bert": bert, "resnet": resnet, "t5": t5, "whisper": whisper}
WIDTH = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 64}
SIDES = {"d_model": 16, "vocab_size": 64, "pad_token_id": 0, "decoder_start_token_id": 2} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in [("layers", 3), ("attention_heads", 2), ("ffn_dim", 16)]
}


def configured(folder, head, **settings):
    """A folder with no weights: a plan needs none."""
    config = getattr(transformers, head).config_class(**settings)
    config.architectures = [head]
    config.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("head", "settings", "wrong", "reason", "right"),
    [
        ("WhisperForConditionalGeneration", {}, "llama", "would lose its encoder", "whisper"),
        ("WhisperForConditionalGeneration", {}, "t5", "has no such head", "whisper"),
        ("BartForConditionalGeneration", SIDES, "llama", "would lose its encoder", "t5"),
        ("MarianMTModel", SIDES, "llama", "would lose its encoder", "t5"),
        ("BartForCausalLM", SIDES, "t5", "was saved without the encoder", "llama"),
        ("Wav2Vec2ForCTC", WIDTH, "bert", "has no such head", "whisper"),
        ("GPT2LMHeadModel", WIDTH, "whisper", "has no such head", "llama"),
        ("BertForSequenceClassification", WIDTH, "resnet", "has no such head", "bert"),
    ],
)
def test_a_refusal_names_the_workload_that_takes_it(tmp_path, head, settings, wrong, reason, right):
    own = Own(configured(tmp_path, head, **settings), layers=1)
    with pytest.raises(InputError, match=f"{reason}.* Use the workload {right}\\.$"):
        WORKLOADS[wrong].make_plan("tiny", own=own)
    assert WORKLOADS[right].make_plan("tiny", own=own).size == "custom"


def test_where_no_workload_trains_all_of_it_the_refusal_says_so(tmp_path):
    own = Own(configured(tmp_path, "CLIPModel"))
    for family in (resnet, sd2):
        with pytest.raises(InputError, match=r"No workload trains all of it.*types=clip"):
            family.make_plan("tiny", own=own)


@pytest.mark.parametrize(
    ("workload", "head", "settings", "depths"),
    [
        ("whisper", "WhisperForConditionalGeneration", {}, [1, 1]),
        ("whisper", "Wav2Vec2ForCTC", WIDTH, [7, 1]),  # the convolutions stay
        ("t5", "T5ForConditionalGeneration", {}, [1, 1]),
        ("t5", "BartForConditionalGeneration", SIDES, [1, 1]),
        ("llama", "BartForCausalLM", SIDES, [1]),
    ],
)
def test_layers_cuts_every_side(tmp_path, workload, head, settings, depths):
    family = WORKLOADS[workload]
    plan = family.make_plan("tiny", own=Own(configured(tmp_path, head, **settings), layers=1))
    [caveat] = sizing.scope_of(plan, partial(family.make_skeleton, plan)).caveats
    assert "cut to a depth of 1" in caveat
    with torch.device("meta"):
        assert list(map(len, stacks(family.make_skeleton(plan)).values())) == depths


def test_a_model_that_ignores_the_cut_is_refused(tmp_path):
    plan = llama.make_plan("tiny", own=Own(configured(tmp_path, "GPT2LMHeadModel", **WIDTH), 1))

    def stubborn(layers):
        model = llama.make_skeleton(plan, 3)
        model.config.n_layer = min(layers, 3)
        return model

    with pytest.raises(InputError, match="keeps its 3 layers"):
        sizing.scope_of(plan, stubborn)


def saved(folder, head, **settings):
    kind = getattr(transformers, head)
    kind(kind.config_class(**settings)).save_pretrained(folder)
    words = [*audio.NOTES, *(row["text"] for row in texts.reviews(50, seed=0))]
    texts.word_tokenizer(words).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("head", "asked", "used"),
    [
        ("RoFormerForCausalLM", "sdpa", "eager"),
        ("GPT2LMHeadModel", "sdpa", "sdpa"),
        ("GPT2LMHeadModel", "eager", "eager"),
    ],
)
def test_a_model_gets_the_attention_that_it_has(tmp_path, head, asked, used):
    plan = llama.make_plan("tiny", own=Own(saved(tmp_path, head, **WIDTH, is_decoder=True)))
    auto, config = transformers.AutoModelForCausalLM, llama.make_config(plan)
    model = build_model(auto, config, plan, attn_implementation=asked)
    assert model.config._attn_implementation == used


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_batches_have_one_shape_and_unequal_padding_that_the_loss_ignores(cpu, name):
    notebook = run_notebook(name, "batches")
    batches, end = notebook["batches"], notebook["tokenizer"].eos_token_id
    assert len({tuple(tensor.shape for tensor in batch.values()) for batch in batches}) == 1
    labels = torch.cat([batch["labels"] for batch in batches])
    counts = (labels != -100).sum(1)
    assert len(counts.unique()) > 2
    assert (labels[torch.arange(len(labels)), counts - 1] == end).all()


def assert_sound(notebook):
    results = notebook["validation"].results
    assert not {
        n: c.detail for n, c in results.items() if c.status in (Status.FAILED, Status.ERROR)
    }
    for name in ("outputs", "gradients", "updates", "checkpoint", "operators", "reload"):
        assert results[name].status is Status.PASSED


@pytest.mark.slow("models")
def test_their_sequence_to_sequence_model_on_their_pairs(cpu, tmp_path):
    model = saved(tmp_path, "BartForConditionalGeneration", **SIDES, eos_token_id=3)
    rows = [f"{row['text']},{row['text'][:12]}" for row in texts.reviews(30, seed=0)]
    (data := tmp_path / "pairs.csv").write_text("\n".join(["document,summary", *rows]))
    notebook = run_notebook("t5", model=model, data=str(data), layers=2)
    assert_sound(notebook)
    assert "the source is 'document'" in notebook["fit"].scope.data


@pytest.mark.slow("models")
def test_their_ctc_model_on_their_clips(cpu, tmp_path):
    from scipy.io import wavfile

    convolutions = {"conv_dim": (8, 8), "conv_kernel": (40, 8), "conv_stride": (40, 8)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    model = saved(
        tmp_path, "Wav2Vec2ForCTC", **WIDTH, **convolutions, **positions, intermediate_size=16
    )
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(model)
    (data := tmp_path / "clips").mkdir()
    for number, row in enumerate(audio.melodies(12, 8000, seed=0)):
        wavfile.write(data / f"{number}.wav", 8000, row["audio"])
        (data / f"{number}.txt").write_text(row["text"])
    assert_sound(run_notebook("whisper", model=model, data=str(data), layers=2))
