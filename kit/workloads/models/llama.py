"""Llama for causal language modelling, with padding that the loss ignores."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from kit.replay.layers import cut_depth
from kit.workloads.models import building, tasks
from kit.workloads.models.own import Own
from kit.workloads.models.plan import CUSTOM, SizePlan, Splits, choose_plan, split
from kit.workloads.readers import chat_tokens, texts
from kit.workloads.readers.chat_tokens import IGNORED, Tokens
from kit.workloads.readers.hub import hub_rows, require_model

# Llama 2's vocabulary without Meta's gated weights, which the recipe does not load.
_LLAMA_2_TOKENIZER = "hf-internal-testing/llama-tokenizer"
SIZES = {
    "tiny": SizePlan("tiny", steps=20, batch_size=8, learning_rate=3e-3, length=32, margin=0.1),
    "small": SizePlan(
        "small", steps=6, batch_size=2, learning_rate=1e-4, length=32, margin=0.1,
        pretrained="HuggingFaceTB/SmolLM2-135M", checked_steps=3, held_out_batches=4,
    ),
    "full": SizePlan(
        "full", steps=20, batch_size=8, learning_rate=5e-5, length=4096, margin=0.05,
        checked_steps=3, held_out_batches=1,
    ),
    CUSTOM: SizePlan(
        CUSTOM, steps=6, batch_size=2, learning_rate=1e-4, length=64, margin=None,
        checked_steps=3, held_out_batches=2,
    ),
}  # fmt: skip


def make_plan(
    size: str,
    steps: int | None = None,
    batch_size: int | None = None,
    own: Own | None = None,
    sizes: Mapping[str, SizePlan] = SIZES,
) -> SizePlan:
    plan = choose_plan(sizes, size, steps, batch_size, own)
    if not plan.pretrained:
        return plan
    tasks.require_suited(plan, tasks.CAUSAL)
    return replace(plan, length=building.longest_row(plan))


def make_config(plan: SizePlan, layers: int | None = None) -> Any:
    if plan.pretrained:
        config = building.load_config(plan)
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
            vocab_size=texts.MAX_VOCABULARY if plan.own.data else 64,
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
    return cut_depth(config, layers or plan.own.layers)


def make_skeleton(plan: SizePlan, layers: int | None = None) -> Any:
    return building.build_skeleton(AutoModelForCausalLM, make_config(plan, layers), plan)


def make_tokenizer(plan: SizePlan) -> Any:
    if plan.pretrained:
        return building.load_tokenizer(plan)
    if plan.size == "full":
        require_model(_LLAMA_2_TOKENIZER, "tokenizer_config.json")
        return AutoTokenizer.from_pretrained(_LLAMA_2_TOKENIZER)
    rows = plan.own.data.sample(5000, seed=0) if plan.own.data else texts.stories(500, seed=0)
    return texts.word_tokenizer(row["text"] for row in rows)


def make_data(plan: SizePlan, tokenizer: Any, seed: int) -> Splits:
    """Return rows that hold as many whole texts as fit, so they differ in how many labels count."""
    # A wikitext line averages some 70 tokens, and a story 15.
    count = plan.rows * plan.length // 8
    if plan.own.data:
        rows = plan.own.data.sample(plan.rows * plan.length, seed)  # its lines may be single words
    elif plan.size == "full":
        rows = hub_rows("Salesforce/wikitext", "wikitext-103-raw-v1", count, seed)
    else:
        rows = texts.stories(count, seed)
    if any("messages" in row for row in rows):
        chat_tokens.note_template(tokenizer)
    # Always some padding: transformers drops a mask of all ones, which makes another graph.
    room = plan.length - 1
    documents = (_tokens(row, tokenizer, room) for row in rows if row["text"].strip())
    packed = itertools.islice(_pack(documents, room), plan.rows)
    filler = tokenizer.eos_token_id or 0
    # One token alone predicts nothing, and a batch of such rows would have no loss.
    return split([_pad(row, plan.length, filler) for row in packed if len(row) > 1], plan)


def _tokens(row: dict[str, Any], tokenizer: Any, most: int) -> Tokens:
    if "messages" in row:
        return chat_tokens.encode(row, tokenizer, most)
    tokens, end = tokenizer(row["text"], verbose=False)["input_ids"], tokenizer.eos_token_id
    # Most tokenizers append no end token, and a model must learn to stop.
    tokens += [] if end is None or tokens[-1:] == [end] else [end]
    return [(token, token) for token in tokens]


def _pack(documents: Iterable[Tokens], length: int) -> Iterator[Tokens]:
    row: Tokens = []
    for document in documents:
        if row and len(row) + len(document) > length:
            yield row
            row = []
        row += document[:length]
    if row:
        yield row


def _pad(row: Tokens, length: int, filler: int) -> dict[str, torch.Tensor]:
    ids, labels = zip(*row, *[(filler, IGNORED)] * (length - len(row)), strict=True)
    mask = (torch.arange(length) < len(row)).long()
    return {"input_ids": torch.tensor(ids), "attention_mask": mask, "labels": torch.tensor(labels)}
