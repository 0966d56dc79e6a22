"""What a replay would cost the host, against what it may.

The costs are counted from shapes, and not timed, so that a job gets the same check each time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kit.machine import cores, free_memory

GB = 1 << 30
# Bytes for each weight. Its copies are kept for each step, and a twin and its gradients once.
_KEPT, _TWIN, _STATE = 8, 16, 12
_PLAIN = 16  # as training with Adam takes them
_FLOPS = 20e9  # of one core in float64
_SECONDS_A_VALUE = 2e-8  # of an activation, forward and backward
_OPERATOR_VALUES = 2e6  # that are judged whole, for each second of the budget


@dataclass
class Cost:
    weights: int = 0
    frozen: int = 0  # of those
    activations: int = 0  # values, of the largest pass
    tape: int = 0  # bytes
    products: float = 0  # multiplications, forward
    values: int = 0  # of all passes

    def memory(self, steps: int) -> float:
        trained = self.weights - self.frozen
        copies = trained * (steps * _KEPT + _TWIN + _STATE) + self.frozen * _TWIN
        return copies + 4 * self.activations + steps * self.tape

    def whole_memory(self, steps: int) -> float:
        """Count also the outputs of one step's two references, of which one is in float64."""
        return self.memory(steps) + 3 * self.tape

    def seconds(self, steps: int) -> float:
        """Count two references, each with a backward pass of twice the forward's arithmetic."""
        return steps * (9 * self.products / (_FLOPS * cores()) + self.values * _SECONDS_A_VALUE)


class Budget:
    """Measure a step as it is recorded. Once one is over the budget, all later ones are too.

    Without `gigabytes`, it allows one, and three tenths of what the weights take to train.
    """

    def __init__(self, gigabytes: float | None, seconds: float, steps: int) -> None:
        self._gigabytes, self.seconds, self.steps = gigabytes, seconds, max(steps, 1)
        self.cost = Cost()
        self.is_over = False
        self.was_exceeded = False  # by a step that has no blocks, and that the machine could hold
        self.has_blocks: Callable[[], bool] = lambda: True  # compiled code has none
        self.counts_passes = True  # ranks must decide alike, so by their weights alone
        self._free = free_memory()
        self._weights: set[int] = set()
        self._in_pass = 0
        self._on_host = 0  # weights that train in the memory that was free

    @property
    def memory(self) -> float:
        if self._gigabytes is not None:
            return self._gigabytes * GB
        free = self._free - _PLAIN * self._on_host
        return min(GB + 0.3 * _PLAIN * self.cost.weights, max(free / 2, GB))

    @property
    def operator_values(self) -> float:
        """How many values of a step's operators are judged whole, before samples take over."""
        return 0 if self.is_over else self.seconds * _OPERATOR_VALUES

    @property
    def estimate(self) -> str:
        memory, seconds = self.cost.whole_memory(self.steps) / GB, self.cost.seconds(self.steps)
        need = f"{memory:.2g} GB" if memory < 10 else f"{memory:,.0f} GB"
        need += f" and {seconds:,.0f} s" * (seconds > self.seconds)
        return (
            f"The kit would need at least {need} of the host to replay whole steps, and its budget "
            f"is {self.memory / GB:.3g} GB and {self.seconds:g} s."
        )

    def reconsider(self) -> bool:
        """Let a job with no blocks go over the default budget. Return whether it may."""
        self.is_over &= not (self._gigabytes is None and self.counts_passes)
        return not self.is_over

    def next_step(self) -> None:
        if not self.is_over:
            self.cost, self._weights, self._in_pass, self._on_host = Cost(), set(), 0, 0

    def add_weights(self, weights: Iterable[tuple[Tensor, int]]) -> None:
        for weight, count in weights:
            if id(weight) not in self._weights:
                self._weights.add(id(weight))
                self.cost.weights += count
                self.cost.frozen += count * (not weight.requires_grad)
                self._on_host += count * (weight.is_cpu and weight.requires_grad)
        self._judge()

    def add_call(self, given: list[Tensor], result: Any) -> None:
        if self.is_over or not isinstance(result, Tensor) or result.is_nested or result._is_view():
            return
        cost, count = self.cost, result.numel()
        terms = (
            math.prod(t.shape[1:]) for t in given[1:] if id(t) in self._weights and t.dim() > 1
        )
        cost.products += (
            count * max(terms, default=0) * given[0].is_floating_point() if given else 0
        )
        cost.values += count
        self._in_pass += count * result.requires_grad
        cost.activations = max(cost.activations, self._in_pass)

    def add_to_tape(self, tensor: Tensor) -> None:
        self.cost.tape += 0 if self.is_over else tensor.numel() * tensor.element_size()

    def end_call(self, is_backward: bool = False) -> None:
        self._in_pass *= not is_backward
        if self.counts_passes:
            self._judge()

    def _judge(self) -> None:
        cost = self.cost if self.counts_passes else Cost(self.cost.weights, self.cost.frozen)
        memory, seconds = cost.whole_memory(self.steps), cost.seconds(self.steps)
        if not self.is_over and (memory > self.memory or seconds > self.seconds):
            self.is_over = self.has_blocks() or (self.counts_passes and memory > 0.7 * self._free)
            self.was_exceeded = not self.is_over
