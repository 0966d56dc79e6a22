"""An outlined step's first pass on a model with few layers, for the equivalences."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from kit.errors import AbsentError, InputError
from kit.machine import free_memory
from kit.replay import layers
from kit.replay.budget import GB
from kit.replay.choices import BACKWARDS
from kit.replay.loop import quantized, tape
from kit.replay.loop.hollowing import copy_around
from kit.replay.loop.playback import Playback
from kit.replay.loop.stage import Cast, Stage
from kit.replay.loop.step import LoopStep
from kit.replay.state import State
from kit.replay.twin import Repeatable, Twin, idle_optimizer

LAYERS = 2
_BYTES = 24  # for each weight: a model, its copy on the device, and their gradients


def shallow_step(step: LoopStep) -> Repeatable:
    """Return it with the weights as they are now. Call it on every rank."""
    stage = copy.copy(step.stage)
    whole = copy_around(stage.hollow, {})
    inner = {child for module in whole.members.values() for child in module.children()}
    roots = [module for module in whole.members.values() if module not in inner]
    for root in roots:
        _cut(root)
    modules = {module for root in roots for module in root.modules()}
    gone = {w for m in whole.members.values() if m not in modules for w in m.parameters()}
    gone -= {weight for root in roots for weight in root.parameters()}
    hollow = stage.hollow = Cast(
        {name: module for name, module in whole.members.items() if module in modules},
        {name: weight for name, weight in whole.weights.items() if weight not in gone},
    )
    if (need := _BYTES * sum(map(torch.numel, hollow.weights.values()))) > free_memory():
        raise AbsentError(
            f"The kit would need {need / GB:,.0f} GB of the host for it, which is not free.",
            applies=True,
        )
    stage.before = State(
        {name: _values(stage, name) for name in hollow.weights}, stage.before.buffers
    )
    ops = [event for event in step.writer.events if isinstance(event, tape.Op)]
    end = next((place + 1 for place, op in enumerate(ops) if op.func in BACKWARDS), len(ops))
    playback = Playback(ops[:end], stage)
    twin = Twin(hollow, lambda: copy_around(hollow, {}), idle_optimizer, step.precision, True)
    return Repeatable(twin, playback, stage.before, [playback.redirection])


def _values(stage: Stage, name: str) -> torch.Tensor:
    weight = stage.live.weights[name]
    is_plain = not (stage.sharding.is_sharded(weight) or quantized.is_quantized(weight))
    return weight.detach() if is_plain else stage.values(weight)


def _cut(module: Any) -> None:
    """Cut each library model in it whose class builds the same stacks from a cut configuration."""
    if not hasattr(type(module), "config_class"):
        for child in module.children():
            _cut(child)
        return
    try:
        with torch.device("meta"):
            built = type(module)(layers.cut_depth(copy.deepcopy(module.config), LAYERS))
        layers.is_cut(module, built, LAYERS)
    except (InputError, TypeError, ValueError, AssertionError, ImportError):
        return
    own: dict[str, nn.Module] = dict(module.named_modules())
    lists = {n: m for n, m in built.named_modules() if isinstance(m, nn.ModuleList | nn.Sequential)}
    if lists.keys() <= own.keys():
        layers.cut_depth(module.config, LAYERS)
        for name, wanted in lists.items():
            for key in list(own[name]._modules)[len(wanted) :]:
                del own[name]._modules[key]
