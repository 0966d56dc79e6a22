"""Large and odd shapes, at which a short accumulator or a tile's edge shows. OpInfo's are tiny."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LONG, _WIDE, _WORDS = 70_001, 4099, 50_257  # past 2**16; a prime past 2**12; GPT-2's vocabulary
# A few draws say little of their distribution.
_DRAW_IN_PLACE = ("uniform", "normal.in_place", "exponential", "cauchy", "log_normal")


def draws_numbers(name: str) -> bool:
    return name.removeprefix("nn.functional.") in (
        *_DRAW_IN_PLACE,
        "geometric",
        "bernoulli",
        "dropout",
    )


def large_samples(name: str, dtype: torch.dtype, trains: bool) -> list[Arguments]:
    """Return the arguments of an entry's further calls."""

    def t(*shape: int, mean: float = 0, spread: float = 1) -> Tensor:
        return (torch.randn(shape) * spread + mean).to(dtype).requires_grad_(trains)

    def call(*args: Any, **kwargs: Any) -> Arguments:
        return args, kwargs

    def sums() -> list[Arguments]:  # of terms with one sign, which stall a short accumulator
        return [call(t(2, _LONG, mean=0.5, spread=0.2), dim=1), call(t(_WIDE, 33, mean=1), dim=0)]

    def sums_and_total() -> list[Arguments]:
        return [*sums(), call(t(_LONG, mean=0.5, spread=0.2))]

    def softmax() -> list[Arguments]:
        return [call(t(3, _WORDS, spread=3), dim=-1)]

    def attention(queries: int, keys: int, **kwargs: Any) -> Arguments:
        return call(t(1, 2, queries, 72), t(1, 2, keys, 72), t(1, 2, keys, 72), **kwargs)

    table: dict[str, Callable[[], list[Arguments]]] = {
        **dict.fromkeys(["cumsum", "logsumexp"], sums),
        **dict.fromkeys(["sum", "mean", "var", "linalg.vector_norm"], sums_and_total),
        **dict.fromkeys(["softmax", "log_softmax"], softmax),
        "mm": lambda: [call(t(129, _WIDE), t(_WIDE, 67)), call(t(1, 1031), t(1031, 257))],
        "bmm": lambda: [call(t(3, 65, 1031), t(3, 1031, 33))],
        "addmm": lambda: [call(t(67), t(65, _WIDE), t(_WIDE, 67))],
        "baddbmm": lambda: [call(t(3, 65, 33), t(3, 65, 1031), t(3, 1031, 33))],
        "mv": lambda: [call(t(67, _WIDE), t(_WIDE))],
        "dot": lambda: [call(t(_LONG, mean=0.5, spread=0.2), t(_LONG, mean=0.5, spread=0.2))],
        "linear": lambda: [
            call(t(3, 343, 131), t(259, 131), t(259)), call(t(33, _WIDE), t(35, _WIDE), t(35))
        ],
        "conv2d": lambda: [call(t(2, 67, 19, 23), t(35, 67, 3, 3), t(35), padding=1)],
        "layer_norm": lambda: [call(t(33, _WIDE, mean=1), (_WIDE,), t(_WIDE), t(_WIDE))],
        "rms_norm": lambda: [call(t(33, _WIDE), (_WIDE,), t(_WIDE), 1e-6)],
        "group_norm": lambda: [call(t(2, 12, 67, 61, mean=1), 3, t(12), t(12))],
        "batch_norm": lambda: [call(t(9, 5, 67, 61, mean=1), None, None, t(5), t(5), True)],
        "cross_entropy": lambda: [call(t(3, _WORDS, spread=3), torch.tensor([0, 257, _WORDS - 1]))],
        "embedding": lambda: [call(t(7, 33), torch.randint(7, (_WIDE,)))],
        **dict.fromkeys(_DRAW_IN_PLACE, lambda: [call(t(_LONG).detach())]),
        "geometric": lambda: [call(t(_LONG).detach(), 0.3)],
        "bernoulli": lambda: [call(torch.full([_LONG], 0.25, dtype=dtype))],
        "dropout": lambda: [call(t(_LONG, mean=4), p=0.1)],
        "scaled_dot_product_attention": lambda: [
            attention(259, 259, is_causal=True), attention(5, 1031)
        ],
    }  # fmt: skip
    return table.get(name.removeprefix("nn.functional."), list)()
