"""How often each sampled method catches a planted fault, and whether a long watch stays green.

    "$(kit build stock)" -m benchmarks.sampling [METHOD ...]

Each trial has its own seed, from 1000 on, which chooses the numbers and the fault's place. The same
work without the fault counts the false alarms. docs/budget.md has the figures.
"""

from __future__ import annotations

import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr
from io import StringIO
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import kit
from kit.devices import open_device
from kit.live.job import surveys
from kit.replay.operators.sampler import Sampler
from kit.selftest.kernels import KernelChange, PlantedKernel, scaled
from kit.watcher.operators.surveying import Surveyor

aten = torch.ops.aten
TRIALS, STEPS = 100, 10_000
Trial = Callable[[bool], bool]  # given whether to plant its fault, it returns whether it is red


def randn(*shape: int) -> Tensor:
    return torch.randn(*shape).bfloat16()


def operator(work: Callable[[], Any], change: Callable[[], KernelChange]) -> Trial:
    def trial(is_planted: bool) -> bool:
        surveyor = Surveyor(open_device("cpu"), Sampler(0, seed=random.randrange(1 << 30)))
        with PlantedKernel(change()) if is_planted else nullcontext():
            with surveyor.watching(1, str):
                work()
            return bool(surveyor.finish(reproduce=False).faults)

    return trial


def spoiled(op: Any, *sides: int, by: float | None = None) -> Callable[[], KernelChange]:
    """Lose a patch with these last sides; or add `by` times the result's root mean square to it."""

    def change() -> KernelChange:
        shares = [random.random() for _ in range(4)]

        def kernel(real: Any, *args: Any, **kwargs: Any) -> Any:
            returned = real(*args, **kwargs)
            result = returned[0] if isinstance(returned, tuple) else returned
            if result.numel() >= 1 << 18:  # so no repeat of a sample shows it
                lengths = [1] * (result.dim() - len(sides)) + list(sides)
                starts = [
                    int(s * (n - k)) for s, n, k in zip(shares, result.shape, lengths, strict=False)
                ]
                patch = result[tuple(slice(a, a + k) for a, k in zip(starts, lengths, strict=True))]
                patch.zero_() if by is None else patch.add_(by * result.float().std())
            return returned

        return KernelChange("", op, kernel, any_type=True)

    return change


def product() -> Tensor:
    return randn(1024, 1024) @ randn(1024, 1024)


def convolution() -> Tensor:
    return F.conv2d(randn(16, 32, 28, 28), randn(64, 32, 3, 3), padding=1)


def attention() -> Tensor:
    return F.scaled_dot_product_attention(*randn(3, 2, 16, 256, 64), is_causal=True)


class Scaled(torch.autograd.Function):
    factor = 1.0  # only while the loop's own backward pass runs

    @staticmethod
    def forward(_context: Any, inputs: Tensor) -> Tensor:
        return inputs.clone()

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> Tensor:
        return gradient * Scaled.factor


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(Scaled.apply(self.up(self.norm(x)))))


def loop(steps: int, factor: float = 1, in_bf16: bool = False, layers: int = 6) -> None:
    model = nn.Sequential(*(Layer() for _ in range(layers)), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(steps):
        inputs = torch.randn(64, 64)
        with torch.autocast("cpu", torch.bfloat16, in_bf16):
            loss = F.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
        Scaled.factor = factor
        loss.backward()
        Scaled.factor = 1
        optimizer.step()
        optimizer.zero_grad()


def step(check: str, factor: float = 1, in_bf16: bool = False, drift: float = 0) -> Trial:
    def trial(is_planted: bool) -> bool:
        place = random.random()

        def spoil(optimizer: Any, *_: Any) -> None:
            weights = optimizer.param_groups[0]["params"]
            if is_planted and drift and weights[0].dtype is torch.float32:
                weights[int(place * len(weights))].data.mul_(1 + drift)

        options: dict[str, Any] = {"budget_gb": 0.004, "operators": False, "checked_steps": 2}
        with register_optimizer_step_post_hook(spoil), kit.watch(**options) as run:
            loop(2, factor if is_planted else 1, in_bf16)
        assert "Sampled" in run.caveats[-1]
        return not run.checks[check]

    return trial


METHODS = {
    "a product 0.1% too large": operator(product, lambda: scaled(0.001, "bf16", aten.mm.default)),
    "a product's lost tile": operator(product, spoiled(aten.mm.default, 16, 16)),
    "a product's one element": operator(product, spoiled(aten.mm.default, 1, by=2)),
    "a convolution's lost patch": operator(convolution, spoiled(aten.convolution.default, 4, 4)),
    "attention's lost rows": operator(
        attention, spoiled(aten._scaled_dot_product_flash_attention_for_cpu.default, 16, 64)
    ),
    "a GELU 1% too large": operator(
        lambda: F.gelu(randn(1024, 1024)), lambda: scaled(0.01, "bf16", aten.gelu.default)
    ),
    "a GELU's lost tile": operator(
        lambda: F.gelu(randn(1024, 1024)), spoiled(aten.gelu.default, 16, 16)
    ),
    "blocks, 0.1% in float32": step("gradients", 1.001),
    "blocks, 3% in bf16": step("gradients", 1.03, in_bf16=True),
    "an update of one tensor": step("updates", drift=1e-4),
}


def long_watch() -> None:
    """Sample twenty times as often as a real job would be."""
    surveys.SHARE *= 20
    for in_bf16 in (False, True):
        with tempfile.TemporaryDirectory() as folder, kit.watch(whole_run=True, out=folder) as run:
            loop(STEPS, in_bf16=in_bf16, layers=2)
        print(
            f"{STEPS:,} steps, bf16={in_bf16}: passed={bool(run)}. {run.checks['operators'].detail}"
        )


def main() -> None:
    for name, trial in METHODS.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        red = {True: 0, False: 0}
        for seed in range(1000, 1000 + TRIALS):
            for is_planted in red:
                random.seed(seed)
                torch.manual_seed(seed)
                with redirect_stderr(StringIO()):
                    red[is_planted] += trial(is_planted)
        print(f"{name}: {red[True]} of {TRIALS} caught, {red[False]} false alarms", flush=True)
    if not sys.argv[1:] or "long" in sys.argv:
        long_watch()


if __name__ == "__main__":
    main()
