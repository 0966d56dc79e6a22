"""A steady step through the kit's helpers, and the same loop by hand. `make bench` runs it.

The model is the tiny BERT, whose short step shows overhead most. The two loops take turns.
Prints the two median times, in seconds.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

from benchmarks.cells import run_notebook

WARM_UP, STEPS = 10, 300


def main(device: str) -> None:
    notebook = run_notebook("bert", until="recipe", device=device)
    target, recipe, batches = (notebook[name] for name in ("target", "recipe", "batches"))
    kit_model = target.prepare_model(recipe.new_model())
    hand_model = recipe.new_model().to(target.torch_device)
    kit_optimizer, hand_optimizer = map(recipe.make_optimizer, (kit_model, hand_model))
    if device != "cpu":
        import torch_xla.core.xla_model as xm
        from torch_xla import sync

    def through_the_kit(batch: Any) -> Any:
        loss = recipe.train_step(kit_model, target.prepare_batch(batch), kit_optimizer, target)
        target.synchronize()
        return loss

    def by_hand(batch: Any) -> Any:
        loss = hand_model(**{k: v.to(target.torch_device) for k, v in batch.items()}).loss
        loss.backward()
        hand_optimizer.step()
        hand_optimizer.zero_grad()
        if device != "cpu":
            sync()
            xm.wait_device_ops()
        return loss

    seconds: dict[Any, list[float]] = {through_the_kit: [], by_hand: []}
    for step in range(WARM_UP + STEPS):
        for loop in list(seconds)[:: 1 if step % 2 else -1]:
            started = time.perf_counter()
            loop(batches[step % len(batches)])
            seconds[loop].append(time.perf_counter() - started)
    print(*(statistics.median(times[WARM_UP:]) for times in seconds.values()))


if __name__ == "__main__":
    main(sys.argv[1])
