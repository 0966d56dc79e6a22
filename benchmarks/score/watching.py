"""A right program under `kit watch`, which must pass it and leave its weights as they would be."""

from __future__ import annotations

import hashlib
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import kit
from benchmarks.score import forking, totals
from kit.live.job import surveys
from kit.results import Status


def judge(train: Callable[[], None], seconds: float) -> dict[str, Any]:
    plain = forking.call(lambda: _weights_after(train), seconds)
    surveys.SHARE = math.inf  # so that every other step is sampled
    with kit.watch(whole_run=True, out=Path("watched")) as run:
        weights = _weights_after(train)
    if weights != plain.value:
        return {"verdict": totals.RED, "reason": "The weights are not the unwatched run's."}
    for status, verdict in (Status.FAILED, totals.RED), (Status.ERROR, totals.NOT_WHOLE):
        if found := [check for check in run.checks.values() if check.status is status]:
            return {"verdict": verdict, "reason": f"{found[0].name}: {found[0].detail}"}
    return {"verdict": totals.GREEN if run else totals.NOT_WHOLE, "reason": ""}


def _weights_after(train: Callable[[], None]) -> str:
    optimizers: dict[Any, None] = {}
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.setdefault(optimizer)):
        train()
    weights = (w for each in optimizers for group in each.param_groups for w in group["params"])
    values = (weight.detach().dequantize().float().cpu().numpy().tobytes() for weight in weights)
    return hashlib.sha1(b"".join(values)).hexdigest()
