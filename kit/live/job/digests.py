"""Notes, now and then, a checksum of the weights that ranks are meant to share."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kit.replay.loop.sharding import Sharding
from kit.tensors import is_dense

_EVERY, _KEPT = 100, 40
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Digests:
    def __init__(self, sharding: Sharding) -> None:
        self.by_step: dict[str, str] = {}
        self.wrappers = WeakSet[DistributedDataParallel]()
        self._sharding = sharding

    @property
    def must_agree(self) -> bool:
        everyone = torch.distributed.get_world_size
        return any(everyone(ddp.process_group) == everyone() for ddp in self.wrappers)

    def is_due(self, step: int) -> bool:
        return not step % _EVERY or (step < _EVERY and not step & (step - 1))

    def take(self, step: int, trained: Iterable[Tensor]) -> None:
        if any(ddp._join_config.enable for ddp in self.wrappers):  # ranks count other steps
            return
        weights = [w for w in trained if is_dense(w) and not self._sharding.is_sharded(w)]
        if self.wrappers:
            shared = {weight for ddp in self.wrappers for weight in _shared(ddp)}
            weights = [weight for weight in weights if weight in shared]
        bits = [w.detach().view(_BITS[w.element_size()]) for w in weights if not w.is_complex()]
        if sums := [b.sum(dtype=b.dtype).long().to(bits[0].device) for b in bits]:
            text = str(sorted(torch.stack(sums).tolist()))
            self.by_step[str(step)] = hashlib.sha1(text.encode()).hexdigest()[:12]
        if len(self.by_step) > _KEPT:  # the first ones stay, which show how the ranks began
            del self.by_step[list(self.by_step)[_KEPT // 4]]


def _shared(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    return [w for name, w in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
