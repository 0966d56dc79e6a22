"""Walking the nested dicts, tuples and lists in which batches and outputs keep their tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

THIN = 1 << 13  # values that `thinned` leaves at most


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Return nested dicts, tuples and lists with `change` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in nested dicts, tuples and lists, with its dotted path."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, f"{name}.{key}" if name else str(key))


def count_rows(batch: Any) -> int:
    """Count a batch's rows. A list of dicts is a list of micro-batches."""
    if isinstance(batch, list | tuple) and all(isinstance(part, Mapping) for part in batch):
        return sum(map(count_rows, batch))
    return next(len(tensor) for _, tensor in named_tensors(batch) if tensor.dim())


def joined(parts: Sequence[torch.Tensor | None], shape: torch.Size) -> torch.Tensor | None:
    """Return the tensor of this shape that the ranks' parts make together, if there is one."""
    tensors = [part for part in parts if part is not None and part.dim() == len(shape)]
    if not tensors or len(tensors) < len(parts):
        return None
    first, *others = tensors
    if first.shape == shape and all(torch.equal(first, other) for other in others):
        return first
    split = {
        axis for part in tensors for axis, side in enumerate(shape) if part.shape[axis] != side
    }
    whole = torch.cat(tensors, *split) if len(split) == 1 else None
    return whole if whole is not None and whole.shape == shape else None


def is_distributed(tensor: torch.Tensor) -> bool:
    """Return whether it is a DTensor, without the slow import of that class."""
    return hasattr(type(tensor), "full_tensor")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether it is a subclass that computes its operators itself."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_ordinary(value: Any) -> bool:
    """Return whether it is a tensor or a weight, of no class that holds its values otherwise.

    Gaudi's lazy mode gives each weight a class of its own, which changes nothing of that.
    """
    kind = type(value)
    if kind is torch.Tensor or not issubclass(kind, torch.nn.Parameter):
        return kind is torch.Tensor
    return kind.__new__ is torch.nn.Parameter.__new__ and not is_wrapper(value)


def node_of(tensor: torch.Tensor) -> Any:
    """Return its `grad_fn`. torch raises for a weight's view that was changed under no_grad."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether it has a value at each place: not sparse, ragged, packed or on `meta`."""
    # A DTensor has them, and so has the result of a collective that is still under way.
    is_packed = is_wrapper(tensor) and not type(tensor).__module__.startswith("torch.distributed.")
    return tensor.layout is torch.strided and not (is_packed or tensor.is_nested or tensor.is_meta)


def decoded(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a quantized subclass's real values, if it has a method of its own for them."""
    for name in ("get_original_weight", "dequantize"):
        if getattr(type(tensor), name, None) is not getattr(torch.Tensor, name, None):
            values: torch.Tensor = getattr(tensor, name)()
            return values.to(tensor.dtype)
    return None


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """Return it without a gradient, and as it is if it has none.

    After torch_xla's all-reduce in place, a new view of a gradient may show its earlier values.
    """
    return tensor if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor.detach()


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy on the CPU that later training cannot change.

    For a DTensor, every rank must ask.
    """
    tensor = detached(tensor)
    copy = (tensor.full_tensor() if is_distributed(tensor) else tensor).cpu()  # type: ignore[attr-defined]
    return copy.clone() if tensor.device.type == "cpu" else copy


def thinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a large tensor's first and last values, and some evenly between, in one row.

    It takes the same places of any tensor of that shape. Of a DTensor it takes this rank's.
    """
    tensor = detached(tensor)
    tensor = tensor.to_local() if is_distributed(tensor) else tensor  # type: ignore[attr-defined]
    if not is_dense(tensor) or tensor.numel() <= THIN:
        return tensor
    flat, edge = tensor.reshape(-1), THIN // 8
    stride = len(flat) // (THIN // 2) | 1  # odd, so that it meets every column
    return torch.cat([flat[:edge], flat[edge:-edge:stride][: THIN - 2 * edge], flat[-edge:]])


def to_host(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Move the tensors to the CPU, emptying the dict as it goes, so that none exists twice."""
    return {name: tensors.pop(name).detach().cpu() for name in list(tensors)}


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a tensor on the CPU, with no copy if it is contiguous."""
    tensor = tensor.contiguous()
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # which must outlive the view
    return memoryview(memory)


def return_freed_memory() -> None:
    """Give freed memory back to the system.

    glibc keeps the holes that freed tensors leave: gigabytes, for a model of BERT's size.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
