"""BERT for sequence classification: five ratings of a review, in padded batches."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from kit.data import texts
from kit.data.hub import hub_rows, require_model
from kit.models.plan import Plan, Splits, choose_plan, split

_PRETRAINED = "google-bert/bert-base-cased"
_RATINGS = 5
SIZES = {
    "tiny": Plan("tiny", steps=60, batch_size=16, learning_rate=3e-3, length=24, margin=0.1),
    "small": Plan(
        "small", steps=24, batch_size=8, learning_rate=5e-5, length=24, margin=0.1,
        pretrained=_PRETRAINED, checked_steps=3,
    ),
    "full": Plan(
        "full", steps=375, batch_size=8, learning_rate=5e-5, length=512, margin=0.1,
        pretrained=_PRETRAINED, checked_steps=3, held_out_batches=32,
    ),
}  # fmt: skip


def make_plan(size: str, steps: int | None = None, batch_size: int | None = None) -> Plan:
    plan = choose_plan(SIZES, size, steps, batch_size)
    if plan.pretrained:
        require_model(plan.pretrained)
    return plan


def make_config(plan: Plan, layers: int | None = None) -> Any:
    if plan.pretrained:
        config = AutoConfig.from_pretrained(plan.pretrained, num_labels=_RATINGS)
    else:
        config = BertConfig(
            vocab_size=64,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=64,
            max_position_embeddings=plan.length,
            # The default, 0.02, suits a width of 768. At 32 it leaves attention all but uniform.
            initializer_range=0.1,
            num_labels=_RATINGS,
        )
    config.num_hidden_layers = layers or config.num_hidden_layers
    return config


def make_skeleton(plan: Plan, layers: int | None = None) -> Any:
    return AutoModelForSequenceClassification.from_config(make_config(plan, layers))


def make_tokenizer(plan: Plan) -> Any:
    if plan.pretrained:
        return AutoTokenizer.from_pretrained(plan.pretrained)
    return texts.word_tokenizer(row["text"] for row in texts.reviews(500, seed=0))


def make_rows(plan: Plan, seed: int) -> list[dict[str, Any]]:
    """Each has a `text` and a `label`."""
    if plan.size == "full":
        return hub_rows("Yelp/yelp_review_full", None, plan.rows, seed)
    return texts.reviews(plan.rows, seed)


def make_data(plan: Plan, tokenizer: Any, seed: int) -> Splits:
    """Rows padded to one length, since a new shape would make a compiling device compile again."""
    rows = make_rows(plan, seed)
    tokens = tokenizer(
        [row["text"] for row in rows],
        padding="max_length",
        truncation=True,
        max_length=plan.length,
        return_tensors="pt",
    )
    labels = torch.tensor([row["label"] for row in rows])
    columns = {**tokens, "labels": labels}
    return split([{k: v[n].clone() for k, v in columns.items()} for n in range(len(rows))], plan)
