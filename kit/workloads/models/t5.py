"""T5 for sequence-to-sequence training: a padded source, and a target whose padding is ignored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq, T5Config

from kit.replay.layers import cut_depth
from kit.workloads.models import building, tasks
from kit.workloads.models.own import Own
from kit.workloads.models.plan import CUSTOM, SizePlan, Splits, choose_plan, split
from kit.workloads.readers import pairs, texts
from kit.workloads.readers.hub import hub_rows

SIZES = {
    "tiny": SizePlan("tiny", steps=20, batch_size=8, learning_rate=3e-3, length=24, margin=0.1),
    "small": SizePlan(
        "small", steps=8, batch_size=4, learning_rate=3e-4, length=32, margin=0.1,
        pretrained="google-t5/t5-small", checked_steps=3, held_out_batches=2,
    ),
    # These weights were trained on this data, so no fall of the loss can be promised.
    "full": SizePlan(
        "full", steps=100, batch_size=8, learning_rate=5e-5, length=512, margin=None,
        pretrained="google-t5/t5-base", checked_steps=3,
    ),
    CUSTOM: SizePlan(
        CUSTOM, steps=6, batch_size=2, learning_rate=5e-5, length=64, margin=None,
        checked_steps=3, held_out_batches=2,
    ),
}  # fmt: skip


def make_plan(
    size: str, steps: int | None = None, batch_size: int | None = None, own: Own | None = None
) -> SizePlan:
    plan = choose_plan(SIZES, size, steps, batch_size, own)
    if not plan.pretrained:
        return plan
    tasks.require_suited(plan, tasks.SEQ2SEQ)
    return replace(plan, length=building.longest_row(plan))


def make_config(plan: SizePlan, layers: int | None = None) -> Any:
    if plan.pretrained:
        config = building.load_config(plan)
    else:
        config = T5Config(
            vocab_size=texts.MAX_VOCABULARY if plan.own.data else 64,
            d_model=32,
            d_kv=8,
            d_ff=64,
            num_layers=2,
            num_heads=4,
            # So few that a short row has distances which share a bucket, as a long one does.
            relative_attention_num_buckets=8,
            relative_attention_max_distance=16,
            decoder_start_token_id=0,
            eos_token_id=3,
        )
    config.use_cache = False
    return cut_depth(config, layers or plan.own.layers)


def make_skeleton(plan: SizePlan, layers: int | None = None) -> Any:
    return building.build_skeleton(AutoModelForSeq2SeqLM, make_config(plan, layers), plan)


def make_tokenizer(plan: SizePlan) -> Any:
    if not plan.pretrained:
        rows = plan.own.data.sample(5000, seed=0) if plan.own.data else pairs.summaries(500, seed=0)
        return texts.word_tokenizer(row[side] for row in rows for side in ("source", "target"))
    tokenizer = building.load_tokenizer(plan)
    # A translator's tokenizer, such as mBART's, takes no target until it is told its language.
    if getattr(tokenizer, "tgt_lang", "") is None:
        tokenizer.tgt_lang = tokenizer.src_lang
    return tokenizer


def make_rows(plan: SizePlan, seed: int) -> list[dict[str, Any]]:
    """Return the plan's rows, each with a `source` and a `target`."""
    if plan.own.data:
        return plan.own.data.sample(plan.rows, seed)
    if plan.size != "full":
        return pairs.summaries(plan.rows, seed)
    rows = hub_rows("abisee/cnn_dailymail", "3.0.0", plan.rows, seed)
    return [{"source": f"summarize: {r['article']}", "target": r["highlights"]} for r in rows]


def make_data(plan: SizePlan, tokenizer: Any, seed: int) -> Splits:
    """Return rows of tokens, not yet padded."""
    # Always some padding: transformers drops a mask of all ones, which makes another graph.
    encode = partial(tokenizer, truncation=True, max_length=plan.length - 1)
    rows = [
        {
            "input_ids": encode(row["source"])["input_ids"],
            "labels": encode(text_target=row["target"])["input_ids"],
        }
        for row in make_rows(plan, seed)
    ]
    return split(rows, plan)


def make_collator(plan: SizePlan, tokenizer: Any) -> Callable[[list[Any]], dict[str, Any]]:
    """Return a collator that pads to one length, so that a compiling device compiles once."""
    collator = DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=plan.length)
    return partial(_as_dict, collator)


def _as_dict(collator: Any, rows: list[Any]) -> dict[str, Any]:
    return dict(collator(rows))
