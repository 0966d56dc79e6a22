"""ResNet for image classification, with batch norm in training mode."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForImageClassification, ResNetConfig

from kit.replay.layers import cut_depth
from kit.workloads.models import building, tasks
from kit.workloads.models.own import Own
from kit.workloads.models.plan import CUSTOM, SizePlan, Splits, choose_plan, split
from kit.workloads.readers import images

_PRETRAINED = "microsoft/resnet-50"
SIZES = {
    "tiny": SizePlan(
        "tiny", steps=50, batch_size=16, learning_rate=0.01, length=16, margin=0.1, accuracy=0.6
    ),
    # These weights learn slowly under SGD, and batch norm's averages lag them by some 100 steps.
    "small": SizePlan(
        "small", steps=180, batch_size=16, learning_rate=0.03, length=64, margin=0.5,
        pretrained=_PRETRAINED, checked_steps=3, held_out_batches=16, accuracy=0.85,
    ),
    "full": SizePlan(
        "full", steps=960, batch_size=16, learning_rate=1e-3, length=224, margin=None,
        pretrained=_PRETRAINED, checked_steps=3, held_out_batches=16,
    ),
    CUSTOM: SizePlan(
        CUSTOM, steps=8, batch_size=4, learning_rate=1e-3, length=64, margin=None,
        checked_steps=3, held_out_batches=2,
    ),
}  # fmt: skip


def make_plan(
    size: str, steps: int | None = None, batch_size: int | None = None, own: Own | None = None
) -> SizePlan:
    plan = choose_plan(SIZES, size, steps, batch_size, own)
    if not plan.pretrained:
        return plan
    tasks.require_suited(plan, tasks.IMAGES)
    # A vision transformer's position embeddings fix its images' size.
    side = getattr(building.load_config(plan), "image_size", None)
    return replace(plan, length=side) if isinstance(side, int) and not plan.own.length else plan


def make_config(plan: SizePlan, layers: int | None = None) -> Any:
    if plan.pretrained:
        config = building.load_config(plan, building.class_count(plan, 10))
    else:
        config = ResNetConfig(
            embedding_size=16,
            hidden_sizes=[32, 64],
            depths=[1, 2],
            num_labels=building.class_count(plan, 4),
        )
    return cut_depth(config, layers or plan.own.layers)


def make_skeleton(plan: SizePlan, layers: int | None = None) -> Any:
    return building.build_skeleton(AutoModelForImageClassification, make_config(plan, layers), plan)


def make_data(plan: SizePlan, seed: int) -> Splits:
    if plan.own.data:
        rows = images.decoded(plan.own.data.sample(plan.rows, seed), plan.length)
    else:
        rows = (images.digits if plan.pretrained else images.shapes)(plan.rows, plan.length, seed)
    config = make_config(plan)
    channels, classes = getattr(config, "num_channels", 3), config.num_labels
    examples = [
        {"pixel_values": row["image"][:channels], "labels": torch.tensor(row["label"] % classes)}
        for row in rows
    ]
    return split(examples, plan)
