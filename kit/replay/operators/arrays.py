"""NumPy for the judge; or, in an environment without it, torch's own imitation and its gaps."""

from __future__ import annotations

from array import array
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kit.private.torch import imitated_numpy

try:
    torch.empty(0, device="cpu").numpy()  # also fails where torch was built for another NumPy
    HAS_NUMPY = True
except RuntimeError:
    HAS_NUMPY = False

if TYPE_CHECKING or HAS_NUMPY:
    import numpy as np
else:
    np = imitated_numpy()

__all__ = ["np"]


def as_array(tensor: Tensor) -> Any:
    """Return an array that shares the tensor's memory."""
    return tensor.numpy() if HAS_NUMPY else np.asarray(tensor)


def as_tensor(values: Any) -> Tensor:
    """Return a tensor that shares the array's memory."""
    return torch.from_numpy(values) if HAS_NUMPY else values.tensor


def quietly() -> AbstractContextManager[Any]:
    """Silence the warnings of overflow and NaN."""
    return np.errstate(all="ignore") if HAS_NUMPY else nullcontext()


def frexp(values: Any) -> Any:
    return np.frexp(values) if HAS_NUMPY else [*map(as_array, as_tensor(values).frexp())]


def running_sums(rows: Any) -> Any:
    """Return each row's partial sums, all rounded to float32. torch would add in float64."""
    if HAS_NUMPY:
        return rows.astype(np.float32).cumsum(1)
    sums, length = array("f", rows.ravel().tolist()), rows.shape[1]
    for at in range(len(sums)):
        if at % length:
            sums[at] += sums[at - 1]
    return np.array(sums.tolist(), dtype=np.float32).reshape(rows.shape)


def generator() -> Any:
    """Return a seeded source of `random` and `integers` that moves nobody else's."""
    return np.random.default_rng(0) if HAS_NUMPY else _Generator()


class _Generator:
    def __init__(self) -> None:
        self._state = torch.Generator().manual_seed(0)

    def random(self, size: Any) -> Any:
        return as_array(torch.empty(size, dtype=torch.float64).uniform_(generator=self._state))

    def integers(self, high: int, size: Any) -> Any:
        return np.floor(self.random(size) * high)
