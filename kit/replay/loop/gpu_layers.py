"""Forms on the CPU of the layers and functions that compute otherwise, or only, on accelerators."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from kit.private.torch import BatchNorm
from kit.replay.loop.tape import UnreplayableError
from kit.replay.team import Team


@contextmanager
def as_on_accelerators(team: Team, is_on_host: bool) -> Iterator[None]:
    def forward(norm: nn.SyncBatchNorm, inputs: Tensor) -> Tensor:
        return _sync_batch_norm(norm, inputs, team)

    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(nn.SyncBatchNorm, "forward", forward))
        # torchvision takes all boxes at once there. Class by class, no noted choice would fit.
        if not is_on_host and (boxes := sys.modules.get("torchvision.ops.boxes")):
            at_once = boxes._batched_nms_coordinate_trick
            undo.enter_context(mock.patch.object(boxes, "_batched_nms_vanilla", at_once))
        yield


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, team: Team) -> Tensor:
        context.team = team
        team.add_up(total := own.clone())
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        context.team.add_up(total := gradients[0].clone())
        return total, None


def _sync_batch_norm(norm: Any, inputs: Tensor, team: Team) -> Tensor:
    """Normalize by the statistics of all ranks' rows. torch's own refuses the CPU."""
    if team.size == 1 or not norm.training:
        return BatchNorm.forward(norm, inputs)
    if norm.process_group is not None:
        raise UnreplayableError("A SyncBatchNorm has a process group of its own.")
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32)).movedim(1, -1)
    axes = tuple(range(values.dim() - 1))
    count = sum(team.gather(values.numel() // norm.num_features, "a norm's rows"))
    mean = _SumOverRanks.apply(values.sum(axes), team) / count
    squares = _SumOverRanks.apply((values - mean).square().sum(axes), team)
    if norm.track_running_stats:
        norm.num_batches_tracked.add_(1)
        share = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        for kept, now in ((norm.running_mean, mean), (norm.running_var, squares / (count - 1))):
            kept.lerp_(now.detach().to(kept.dtype), share)
    values = (values - mean) * (squares / count + norm.eps).rsqrt()
    values = values if norm.weight is None else values * norm.weight
    values = values if norm.bias is None else values + norm.bias
    return values.movedim(-1, 1).to(inputs.dtype).contiguous()
