"""Qwen2 for causal language modelling. Its rows are made as Llama's are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from kit.replay.layers import cut_depth
from kit.workloads.models import building, llama
from kit.workloads.models.own import Own
from kit.workloads.models.plan import CUSTOM, SizePlan
from kit.workloads.readers import texts
from kit.workloads.readers.hub import require_model

_QWEN2_7B = "Qwen/Qwen2-7B"
SIZES = {
    "tiny": replace(llama.SIZES["tiny"], batch_size=2),
    "full": replace(llama.SIZES["full"], batch_size=1, learning_rate=1e-5),
    CUSTOM: llama.SIZES[CUSTOM],
}


def make_plan(
    size: str, steps: int | None = None, batch_size: int | None = None, own: Own | None = None
) -> SizePlan:
    return llama.make_plan(size, steps, batch_size, own, SIZES)


def make_config(plan: SizePlan, layers: int | None = None) -> Any:
    if plan.pretrained:
        return llama.make_config(plan, layers)
    if plan.size == "full":
        config = Qwen2Config(
            vocab_size=152064,
            hidden_size=3584,
            intermediate_size=18944,
            num_hidden_layers=28,
            num_attention_heads=28,
            num_key_value_heads=4,
            max_position_embeddings=131072,
            rope_theta=1e6,
        )
    else:
        config = Qwen2Config(
            vocab_size=texts.MAX_VOCABULARY if plan.own.data else 64,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=plan.length,
            initializer_range=0.1,  # as for the tiny Llama
        )
    config.use_cache = False
    return cut_depth(config, layers or plan.own.layers)


def make_skeleton(plan: SizePlan, layers: int | None = None) -> Any:
    return building.build_skeleton(AutoModelForCausalLM, make_config(plan, layers), plan)


def make_tokenizer(plan: SizePlan) -> Any:
    if plan.size != "full" or plan.pretrained:
        return llama.make_tokenizer(plan)
    require_model(_QWEN2_7B, "tokenizer_config.json")
    return AutoTokenizer.from_pretrained(_QWEN2_7B)
