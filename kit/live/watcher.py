"""The watcher of a block, whose model and optimizer may be older than it is."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Self

from kit.checks.purposes import Checking
from kit.devices import Device
from kit.errors import AbsentError, KitError
from kit.live.compiled import EarlierCompiled
from kit.live.devices import adapter_for
from kit.live.ranks import meet_ranks, world
from kit.private.torch import get_current_function_mode_stack
from kit.replay import optimizers
from kit.replay.compiled import graphs_compiled
from kit.replay.loop.by_hand import ByHand
from kit.replay.loop.step import LoopStep
from kit.replay.loop.taping import Taping
from kit.replay.operation import Operation
from kit.watcher.evidence import Evidence
from kit.watcher.gathering import placement_of
from kit.watcher.plan import Plan
from kit.watcher.timing import StepTimer

_UNCOUNTED = AbsentError(
    "The code was compiled before the block, so its graphs cannot be counted. The step replay "
    "judges what they computed.",
    applies=True,
)


class BlockWatcher(Checking):
    """Record from the block's first line, and never stop the loop.

    An optimizer from before the block counts once its weights are used: a kernel also holds those
    of earlier experiments, and no step must wait for them.
    """

    traces_handlers = False  # the tracer is the debugger's, and what the block catches is its own
    rank = 0

    def __init__(self, plan: Plan, device: str | Device | None) -> None:
        self._asked = device
        adapter = adapter_for(torch.device("cpu")) if isinstance(device, str | None) else device
        super().__init__(plan, adapter, self._stop_recording)
        self.finish = lambda: self.device.synchronize()  # whichever device it turns out to be
        self.precompiled = EarlierCompiled(self.compiler)
        self.timer = StepTimer(self.device, self._graphs)
        self._earlier: WeakSet[Optimizer] = WeakSet()
        self._adopted: WeakSet[Optimizer] = WeakSet()  # of those, and yet to step
        self._is_stopped = False
        self._place: torch.device | None = None  # of the weights

    def __enter__(self) -> Self:
        super().__enter__()
        self.callback(self._leave_thread)
        living = gc.get_objects()
        self.enter_context(self.precompiled.listening(living))
        for optimizer in (item for item in living if issubclass(type(item), Optimizer)):
            if "param_groups" not in vars(optimizer) or isinstance(optimizer, ByHand):
                continue  # a library's wrapper only forwards to another
            self._earlier.add(optimizer)
            # Nothing else shows that a plain tensor is a weight.
            if not all(isinstance(weight, nn.Parameter) for weight in optimizers.held(optimizer)):
                self.names.optimizers[id(optimizer)] = optimizer
        with self._refusing():
            self._join()
            self._begin()
        return self

    def finish_last_step(self) -> None:
        """End the step that is under way, if it waits only for a further optimizer's turn."""
        self.end_if_over()
        if self._turns:
            with self.guard():
                self._end()

    def gather(self) -> Evidence:
        evidence = super().gather()
        if self.precompiled.was_called and not evidence.has("compilation"):
            evidence.add(compilation=_UNCOUNTED)
        return evidence

    @property
    def compiles(self) -> bool:
        return self.precompiled.was_called or bool(self.compiler.account.backends)

    def wants(self, number: int) -> bool:
        return not self._is_stopped and super().wants(number)

    def met_optimizer(self, optimizer: Optimizer) -> None:
        is_first = not (self._has_optimizer or self.backwards or isinstance(optimizer, ByHand))
        if is_first and self.step and self.number == 1:  # so far the block was setting up
            self._recording.close()
            self.step.writer.is_aside, self.step = True, None
            self.names.forget()
            self.watched.models.clear()
        super().met_optimizer(optimizer)

    def met_model(self, prefix: str, model: nn.Module) -> None:
        self.watched.models[prefix] = type(model).__name__

    def begin_turn(self, optimizer: Optimizer) -> None:
        if not self._has_optimizer:  # it was loaded or copied, or the collector does not list it
            super().met_optimizer(optimizer)
        self._earlier.discard(optimizer)
        self._adopted.discard(optimizer)
        held = optimizers.held(optimizer) if self._adopted else set()
        for replaced in [o for o in self._adopted if held & optimizers.held(o)]:
            self._adopted.discard(replaced)
            self.names.optimizers.pop(id(replaced), None)
        super().begin_turn(optimizer)

    def ended(self, step: LoopStep | None) -> None:
        super().ended(step)
        if step and self.watched.steps:  # later the block may move its model, as Lightning does
            self._placement = placement_of(self.watched)

    def _leave_thread(self) -> None:
        """Take the first step's mode off this thread, also if the loop has run in another."""
        self._leave_alone()
        for mode in get_current_function_mode_stack():
            if isinstance(mode, Taping):
                mode.__exit__()

    def _graphs(self) -> int:
        return graphs_compiled() if self.precompiled.was_called else self.compiler.account.graphs

    def _stop_recording(self) -> None:
        self._is_stopped = True

    def _call_module(self, call: Operation) -> Any:
        self.end_if_over()
        if (taping := self.taping()) and not (taping.writer.open or taping.writer.is_off):
            with taping.writer.aside():
                self._meet(call.args[0].parameters())
        return super()._call_module(call)

    def _before_backward(self, roots: Any) -> None:
        if self.is_busy:
            return
        if self.step:
            with self.step.writer.aside():
                self._meet(self.step.stage.live.weights.values(), is_trained=True)
        elif not self._has_optimizer:  # the plan begins at a later step
            self._adopt(_weights_behind(roots))
        for unused in self._earlier if self.number == 1 else ():
            self.names.optimizers.pop(id(unused), None)
        super()._before_backward(roots)

    def _meet(self, weights: Iterable[Tensor], is_trained: bool = False) -> None:
        """Find the device and the earlier optimizers of weights that a recorded step uses."""
        if not (weights := list(weights)):
            return
        if is_trained or torch.is_grad_enabled():
            self._adopt(weight for weight in weights if weight.requires_grad)
        with self._refusing():
            if self._has_optimizer or is_trained:  # as every rank has come to train
                self._join()
            self._find_device(weights, is_trained)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Note why the block cannot be checked, and let it train unwatched."""
        try:
            yield
        except KitError as error:
            self.failure = self.failure or str(error)
            self._leave_alone()

    def _join(self) -> None:
        rank, size = world()
        if size > self.sharding.team.size:
            self.rank = rank
            if self.watched.steps:
                raise KitError(
                    "A process group was started after the block had begun to train.",
                    "Give the ranks' training a block of its own.",
                )
            groups = [meet_ranks(rank, size)]
            self.join_ranks(rank, size, groups.pop)  # only the team holds it, and so can close it

    def _adopt(self, weights: Iterable[Tensor]) -> None:
        used = set(weights) if self._earlier else set()
        for optimizer in [o for o in self._earlier if not used.isdisjoint(optimizers.held(o))]:
            self._earlier.discard(optimizer)
            self._adopted.add(optimizer)
            super().met_optimizer(optimizer)

    def _find_device(self, weights: list[Tensor], is_trained: bool) -> None:
        """Take the first device beside the host, which counts only once weights train there."""
        if self._place or not isinstance(self._asked, str | None):
            return
        away = [weight.device for weight in weights if weight.device.type not in ("cpu", "meta")]
        if away or is_trained:
            self._place = away[0] if away else torch.device("cpu")
            self.device = adapter_for(self._place, self._asked)
            self.watched.device = self.timer.device = self.device
            self.compiler.require = self.device.require_compiler
            self.timer.clear()


def _weights_behind(roots: Iterable[Any]) -> Iterable[Tensor]:
    """Yield the tensors that a backward pass from these gives a gradient."""
    waiting: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
    met = {None}
    while waiting:
        if (node := waiting.pop()) not in met:
            met.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
