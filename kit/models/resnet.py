"""ResNet for image classification, with batch norm in training mode."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageClassification, ResNetConfig

from kit.data import images
from kit.data.hub import require_model
from kit.models.plan import Plan, Splits, choose_plan, split

_PRETRAINED = "microsoft/resnet-50"
SIZES = {
    "tiny": Plan(
        "tiny", steps=50, batch_size=16, learning_rate=0.01, length=16, margin=0.1, accuracy=0.6
    ),
    "small": Plan(
        "small", steps=60, batch_size=16, learning_rate=0.01, length=64, margin=0.5,
        pretrained=_PRETRAINED, checked_steps=3, held_out_batches=16, accuracy=0.85,
    ),
    "full": Plan(
        "full", steps=960, batch_size=16, learning_rate=1e-3, length=224, margin=0.5,
        pretrained=_PRETRAINED, checked_steps=3, held_out_batches=16, accuracy=0.85,
    ),
}  # fmt: skip


def make_plan(size: str, steps: int | None = None, batch_size: int | None = None) -> Plan:
    plan = choose_plan(SIZES, size, steps, batch_size)
    if plan.pretrained:
        require_model(plan.pretrained)
    return plan


def make_config(plan: Plan, layers: int | None = None) -> Any:
    """`layers` counts ResNet's stages."""
    if plan.pretrained:
        config = AutoConfig.from_pretrained(plan.pretrained, num_labels=10)
    else:
        config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2], num_labels=4)
    config.hidden_sizes, config.depths = config.hidden_sizes[:layers], config.depths[:layers]
    return config


def make_skeleton(plan: Plan, layers: int | None = None) -> Any:
    return AutoModelForImageClassification.from_config(make_config(plan, layers))


def make_data(plan: Plan, seed: int) -> Splits:
    make_images = images.digits if plan.pretrained else images.shapes
    rows = make_images(plan.rows, plan.length, seed)
    return split(
        [{"pixel_values": r["image"], "labels": torch.tensor(r["label"])} for r in rows], plan
    )
