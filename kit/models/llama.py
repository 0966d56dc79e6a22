"""Llama for causal language modelling, with padding that the loss ignores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from kit.data import texts
from kit.data.hub import hub_rows, require_model
from kit.models.plan import Plan, Splits, choose_plan, split

IGNORED = -100
# Llama 2's vocabulary without Meta's gated weights, which the recipe does not load.
_LLAMA_2_TOKENIZER = "hf-internal-testing/llama-tokenizer"
SIZES = {
    "tiny": Plan("tiny", steps=20, batch_size=8, learning_rate=3e-3, length=32, margin=0.1),
    "small": Plan(
        "small", steps=6, batch_size=2, learning_rate=1e-4, length=32, margin=0.1,
        pretrained="HuggingFaceTB/SmolLM2-135M", checked_steps=3, held_out_batches=4,
    ),
    "full": Plan(
        "full", steps=20, batch_size=8, learning_rate=5e-5, length=4096, margin=0.05,
        checked_steps=3, held_out_batches=1,
    ),
}  # fmt: skip


def make_plan(size: str, steps: int | None = None, batch_size: int | None = None) -> Plan:
    plan = choose_plan(SIZES, size, steps, batch_size)
    if plan.pretrained:
        require_model(plan.pretrained)
    return plan


def make_config(plan: Plan, layers: int | None = None) -> Any:
    if plan.pretrained:
        config = AutoConfig.from_pretrained(plan.pretrained)
    elif plan.size == "full":
        config = LlamaConfig(
            vocab_size=32000,
            hidden_size=4096,
            intermediate_size=11008,
            num_hidden_layers=32,
            num_attention_heads=32,
            max_position_embeddings=4096,
            rms_norm_eps=1e-5,
        )
    else:
        config = LlamaConfig(
            vocab_size=64,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=plan.length,
            # The default, 0.02, suits a width of 4096. At 32 it leaves attention all but uniform.
            initializer_range=0.1,
            tie_word_embeddings=True,
        )
    config.use_cache = False
    config.num_hidden_layers = layers or config.num_hidden_layers
    return config


def make_skeleton(plan: Plan, layers: int | None = None) -> Any:
    return AutoModelForCausalLM.from_config(make_config(plan, layers))


def make_tokenizer(plan: Plan) -> Any:
    if plan.size == "full":
        require_model(_LLAMA_2_TOKENIZER, "tokenizer_config.json")
        return AutoTokenizer.from_pretrained(_LLAMA_2_TOKENIZER)
    if plan.pretrained:
        return AutoTokenizer.from_pretrained(plan.pretrained)
    return texts.word_tokenizer(row["text"] for row in texts.stories(500, seed=0))


def make_data(plan: Plan, tokenizer: Any, seed: int) -> Splits:
    """Each row holds as many whole texts as fit, so rows differ in how many labels count."""
    # A wikitext line averages some 70 tokens, and a story 15.
    count = plan.rows * plan.length // 8
    if plan.size == "full":
        rows = hub_rows("Salesforce/wikitext", "wikitext-103-raw-v1", count, seed)
    else:
        rows = texts.stories(count, seed)
    documents = tokenizer([row["text"] for row in rows if row["text"].strip()])["input_ids"]
    # Always some padding: transformers drops a mask of all ones, which makes another graph.
    packed = list(_pack(documents, plan.length - 1))[: plan.rows]
    return split([_pad(ids, plan.length, tokenizer.eos_token_id) for ids in packed], plan)


def _pack(documents: Iterable[list[int]], length: int) -> Iterator[list[int]]:
    row: list[int] = []
    for document in documents:
        if row and len(row) + len(document) > length:
            yield row
            row = []
        row += document[:length]
    if row:
        yield row


def _pad(ids: list[int], length: int, filler: int) -> dict[str, torch.Tensor]:
    input_ids = torch.tensor(ids + [filler] * (length - len(ids)))
    real = torch.arange(length) < len(ids)
    labels = input_ids.masked_fill(~real, IGNORED)
    return {"input_ids": input_ids, "attention_mask": real.long(), "labels": labels}
