"""Follows a few values of each `.grad` from the backward passes to the optimizer, in an outline.

As in a whole replay, what the loop's own code does to a gradient is meant. Any other change is not.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from kit.private.torch import DisableTorchFunction
from kit.replay import limits
from kit.replay.loop.stage import Stage
from kit.replay.operation import Operation
from kit.replay.parity import Parity
from kit.replay.twin import copy_for
from kit.tensors import is_dense, is_distributed, map_tensors, thinned

_FLOAT32 = limits.LIMITS["float32"]
_CHUNK = 1 << 18  # values that are widened at a time
_PASSES = "the sum of its backward passes"
_norm = torch.linalg.vector_norm


@dataclass
class _Sum:
    weight: Tensor
    total: Any  # what `.grad` should hold, thinned. The number 0 stands for none.
    slack: Any = 0.0  # how far rounding may have moved it
    source: str = "what it was"
    has_pass: bool = False  # one has run since, whether or not it gave this weight anything


class Sums:
    """Keep what each `.grad` should hold, and compare before the loop changes or uses it."""

    def __init__(self, stage: Stage, aside: Callable[[], AbstractContextManager[Any]]) -> None:
        self.parity = Parity("float32")
        self._stage, self._aside = stage, aside
        self._sums: dict[str, _Sum] = {}
        self._hooks = ExitStack()
        self._has_users_hooks = False
        self._seed: Any = 1  # that reached the loss of an adapter's pass

    def before_backward(self) -> None:
        stage, sharding = self._stage, self._stage.sharding
        if not stage.is_outline:
            return
        if sharding.team.size > 1 or sharding.called or stage.swaps_weights:
            self.parity.unfollowed.add("the sum over passes and ranks")
            return
        self._open()
        for kept in self._sums.values():
            kept.has_pass = True
            self._has_users_hooks |= bool(kept.weight._post_accumulate_grad_hooks)
        self._has_users_hooks |= any(stage.hooks.values())

    def after_backward(self) -> None:
        self._seed = 1

    def allow_scaling(self, loss: Tensor) -> None:
        """Let an adapter scale this loss, as long as it takes the factor out of `.grad` again."""

        def note(gradients: Any) -> None:
            self._seed = 1 if gradients[number] is None else gradients[number]

        number = loss.output_nr
        if self._stage.is_outline and loss.grad_fn and not loss._backward_hooks:
            self._hooks.enter_context(loss.grad_fn.register_prehook(note))

    def has(self, tensor: Tensor) -> bool:
        """Return whether it is a followed gradient, or shares a flat buffer with one."""
        gradients = (kept.weight.grad for kept in self._sums.values())
        base = _base(tensor)
        return any(gradient is not None and _base(gradient) is base for gradient in gradients)

    def before_clip(self, call: Operation) -> None:
        """Work out on the host what torch's plain function in `call` would leave."""
        if not self._stage.is_outline:
            return
        self.compare()
        self._open()
        by_weight = {kept.weight: kept for kept in self._sums.values()}
        if not all(weight in by_weight for weight in call.args[0]):
            self.close()
            self.parity.unfollowed.add("clipping")
            return
        self._stage.finish()
        sums = [by_weight[weight] for weight in call.args[0]]
        values, doubt = _clipped(call, [kept.total.cpu() for kept in sums]) if sums else ([], 0)
        for kept, value in zip(sums, values, strict=True):
            kept.total, kept.source = value.to(kept.total), "what clipping should leave"
            kept.slack = doubt * limits.norm(value)

    def compare(self) -> None:
        """Compare every `.grad`, and follow none until the next pass or clip."""
        sums = self._sums
        self.close()
        found = {n: _part(k.weight.grad) for n, k in sums.items() if _is_plain(k.weight.grad)}
        if sums:
            self._stage.finish()
        for name, kept in sums.items():
            if name in found or (kept.weight.grad is None and isinstance(kept.total, Tensor)):
                self._judge(name, kept, found.get(name))

    def close(self) -> None:
        self._hooks.close()
        self._sums = {}

    def _open(self) -> None:
        """Follow the weights that are not yet followed, from what their `.grad` holds now."""
        stage, stale = self._stage, self._stage.stale_gradients()
        for name, weight in stage.live.weights.items():
            if name in self._sums or not weight.requires_grad:
                continue
            is_own = _is_plain(weight) and not stage.sharding.manages_gradient(weight)
            if not (is_own and (weight.grad is None or _is_plain(weight.grad))):
                self.parity.unfollowed.add("sparse and sharded gradients")
                continue
            is_empty = weight.grad is None or id(weight.grad) in stale
            self._sums[name] = _Sum(weight, 0 if is_empty else _part(weight.grad))
            with torch.enable_grad():
                node = get_gradient_edge(weight).node
            # The node lives only while it is held. It runs after the weight's own hooks.
            self._hooks.callback(lambda _: None, node)
            self._hooks.enter_context(node.register_prehook(partial(self._add, name)))

    def _add(self, name: str, gradients: Any) -> None:
        if gradients[0] is None or not (kept := self._sums.get(name)):
            return
        with self._aside(), DisableTorchFunction(), torch.no_grad():
            if not _is_plain(gradients[0]):
                del self._sums[name]
                self.parity.unfollowed.add("sparse and sharded gradients")
                return
            kept.total = kept.total + _part(gradients[0]) / self._seed
            # Twice what rounding to the nearest can do, as a device may cut the bits off.
            kept.slack = kept.slack + torch.finfo(kept.weight.dtype).eps * kept.total.norm()
            kept.source = _PASSES

    def _judge(self, name: str, kept: _Sum, found: Tensor | None) -> None:
        true = kept.total.cpu() if isinstance(kept.total, Tensor) else torch.zeros_like(found)  # type: ignore[arg-type]
        size, kind = limits.norm(true), torch.finfo(kept.weight.dtype)
        if not (size < kind.max and float(kept.slack) < math.inf):  # a loss scaler's overflow
            return
        least = max(kind.tiny * kind.eps, torch.finfo(torch.float32).tiny) * math.sqrt(true.numel())
        limit = _FLOAT32.gradients * size + float(kept.slack) + least
        distance = size if found is None else limits.distance(found, true)
        error = limits.relative(name, distance, limit, 0, size)
        error.cause = f"its `.grad` is {error.error:.2g} from {kept.source}."
        # A hook may change it, and a hand-written backward pass may write it and return none.
        if error.share > 1 and kept.has_pass and (self._has_users_hooks or kept.source != _PASSES):
            self.parity.unfollowed.add("the changes by hooks, but in blocks")
        elif 0 < size <= limit and error.share <= 1:
            self.parity.unfollowed.add("sums that are lost in rounding")
        else:
            self.parity.sums.append(error)


def _clipped(call: Operation, parts: list[Tensor]) -> tuple[list[Tensor], float]:
    """Return these parts of the gradients as clipped, and the share that rounding may add."""
    gradients = [weight.grad for weight in call.args[0]]
    doubt = 3 * max(torch.finfo(g.dtype).eps for g in gradients)  # two norms, a factor, a product
    if call.func.__name__ != "clip_grad_norm_":  # the others treat each value alone
        twins = [nn.Parameter(part) for part in parts]
        for twin in twins:
            twin.grad = twin.detach().clone()
        others = map_tensors((call.args[1:], call.kwargs | {"foreach": None}), Tensor.cpu)
        call.func(twins, *others[0], **others[1])
        return [twin.grad for twin in twins], doubt  # type: ignore[misc]
    most, order = float(call.argument(1, "max_norm")), float(call.argument(2, "norm_type", 2))
    if most == math.inf:  # it only measures
        return parts, 0
    true, own = _norm(torch.stack([_norms(g, order) for g in gradients]), order, dim=0)
    # The CPU's own float32 sum of millions of squares is far off. Each addend may round once.
    ceiling = max(map(torch.numel, gradients)) * torch.finfo(torch.float32).eps
    doubt += _FLOAT32.noise * min(ceiling, abs(float(own / true) - 1))
    return [part * min(most / (float(true) + 1e-6), 1) for part in parts], doubt


def _norms(gradient: Tensor, order: float) -> Tensor:
    """Return its norm in float64, and as the CPU computes it in the gradient's type."""
    flat = gradient.detach().cpu().flatten()
    chunks = [_norm(copy_for(True, chunk), order) for chunk in flat.split(_CHUNK)]
    return torch.stack([_norm(torch.stack(chunks), order), _norm(flat, order).double()])


def _part(gradient: Any) -> Tensor:
    return thinned(gradient).to(torch.promote_types(gradient.dtype, torch.float32), copy=True)


def _is_plain(tensor: Tensor | None) -> bool:
    return tensor is not None and is_dense(tensor) and not is_distributed(tensor)


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
