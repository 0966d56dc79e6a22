"""Walking the nested dicts, tuples and lists in which batches and outputs keep their tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, f"{name}.{key}" if name else str(key))


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU that later training cannot change."""
    copy = tensor.detach().cpu()
    return copy.clone() if tensor.device.type == "cpu" else copy


def return_freed_memory() -> None:
    """glibc keeps the holes that freed tensors leave: gigabytes, for a model of BERT's size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
