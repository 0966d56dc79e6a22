"""Exceptions whose cure the kit's own workloads use, for code of the user's that meets them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from kit.host.planning.known import KnownEntry


class Trap(NamedTuple):
    devices: str
    exception: str
    advice: str


TRAPS = (
    Trap(
        "*",
        r"Unsupported device type '\w+'\. Supported device types are",
        "transformers swaps layers for kernels from the hub, and has none for this device. Give "
        "from_pretrained use_kernels=False.",
    ),
    Trap(
        "*",
        r"`fused=True` requires all the params to be floating point Tensors of supported devices",
        "PyTorch has no fused optimizer for this device, and newer Trainers take one by default. "
        "Set optim='adamw_torch', or leave fused=True out.",
    ),
    Trap(
        "cuda",
        r"Duplicate GPU detected|invalid device ordinal",
        "There are more ranks on this node than GPUs, and each needs its own. Start fewer, or "
        "see whether CUDA_VISIBLE_DEVICES hides some.",
    ),
    Trap(
        "xla-*",
        r"module 'torch' has no attribute 'xla'",
        "PyTorch's gradient checkpointing looks for torch.xla, which does not exist. Use "
        "torch_xla.utils.checkpoint.checkpoint in its place.",
    ),
    Trap(
        "xla-*",
        r"Expected query, key, and value to have the same dtype",
        "XLA's autocast does not cast the inputs of scaled_dot_product_attention. Load the model "
        "with attn_implementation='eager'.",
    ),
    Trap(
        "xla-*",
        r"Attempted to access the data pointer on an invalid python storage",
        "A lazy tensor has no memory to save. Move the model to the CPU before save_pretrained.",
    ),
    Trap(
        "xla-*",
        r"xrt_world_size",
        "This accelerate calls what torch_xla has dropped. Take accelerate 1.7 or later.",
    ),
)


def traps_met(problems: Sequence[str], device: str, entries: Sequence[KnownEntry]) -> list[str]:
    """Return the advice for these exceptions ("TypeName: message"), from traps and `entries`."""
    traps = [trap for trap in TRAPS if fnmatchcase(device, trap.devices)]
    traps += [
        Trap(device, entry.exception, f"{entry.title}. {entry.workaround or entry.cause}")
        for entry in entries
        if entry.exception and not entry.expect and not entry.where
    ]
    met = (trap for trap in traps if any(re.search(trap.exception, text) for text in problems))
    return [f"A known trap: {advice}" for advice in dict.fromkeys(trap.advice for trap in met)]
