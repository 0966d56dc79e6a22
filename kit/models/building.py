"""A transformers model from its configuration, with random or pretrained weights."""

from __future__ import annotations

from typing import Any

import torch


def build_model(auto_class: Any, config: Any, pretrained: str | None, **options: Any) -> Any:
    """In float32, whatever type the weights were saved in. A head of another size starts anew."""
    if pretrained is None:
        return auto_class.from_config(config, **options).to(torch.float32)
    return auto_class.from_pretrained(
        pretrained, config=config, ignore_mismatched_sizes=True, **options
    ).to(torch.float32)
