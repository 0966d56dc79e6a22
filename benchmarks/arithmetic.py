"""Counts the float64 products of a whole check, at Llama 2 7B's depth and proportions.

Its widths, vocabulary and 4,096 tokens are divided by 8, so each product of the step and of its
replay shrinks by 512, and the default budget by 64. An operator's sample shrinks by 64 at most.
Time is no limit, as on a host with many cores. Prints the check's TFLOP and a step's, scaled back.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count
from transformers import LlamaConfig, LlamaForCausalLM

import kit

SHRINK, STEPS = 8, 4
DEFAULT_BUDGET_GB = 31
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
FORMULAS: dict[str, Any] = {
    name: flop_registry[getattr(torch.ops.aten, name)] for name in ("mm", "addmm", "bmm", "baddbmm")
} | {
    FLASH: lambda *args, **_: sdpa_flop_count(*args[:3]),
    f"{FLASH}_backward": lambda *args, **_: sdpa_backward_flop_count(*args[:4]),
}
flops = Counter[torch.dtype]()
library = torch.library.Library("aten", "IMPL")


def count(name: str) -> None:
    """Wrap the kernel, since the kit computes in threads of its own, where no mode reaches."""
    real = torch.library.get_kernel(f"aten::{name}", "CPU")

    def counted(keys: Any, *args: Any, **kwargs: Any) -> Any:
        flops[args[0].dtype] += FORMULAS[name](
            *tree_map_only(torch.Tensor, lambda t: t.shape, args)
        )
        return real.call_boxed(keys, *args, **kwargs)

    library.impl(name, counted, "CPU", with_keyset=True)


def main() -> None:
    for name in FORMULAS:
        count(name)
    sizes = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
    sizes |= {"num_attention_heads": 32}
    config = LlamaConfig(num_hidden_layers=32, **{key: n // SHRINK for key, n in sizes.items()})
    model = LlamaForCausalLM(config)
    batches = torch.randint(config.vocab_size, (STEPS, 1, 4096 // SHRINK))
    model(batches[0], labels=batches[0]).loss.backward()
    step, without = flops[torch.float32], check(model, batches, operators=False)
    samples = check(model, batches, operators=True) - without
    print((without * SHRINK**3 + samples * SHRINK**2) / 1e12, step * SHRINK**3 / 1e12)


def check(model: torch.nn.Module, batches: torch.Tensor, operators: bool) -> int:
    flops.clear()
    budget: dict[str, Any] = {"budget_gb": DEFAULT_BUDGET_GB / SHRINK**2, "budget_seconds": 1e6}
    with kit.watch(operators=operators, equivalences=True, **budget) as run:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for tokens in batches:
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    run.assert_ok()
    print(run.caveats[-1])
    return flops[torch.float64]


if __name__ == "__main__":
    main()
