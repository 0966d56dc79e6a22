"""One replica of `torch_xla.launch` as a rank: a process on a TPU, a thread on the CPU runtime.

Its collectives are taped as what they promise, and the references keep that promise in float64.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor, distributed

from kit.devices import Device
from kit.errors import KitError
from kit.private.torch import disable_current_modes
from kit.private.xla import bindings
from kit.replay import optimizers, threads
from kit.replay.choices import recomputing
from kit.replay.loop.operations import tensors_in
from kit.replay.loop.tape import UnreplayableError
from kit.replay.loop.writer import Writer
from kit.replay.operation import Operation
from kit.replay.team import Team
from kit.watcher.evidence import RankSums
from kit.watcher.patching import wrapped
from kit.watcher.watcher import Watcher

_COLLECTIVES = (
    *((xm, name, name) for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")),
    (xm, "collective_permute", "collective_permute"),
    # For a script that has imported xm.all_reduce by name.
    (bindings, "_xla_all_reduce", "all_reduce"),
    (bindings, "_xla_all_reduce_inplace", "all_reduce"),
)
_STUCK_SECONDS = 20
_FOREVER = timedelta(days=30)  # whoever started the replicas keeps the deadline
_compiling = threading.Lock()


class Replica(ExitStack):
    """Make this thread a rank of the kit's. The replicas find each other in the file `store`.

    `stuck` is called from another thread if XLA's all-reduce hangs, which nothing can cancel.
    """

    def __init__(self, device: Device, store: Path, stuck: Callable[[], object]) -> None:
        super().__init__()
        self.device, self._store, self._stuck = device, store, stuck
        self.rank: int = torch_xla.runtime.global_ordinal()
        self.size: int = torch_xla.runtime.world_size()
        self.threads: int = torch_xla.runtime.addressable_device_count()
        self.is_first_here = not device.torch_device.index
        self.sums: RankSums | None = None
        self.keeps_graph_whole = lambda: False  # for a loop whose replicas trace the same graph
        self._is_inside = False  # a collective, which may call another

    def __enter__(self) -> Replica:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = _FOREVER
        store = distributed.FileStore(str(self._store), self.size)
        self.team = Team(gloo(store, self.rank, self.size, options))
        if self.threads > 1:
            self.enter_context(threads.RankThread(self.is_first_here))
            self._adopt_autograd_thread()
            self.enter_context(wrapped(bindings, "_xla_step_marker", self._sync_in_turn))
            for owner, name, _ in _COLLECTIVES:
                self.enter_context(wrapped(owner, name, self._run_apart))
            self.device.report_workaround(
                "Replicas that are threads compile in turn, and a collective may get a graph of "
                "its own: on XLA's CPU runtime they meet only in one and the same compiled program."
            )
        return self

    def watch(self, watcher: Watcher) -> None:
        """Have an open watcher hear the collectives, until it closes. Call it on every replica."""
        watcher.sharding.replicas = self.size
        for owner, name, kind in (*_COLLECTIVES, (xm, "reduce_gradients", "reduce_gradients")):
            watcher.wrap(owner, name, partial(self._hear, watcher, kind))
        self.team.gather(None, "the start")  # no optimizer may step while a thread adds its hooks

    def sum_ranks(self) -> RankSums:
        """Return what XLA's all-reduce makes of one number from each replica."""
        if not self.sums:
            timer = threading.Timer(_STUCK_SECONDS, self._stuck)
            own = torch.tensor([self.rank + 1.0], device="cpu").to(self.device.torch_device)
            self.team.gather(None, "the first collective")
            if self.threads == self.size:  # a TPU's processes may take long to connect
                timer.start()
            total = xm.all_reduce(xm.REDUCE_SUM, own)
            self.device.synchronize()
            self.sums = RankSums(self.team.gather(float(total.cpu()), "the sum of the ranks"))
            timer.cancel()
        return self.sums

    def _adopt_autograd_thread(self) -> None:
        """Make this rank's the thread that runs the device's backward passes, and their hooks."""
        leaf = torch.zeros((), device=self.device.torch_device, requires_grad=True)
        adopt = threads.carried(lambda: None)
        leaf.register_hook(lambda _: adopt())
        (leaf * 2).backward()

    def _sync_in_turn(self, call: Operation) -> None:
        """Let one thread compile a graph, which the others then find in XLA's cache."""
        self.device.wait()  # not under the lock: the last graph may need another thread's sync
        with _compiling:
            call.func(*call.args[:2], **call.kwargs | {"wait": False})
        if call.argument(2, "wait", True):
            self.device.wait()

    def _run_apart(self, call: Operation) -> Any:
        """Give a collective a graph of its own, which is the same for all replicas."""
        if self.keeps_graph_whole():
            return call.run()
        self.device.synchronize()
        self.team.gather(None, "a collective")  # XLA aborts if they come 15 seconds apart
        result = call.run()
        self.device.synchronize()
        return result

    def _hear(self, watcher: Watcher, name: str, call: Operation) -> Any:
        if self._is_inside:
            return call.run()
        if recomputing():  # the kit then reads other gradients than the optimizer does
            raise KitError(
                "The kit cannot judge replicas that run a collective inside the backward pass, as "
                "they do under DDP and XLA's FSDP.",
                "Check the script with xm.optimizer_step, or on one device.",
            )
        writer = taping.writer if (taping := watcher.taping()) else None
        self._is_inside = True
        try:
            with watcher.pause_recording(), disable_current_modes():
                assert watcher.watched.spread
                watcher.watched.spread.rank_sums = self.sum_ranks()
                result = call.run()
        finally:
            self._is_inside = False
        if writer and not writer.is_off:
            with writer.aside():
                self._promise(writer, name, call, result)
            watcher.sharding.is_reduced |= bool(writer.after_sharing)
        return result

    def _promise(self, writer: Writer, name: str, call: Operation, result: Any) -> None:
        if writer.open or name not in ("reduce_gradients", "all_reduce", "all_gather"):
            raise UnreplayableError(
                f"The replicas exchange parts of a model or of its work through xm.{name}, as "
                "under XLA's FSDP. The kit cannot put those together."
            )
        if name == "reduce_gradients":
            self._require_all(call.argument(1, "groups", None))
            held, live = optimizers.held(call.argument(0, "optimizer")), writer.stage.live.weights
            writer.load(gradients=True, weights=False)
            weights = {name: weight for name, weight in live.items() if weight in held}
            writer.add(Operation(self.team.average_gradients, (weights,), {}))
            writer.after_sharing = len(writer.events)
        elif name == "all_reduce":
            given = list(tensors_in(call.argument(1, "inputs")))
            writer.stage.touch(given)  # as when the weights are broadcast
            for tensor, total in zip(given, list(tensors_in(result)) or given, strict=True):
                # Anything else is data, or a loss that is only logged.
                if tensor in writer.labels and not tensor.requires_grad:
                    self._promise_sum(writer, call, tensor, total)

    def _promise_sum(self, writer: Writer, call: Operation, tensor: Tensor, total: Tensor) -> None:
        if call.argument(0, "reduce_type") != xm.REDUCE_SUM:
            writer.labels.pop(total, None)  # it is taken on trust
            return
        self._require_all(call.argument(3, "groups", None))
        if total is not tensor:
            writer.label(writer.add(Operation(Tensor.clone, (tensor,), {})), total, True)
        scale = call.argument(2, "scale", 1)
        is_mean = abs(scale * self.size - 1) < 1e-9
        writer.add(Operation(self.team.add_up, (total, self.size if is_mean else 1), {}))
        if not is_mean and scale != 1:
            writer.add(Operation(Tensor.mul_, (total, scale), {}))
        if tensor.dim():  # or it may be their norm
            writer.sums_gradients |= not is_mean
            writer.after_sharing = len(writer.events)

    def _require_all(self, groups: list[list[int]] | None) -> None:
        if groups and len(groups[0]) < self.size:
            raise UnreplayableError("The replicas share their gradients within groups.")
