"""Reads each step's loss and gradient norm, and at the first NaN asks where it came from."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kit.errors import headline
from kit.job.curves import CurveKeeper
from kit.live.job import origins
from kit.live.job.passes import Pass
from kit.live.ranks import world
from kit.private.torch import foreach_norm
from kit.replay.loop.tape import UnreplayableError
from kit.replay.operation import Operation
from kit.replay.operators.callers import Callers
from kit.tensors import is_dense, is_distributed
from kit.watcher.probes.probe import Probe

if TYPE_CHECKING:
    from kit.live.job.watcher import JobWatcher

_MOST_BYTES, _MOST_PASSES = 1 << 26, 64  # of a step's earlier micro-batches, which are kept
_NORMS_SHARE = 0.003  # of the job's time
_LAZY_STEPS = 16  # whose losses are read together, once their graphs have long run


class Numbers(Probe):
    part = "losses"
    loop: JobWatcher

    def start(self) -> None:
        self.loss = CurveKeeper("Loss")
        self.norm = CurveKeeper("Gradient norm", keeps_peak=True)
        self.wrong: dict[str, float] = {}  # the first that is not finite, by place
        self.origin, self.has_origin = "", False
        self.open: Pass | None = None
        self._passes: list[Pass] = []
        self._has_all = True  # of this step's passes
        self._losses: list[Tensor] = []
        self._unread: list[tuple[int, list[Tensor]]] = []
        self._unscaled: Any = None  # the loss that a scaler was given
        self._clipped: Tensor | None = None  # the norm that clipping found
        self._norms_from = 0.0  # the time at which one more can be afforded
        self.wrap(torch.amp.GradScaler, "scale", lambda c: setattr(self, "_unscaled", c.args[1]))
        self.wrap(torch.amp.GradScaler, "update", lambda _: self._drop_skipped())

    def keep(self, call: Operation, result: Any, generators: Any = None) -> None:
        if self.open:
            self.open.add(call, result, generators)

    def before_model(self, model: nn.Module) -> Any:
        """Return the generators' states, if this call is to be kept."""
        if self.wrong or not (self.loop.may_listen and torch.is_grad_enabled()):
            return None
        if self.open and model in self.open.models and self.open.size > _MOST_BYTES:
            self.open = None  # as in a validation without no_grad, whose batches would pile up
        self.open = self.open or Pass(self.loop.device.torch_device)
        return self.open.before_model()

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        given, self._unscaled = self._unscaled, None
        losses = [given] if isinstance(given, Tensor) else roots
        losses = [_local(loss.detach()) for loss in losses if loss.numel() == 1]
        self._losses += losses
        if done := self.open:
            self.open, done.loss = None, losses[0] if losses else None
            done.end(roots)
            self._passes.append(done)
        self._has_all &= bool(done)
        passes = self._passes
        if len(passes) > _MOST_PASSES or sum(p.size for p in passes[:-1]) > _MOST_BYTES:
            self._passes, self._has_all = [*filter(_is_wrong, passes)][:1] or passes[-1:], False

    def clipped(self, norm: Any) -> None:
        self._clipped = _local(norm) if isinstance(norm, Tensor) else None
        self.check_loss()  # a loop may skip the update for this norm

    def check_loss(self) -> None:
        """Look at the losses since the last update, unless a reading would cut a graph."""
        is_due = not (self.wrong or self.loop.device.is_lazy)
        if is_due and not math.isfinite(loss := _total(self._losses)):
            self._found("loss", loss, [*filter(_is_wrong, self._passes)][:1])

    def before_update(self, optimizer: Optimizer) -> None:
        if self.loop.device.is_lazy:  # a reading would cut its graph
            return
        norm, is_whole = self._gradient_norm(optimizer)
        if is_whole:
            self.norm.add(self.loop.number, norm)
        self.check_loss()
        if not (self.wrong or math.isfinite(norm)):
            self._found("gradient", norm, self._passes, backward=True)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.loop.device.is_lazy or self.wrong:
            return
        if not math.isfinite(loss := _total(self._losses)):  # a closure's, or a library's own step
            self._found("loss", loss, [])
        self._passes, self._has_all = [], True

    def end_step(self, number: int) -> None:
        self._unread.append((number, self._losses))
        self._losses, self._passes, self.open, self._clipped = [], [], None, None
        if not self.loop.device.is_lazy:
            self.read()
        elif len(self._unread) >= _LAZY_STEPS:
            self.read(but=2)

    def read(self, but: int = 0) -> None:
        while len(self._unread) > but:
            step, losses = self._unread.pop(0)
            if losses:
                self.loss.add(step, loss := _total(losses))
                if not (math.isfinite(loss) or self.wrong):
                    self.wrong[f"loss at step {step}"] = loss
                    self.origin = "On a lazy device, `kit run` looks for its operator."

    def left_out(self, loss: Tensor, value: float) -> None:
        """Hear of a loss that the loop has found not to be finite, and has not trained on."""
        kept, self.open = self.open, None
        if not self.wrong:
            if kept:
                kept.end([loss])
            self._found("loss", value, [kept] if kept else [])

    def _drop_skipped(self) -> None:
        """Forget a step that the scaler skipped for its gradients. Its loss must be finite."""
        if self._passes:
            self.check_loss()
            self._losses, self._passes, self._clipped = [], [], None

    def _gradient_norm(self, optimizer: Optimizer) -> tuple[float, bool]:
        """Return the norm, and whether it is of all gradients. A NaN spreads to the first one."""
        norm, self._clipped = self._clipped, None
        if norm is not None:
            return float(norm), True
        found = (w.grad for group in optimizer.param_groups for w in group["params"])
        gradients = [g for g in (_local(g) for g in found if g is not None) if is_dense(g)]
        if not gradients:
            return 0, False
        is_whole = time.perf_counter() >= self._norms_from
        gradients = gradients if is_whole else [min(gradients[:2], key=Tensor.numel)]
        _total(self._losses[-1:])  # the wait for the backward pass is no cost of the norm's
        began = time.perf_counter()
        with torch.no_grad():
            norms = foreach_norm(gradients)
            total = float(torch.stack([n.to(norms[0].device).abs().float() for n in norms]).norm())
            if math.isinf(total) and all(g.isfinite().all() for g in gradients):
                return 0, False  # only its square is too large for the type
        if is_whole:
            self._norms_from = began + (time.perf_counter() - began) / _NORMS_SHARE
        return total / float(getattr(optimizer, "grad_scale", None) or 1), is_whole

    def _found(self, what: str, value: float, passes: list[Pass], backward: bool = False) -> None:
        self.wrong[f"{what} at step {self.loop.number}"] = value
        self.loop.pause_sampling()
        try:
            self.origin = self._locate(passes, backward)
        except Exception as error:
            cause = error if isinstance(error, UnreplayableError) else headline(error)
            self.origin = f"The kit could not repeat the pass to find its operator. {cause}"
        self.loop.is_urgent = True

    def _locate(self, passes: list[Pass], backward: bool) -> str:
        loop, (rank, ranks) = self.loop, world()
        weights = [w for kept in passes for model in kept.models for w in model.parameters()]
        if not passes or any(map(loop.sharding.is_sharded, weights)):
            raise UnreplayableError(
                "It does that only for models that are neither compiled nor sharded, and "
                "optimizers with no closure. `kit run` takes any."
            )
        unsteady = (
            "The same call gave finite numbers when it was repeated, so the hardware is "
            f"unrepeatable: host {socket.gethostname()}, rank {rank}. Test that device."
        )
        for kept in passes:
            with ExitStack() as undo:
                undo.enter_context(kept.leaving_no_trace())
                callers = undo.enter_context(Callers(loop.name_of, lambda _: nullcontext()))
                tracing = origins.Tracing(callers)
                results = kept.repeat(tracing)
                if backward:
                    trained = [w for w in dict.fromkeys(weights) if w.requires_grad]
                    with tracing:
                        results = torch.autograd.grad(results, trained, allow_unused=True)  # type: ignore[assignment]
                found = (tracing.origin_of(result) for result in results if result is not None)
                if origin := next(filter(None, found), None):
                    self.has_origin = True
                    return origins.explain(origin, loop.device, loop.name_of, unsteady)
        if backward and ranks > 1:
            return "This rank's own gradients are finite when repeated, so it came from another."
        if all(kept.is_intact for kept in passes) and (self._has_all or not backward):
            self.has_origin = True
            also = " Or the code keeps a state of its own, or changes the gradients itself."
            return unsteady.replace("same call", "same pass, with the same draws,") + also
        return "It did not recur in the part of the pass that the kit could repeat."


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def _total(losses: list[Tensor]) -> float:
    return sum(value for loss in losses for value in loss.cpu().real.flatten().tolist())


def _is_wrong(kept: Pass) -> bool:
    return kept.loss is not None and not math.isfinite(_total([kept.loss]))
