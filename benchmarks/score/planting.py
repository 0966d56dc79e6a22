"""Makes one kernel that a program uses 1% too large, and sees whether the kit notices."""

from __future__ import annotations

import hashlib
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.score import forking, totals
from benchmarks.score.corpus import Run
from kit.selftest.kernels import KernelChange, PlantedKernel

_ERROR = 0.01
# The kernels that a vendor tunes by hand. Each also stands for its backward kernel.
_KERNELS = (
    "mm", "addmm", "bmm", "convolution", "native_batch_norm", "cudnn_batch_norm",
    "native_layer_norm", "native_group_norm", "_softmax", "_log_softmax", "gelu", "silu", "tanh",
    "sigmoid", "threshold", "embedding_dense", "_ctc_loss", "upsample_bilinear2d",
    "max_pool2d_with_indices", "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
)  # fmt: skip


def judge(
    run: Run, train: Callable[[], None], check: Callable[..., totals.Row], seconds: float
) -> totals.Row:
    """`train` runs the program plainly, and `check` under the kit, inside a given context."""
    used = forking.call(partial(_kernels_of, train), seconds)
    if not used.value:
        print(used.output)
        return {"verdict": totals.NOT_WHOLE, "reason": "No kernel was found to plant a fault in."}
    name = min(used.value, key=lambda op: hashlib.sha256(f"{run.command} {op}".encode()).digest())
    change = KernelChange(name, pkgutil.resolve_name(f"torch:ops.{name}"), _wrong, any_type=True)
    before, after = check(), check(partial(PlantedKernel, change))
    is_named = _names(after, change.operator) and not _names(before, change.operator)
    # A check that fails without the fault too shows nothing.
    caught_by = [
        check_name
        for check_name, label in after["checks"].items()
        if label == "failed"
        if before["checks"].get(check_name) != label or (is_named and check_name == "operators")
    ]
    found = ", ".join(caught_by) + " (named)" * is_named or f"{after['verdict']} {after['reason']}"
    return after | {
        "verdict": totals.CAUGHT if caught_by else totals.MISSED,
        "reason": f"{change.operator}: {found}",
        "caught_by": caught_by,
        "is_named": is_named,
    }


def _names(row: totals.Row, operator: str) -> bool:
    return any(where.partition(" ")[0] == operator for where in row["wrong_operators"])


def _main_result(results: Any) -> torch.Tensor | None:
    """None in float64, which only the kit's reference uses."""
    first = next((leaf for leaf in tree_leaves(results) if leaf is not None), None)
    is_plain = type(first) is torch.Tensor and first.layout is torch.strided and not first.is_meta
    return first if is_plain and first.dtype in (torch.float32, torch.bfloat16) else None


def _wrong(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU's float32 twin is spared too: it runs in a thread that has no dispatch mode."""
    results = op(*args, **kwargs)
    if (result := _main_result(results)) is not None:
        result.mul_(1 + _ERROR)
    return results


def _kernels_of(train: Callable[[], None]) -> set[str]:
    """Return those that give a result other than zero, once training has begun."""
    used: set[str] = set()

    class Listing(TorchDispatchMode):
        has_begun = False

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            results = op(*args, **kwargs or {})
            self.has_begun |= torch._C._current_autograd_node() is not None
            namespace, name, overload = str(op).split(".")
            is_listed = (namespace, overload) == ("aten", "default")
            if self.has_begun and is_listed and name.partition("_backward")[0] in _KERNELS:
                result = _main_result(results)
                used.update([str(op)] if result is not None and result.any() else [])
            return results

    with Listing():
        train()
    return used
