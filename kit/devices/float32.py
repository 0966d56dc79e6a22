"""torch's switches that let float32 products run in fewer bits.

From torch 2.9 there are two sets, and reading an older switch raises while they disagree.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any

_NEWER = (
    "cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn",
)  # fmt: skip
_MATMUL, _CUDNN = "float32_matmul_precision", "backends.cudnn.allow_tf32"  # the older ones
_XLA = "XLA"
# "high" on a TPU is three passes in bf16, which keep more than TF32 does.
_PRECISIONS = {"tf32": "tf32", "high": "tf32"} | dict.fromkeys(
    ("bf16", "medium", "default"), "bf16-products"
)
ON_HOST = {"matmul": "mkldnn.matmul", "conv": "mkldnn.conv", "rnn": "mkldnn.rnn"}
_VENDORS = ("backends.mkldnn.allow_tf32", "npu.matmul.allow_hf32", "npu.conv.allow_hf32")


def use_all_bits() -> None:
    """Switch them all off. oneDNN's also govern the references on the CPU."""
    import torch

    backends: Any = torch.backends
    torch.set_float32_matmul_precision("highest")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        backends.cudnn.allow_tf32 = False
    if hasattr(backends, "fp32_precision"):
        for part in _newer_parts().values():
            part.fp32_precision = "ieee"


def allowed(**parts: str) -> dict[str, str]:
    """Return the precision of each kind of product whose switch allows fewer bits.

    allowed(matmul="cuda.matmul", conv="cudnn.conv")  # {"conv": "tf32"}, as torch starts
    """
    found = {kind: _PRECISIONS.get(_switch(part), "") for kind, part in parts.items()}
    return {kind: precision for kind, precision in found.items() if precision}


def of_matmul_switch() -> dict[str, str]:
    """Return the same for a device on which every product follows the one older switch."""
    import torch

    return for_all(torch.get_float32_matmul_precision())


def for_all(setting: str) -> dict[str, str]:
    precision = _PRECISIONS.get(setting)
    return dict.fromkeys(("matmul", "conv", "attention"), precision) if precision else {}


def as_code(precision: str | None) -> list[str]:
    """Return the lines with which a script that needs only torch allows products this precision."""
    setting = {"tf32": "high", "bf16-products": "medium"}.get(precision or "", "highest")
    return [
        f"torch.set_float32_matmul_precision({setting!r})",
        f"torch.backends.cudnn.allow_tf32 = {setting != 'highest'}",
    ]


def _switch(part: str) -> str:
    import torch

    if hasattr(torch.backends, "fp32_precision"):
        return str(attrgetter(part)(torch.backends).fp32_precision)
    if part.startswith("cudnn"):
        return "tf32" if torch.backends.cudnn.allow_tf32 else "ieee"
    setting = torch.get_float32_matmul_precision()
    return "high" if part == "cuda.matmul" and setting == "medium" else setting


@contextmanager
def kept() -> Iterator[None]:
    """Put every switch back afterwards."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch 2.9 warns of the older ones
        before = read_switches()
    try:
        yield
    finally:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            write_switches(before)


@contextmanager
def all_bits_on_host() -> Iterator[None]:
    """Keep a reference's float32 whole, though the user's switches also govern oneDNN."""
    is_short = bool(allowed(**ON_HOST))
    with kept() if is_short else nullcontext():
        if is_short:
            use_all_bits()
        yield


def read_switches() -> dict[str, Any]:
    """Return every switch as it was set, for `write_switches`."""
    import torch

    backends: Any = torch.backends
    found = {}
    for name in _VENDORS:
        with suppress(AttributeError):
            found[name] = attrgetter(name)(torch)
    with suppress(KeyError, AttributeError):  # torch_xla 2.5 cannot say
        found[_XLA] = sys.modules["torch_xla"]._XLAC._xla_get_mat_mul_precision()
    if not hasattr(backends, "fp32_precision"):
        found[_MATMUL] = torch.get_float32_matmul_precision()
        return found | {_CUDNN: backends.cudnn.allow_tf32}
    for name, part in _newer_parts().items():  # one that is unset shows its parent's value
        found[name], part.fp32_precision = part.fp32_precision, "none"
    for value in ("tf32", "ieee"):  # an older switch can be read beside one of these
        for part in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            part.fp32_precision = value
        with suppress(RuntimeError):
            found[_MATMUL] = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            found[_CUDNN] = backends.cudnn.allow_tf32
    write_switches(found)
    return found


def write_switches(values: dict[str, Any]) -> None:
    import torch

    torch.set_float32_matmul_precision(values[_MATMUL])
    if _XLA in values:
        sys.modules["torch_xla"]._XLAC._xla_set_mat_mul_precision(values[_XLA])
    for name in (name for name in (_CUDNN, *_VENDORS) if values.get(name) is not None):
        owner, _, switch = name.rpartition(".")
        setattr(attrgetter(owner)(torch), switch, values[name])
    if hasattr(torch.backends, "fp32_precision"):
        for name, part in _newer_parts().items():
            part.fp32_precision = values[name]


def _newer_parts() -> dict[str, Any]:
    """Return the owners of the newer switches, parents first."""
    import torch

    return {"": torch.backends} | {name: attrgetter(name)(torch.backends) for name in _NEWER}
