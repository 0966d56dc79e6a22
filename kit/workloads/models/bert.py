"""BERT for sequence classification: five ratings of a review, in padded batches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from kit.replay.layers import cut_depth
from kit.workloads.models import building, tasks
from kit.workloads.models.own import Own
from kit.workloads.models.plan import CUSTOM, SizePlan, Splits, choose_plan, split
from kit.workloads.readers import texts
from kit.workloads.readers.hub import hub_rows

_PRETRAINED = "google-bert/bert-base-cased"
_RATINGS = 5
SIZES = {
    "tiny": SizePlan("tiny", steps=60, batch_size=16, learning_rate=3e-3, length=24, margin=0.1),
    "small": SizePlan(
        "small", steps=24, batch_size=8, learning_rate=5e-5, length=24, margin=0.1,
        pretrained=_PRETRAINED, checked_steps=3,
    ),
    "full": SizePlan(
        "full", steps=375, batch_size=8, learning_rate=5e-5, length=512, margin=0.1,
        pretrained=_PRETRAINED, checked_steps=3, held_out_batches=32,
    ),
    CUSTOM: SizePlan(
        CUSTOM, steps=8, batch_size=4, learning_rate=5e-5, length=64, margin=None,
        checked_steps=3, held_out_batches=2,
    ),
}  # fmt: skip


def make_plan(
    size: str, steps: int | None = None, batch_size: int | None = None, own: Own | None = None
) -> SizePlan:
    plan = choose_plan(SIZES, size, steps, batch_size, own)
    if not plan.pretrained:
        return plan
    tasks.require_suited(plan, tasks.CLASSIFIER)
    return replace(plan, length=building.longest_row(plan))


def make_config(plan: SizePlan, layers: int | None = None) -> Any:
    if plan.pretrained:
        config = building.load_config(plan, building.class_count(plan, _RATINGS))
        if getattr(config, "pad_token_id", None) is None:  # a decoder finds a row's end by it
            config.pad_token_id = make_tokenizer(plan).pad_token_id
    else:
        config = BertConfig(
            vocab_size=texts.MAX_VOCABULARY if plan.own.data else 64,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=64,
            max_position_embeddings=plan.length,
            # The default, 0.02, suits a width of 768. At 32 it leaves attention all but uniform.
            initializer_range=0.1,
            num_labels=building.class_count(plan, _RATINGS),
        )
    return cut_depth(config, layers or plan.own.layers)


def make_skeleton(plan: SizePlan, layers: int | None = None) -> Any:
    return building.build_skeleton(
        AutoModelForSequenceClassification, make_config(plan, layers), plan
    )


def make_tokenizer(plan: SizePlan) -> Any:
    if plan.pretrained:
        return building.load_tokenizer(plan)
    rows = plan.own.data.sample(5000, seed=0) if plan.own.data else texts.reviews(500, seed=0)
    return texts.word_tokenizer(row["text"] for row in rows)


def make_rows(plan: SizePlan, seed: int) -> list[dict[str, Any]]:
    """Return the plan's rows, each with a `text` and a `label`."""
    if plan.own.data:
        return plan.own.data.sample(plan.rows, seed)
    if plan.size == "full":
        rows = hub_rows("Yelp/yelp_review_full", None, plan.rows, seed)
    else:
        rows = texts.reviews(plan.rows, seed)
    classes = building.class_count(plan, _RATINGS)
    return [row | {"label": row["label"] % classes} for row in rows]


def make_data(plan: SizePlan, tokenizer: Any, seed: int) -> Splits:
    """Return rows padded to one length: a new shape would make a compiling device compile again."""
    rows = make_rows(plan, seed)
    # Always some padding: transformers drops a mask of all ones, which makes another graph.
    ragged = tokenizer([row["text"] for row in rows], truncation=True, max_length=plan.length - 1)
    tokens = tokenizer.pad(ragged, "max_length", plan.length, return_tensors="pt")
    labels = torch.tensor([row["label"] for row in rows])
    columns = {**tokens, "labels": labels}
    return split([{k: v[n].clone() for k, v in columns.items()} for n in range(len(rows))], plan)
