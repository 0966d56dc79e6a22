"""Whisper for speech recognition. The user's model may also be one with a CTC head."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor

from kit.replay.layers import cut_depth
from kit.workloads.models import building, tasks
from kit.workloads.models.own import Own
from kit.workloads.models.plan import CUSTOM, SizePlan, Splits, choose_plan, split
from kit.workloads.readers import audio, texts

IGNORED = -100
LONGEST_CLIP = 10  # seconds, for a model with no window of its own: activations grow with it
_TINY_BINS, _TINY_SECONDS = 16, 2
SIZES = {
    "tiny": SizePlan("tiny", steps=20, batch_size=4, learning_rate=3e-3, length=12, margin=0.1),
    "small": SizePlan(
        "small", steps=4, batch_size=2, learning_rate=3e-5, length=24, margin=0.1,
        pretrained="openai/whisper-tiny", checked_steps=2, held_out_batches=1,
    ),
    "full": SizePlan(
        "full", steps=100, batch_size=16, learning_rate=1e-5, length=448, margin=None,
        pretrained="openai/whisper-small", checked_steps=3, held_out_batches=2,
    ),
    CUSTOM: SizePlan(
        CUSTOM, steps=4, batch_size=2, learning_rate=1e-5, length=64, margin=None,
        checked_steps=2, held_out_batches=1,
    ),
}  # fmt: skip


def make_plan(
    size: str, steps: int | None = None, batch_size: int | None = None, own: Own | None = None
) -> SizePlan:
    plan = choose_plan(SIZES, size, steps, batch_size, own)
    if not plan.pretrained:
        return plan
    tasks.require_suited(plan, tasks.SPEECH)
    return replace(plan, length=building.longest_row(plan))


def make_config(plan: SizePlan, layers: int | None = None) -> Any:
    if plan.pretrained:
        config = building.load_config(plan)
    else:
        config = WhisperConfig(
            vocab_size=texts.MAX_VOCABULARY if plan.own.data else 32,
            num_mel_bins=_TINY_BINS,
            d_model=32,
            encoder_layers=2,
            decoder_layers=2,
            encoder_attention_heads=2,
            decoder_attention_heads=2,
            encoder_ffn_dim=64,
            decoder_ffn_dim=64,
            max_source_positions=50 * _TINY_SECONDS,
            max_target_positions=max(plan.length, 32),
            init_std=0.1,  # as for the tiny Llama
            pad_token_id=0,
            bos_token_id=2,
            decoder_start_token_id=2,
            eos_token_id=3,
            begin_suppress_tokens=None,
        )
    config.use_cache = False
    if hasattr(config, "ctc_zero_infinity"):
        # A transcript too long for its clip has an infinite loss, through no fault of the device.
        config.ctc_zero_infinity = True
    return cut_depth(config, layers or plan.own.layers)


def auto_class(config: Any) -> Any:
    return tasks.SPEECH.auto_class(config)


def make_skeleton(plan: SizePlan, layers: int | None = None) -> Any:
    config = make_config(plan, layers)
    return building.build_skeleton(auto_class(config), config, plan)


def make_extractor(plan: SizePlan) -> Any:
    if plan.pretrained:
        return building.load_feature_extractor(plan)
    return WhisperFeatureExtractor(feature_size=_TINY_BINS, chunk_length=_TINY_SECONDS)


def make_tokenizer(plan: SizePlan) -> Any:
    if plan.pretrained:
        return building.load_tokenizer(plan)
    rows = (
        plan.own.data.sample(5000, seed=0) if plan.own.data else [{"text": " ".join(audio.NOTES)}]
    )
    return texts.word_tokenizer(row["text"] for row in rows)


def make_data(
    plan: SizePlan, extractor: Any, tokenizer: Any, seed: int
) -> tuple[Splits, list[str]]:
    """Return rows of features and labels, not yet padded, and a caveat if any clip was cut."""
    rate = extractor.sampling_rate
    window = getattr(extractor, "n_samples", LONGEST_CLIP * rate)
    if plan.own.data:
        # One sample more tells a clip that was cut from one that just fits.
        clips = audio.decoded(plan.own.data.sample(plan.rows, seed), rate, window + 1)
    else:
        clips = audio.melodies(plan.rows, rate, seed)
    name = extractor.model_input_names[0]
    start = getattr(make_config(plan), "decoder_start_token_id", None)
    rows = [
        {
            name: np.asarray(extractor(clip["audio"][:window], sampling_rate=rate)[name][0]),
            "labels": _labels(tokenizer, clip["text"], start, plan.length),
        }
        for clip in clips
    ]
    cut = sum(len(clip["audio"]) > window for clip in clips)
    caveat = f"{cut} of {len(clips)} clips are cut to their first {window / rate:g} s."
    return split(rows, plan), [caveat] * bool(cut)


@dataclass
class Collator:
    """Pad to one shape, since a new one would make a compiling device compile again."""

    extractor: Any
    frames: int
    tokens: int

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        name = self.extractor.model_input_names[0]
        if hasattr(self.extractor, "n_samples"):  # it has filled its window with silence already
            batch = {name: torch.tensor(np.stack([row[name] for row in rows]))}
        else:
            features = [{name: row[name]} for row in rows]
            batch = self.extractor.pad(features, "max_length", self.frames, return_tensors="pt")
        labels = [row["labels"] + [IGNORED] * (self.tokens - len(row["labels"])) for row in rows]
        return {**batch, "labels": torch.tensor(labels)}


def make_collator(plan: SizePlan, extractor: Any, rows: Splits) -> Collator:
    longest = max(len(row[extractor.model_input_names[0]]) for row in rows.train + rows.held_out)
    # Always some padding: transformers drops a mask of all ones, which makes another graph.
    return Collator(extractor, longest + longest // 8, plan.length)


def _labels(tokenizer: Any, text: str, start: int | None, length: int) -> list[int]:
    # A CTC model's alphabet may have only one case.
    spellings = (
        tokenizer(spelling, truncation=True, max_length=length)["input_ids"]
        for spelling in (text, text.upper(), text.lower())
    )
    ids: list[int] = min(spellings, key=lambda ids: ids.count(tokenizer.unk_token_id))
    # The model puts its start token before the labels itself.
    return ids[1:] if ids[:1] == [start] else ids
