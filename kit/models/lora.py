"""LoRA adapters, through peft."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from kit.errors import InputError, unknown_name


def with_lora(model: Any, settings: Mapping[str, Any] | None, task: str) -> Any:
    """`settings` are `LoraConfig`'s, and None leaves the model as it is."""
    if settings is None:
        return model
    from peft import LoraConfig, get_peft_model

    valid = [field.name for field in dataclasses.fields(LoraConfig)]
    for name in (name for name in settings if name not in valid):
        raise unknown_name("LoRA setting", name, valid)
    # With the usual start at B = 0, A's gradient is zero, and a fault in it would not show.
    trainable = {"init_lora_weights": False, "inference_mode": False}
    try:
        return get_peft_model(model, LoraConfig(**{"task_type": task, **settings, **trainable}))
    except (ValueError, TypeError) as error:
        raise InputError(f"peft refuses this LoRA: {error}", "Correct -p lora.") from error
