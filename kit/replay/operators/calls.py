"""One call of an operator, as plain data on the host."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from kit.replay.operators.arrays import as_tensor, np

# Batch norm moves these, and its schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
NO_CPU_FORM = "It has no float64 form on the CPU."


class NotComparedError(Exception):
    """A call has no reference. The message is the reason that the report gives."""


class BrokenReferenceError(NotComparedError):
    """The kit's reference raised on a call that the CPU has a float64 form of."""


@dataclass(eq=False)
class Operand:
    """A tensor that an operator got, with its real strides."""

    before: Tensor
    on_device: bool = True
    after: Tensor | None = None
    offset: int = 0
    may_change: bool = False  # the call writes to it, or to memory that it shares


@dataclass(frozen=True)
class Caller:
    module: str = ""
    direction: str = "forward"  # or "backward", or "optimizer"


@dataclass(eq=False)
class Call:
    op: Any
    arguments: dict[str, Any]  # those that were given, in the schema's order, with Operands
    caller: Caller = field(default_factory=Caller)
    results: dict[str, Tensor] = field(default_factory=dict)  # also the arguments that it wrote
    products: str | None = None  # the precision that its float32 factors were allowed, as "tf32"
    layout: str = ""  # of a repeat, whose inputs the kit laid out
    # If it is a sample: the whole call's shapes, and while it can be made again, its arguments.
    whole_shapes: str = ""
    is_further: bool = False  # another sample of the call before
    whole: tuple[Any, dict[str, Any]] | None = None

    @property
    def operator(self) -> str:
        return str(self.op.overloadpacket)

    @cached_property
    def operands(self) -> dict[str, Operand]:
        return dict(named(self.arguments, Operand))

    @property
    def tensors(self) -> list[Tensor]:
        return [operand.before for operand in self.operands.values()]

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in (*self.tensors, *self.results.values()))

    @property
    def dtype(self) -> torch.dtype:
        """The shortest real type that it reads or gives, if it has any."""
        tensors = [*self.results.values(), *self.tensors]
        real = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        return max(real, key=lambda dtype: torch.finfo(dtype).eps) if real else tensors[0].dtype

    @property
    def shapes(self) -> str:
        return self.whole_shapes or shapes_of(self.tensors or self.results.values())

    def argument(self, name: str) -> Any:
        """Return an argument, or its default. A tensor comes as it was before the call."""
        value = self.arguments.get(name, parameters(self.op).get(name))
        return value.before if isinstance(value, Operand) else value

    def signature(self, describe: Callable[[Tensor], Any] = Tensor.size) -> str:
        """Return a key that is equal for calls which differ only in values."""

        def part(value: Any) -> Any:
            if isinstance(value, Operand):
                return value.before.dtype, describe(value.before)
            return float if isinstance(value, float) else value

        return f"{self.op} {each(self.arguments, part)}"

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Call:
        """Return a call that has yet to be made."""

        def changed(value: Any) -> Any:
            is_tensor = isinstance(value, Operand)
            return Operand(change(value.before), value.on_device) if is_tensor else value

        arguments = each(self.arguments, changed)
        return replace(self, arguments=arguments, results={}, whole_shapes="", whole=None)


def shapes_of(tensors: Iterable[Tensor]) -> str:
    shapes = [str(list(tensor.shape)) for tensor in tensors]
    return " ".join(shapes[:4]) + " …" * (len(shapes) > 4)


def each(arguments: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply `change` to each argument, and to the items of one that is a list."""
    return {
        name: list(map(change, value)) if isinstance(value, list | tuple) else change(value)
        for name, value in arguments.items()
    }


def named(values: dict[str, Any], kind: Any) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, kind):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from ((f"{name}[{n}]", v) for n, v in enumerate(value) if isinstance(v, kind))


@cache
def parameters(op: Any) -> dict[str, Any]:
    """Return an operator's parameters, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@cache
def written(op: Any) -> tuple[str, ...]:
    moves = re.search("(batch|instance)_norm", op.__name__) and "backward" not in op.__name__
    return tuple(
        argument.name
        for argument in op._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write)
        or (moves and argument.name in _STATISTICS)
    )


@cache
def is_on_lists(op: Any) -> bool:
    """Return whether it does the same to each tensor of its lists, so it can run in parts."""
    on_lists = re.match(r"_foreach_|_fused_(adam|sgd|adagrad)", op.__name__)
    return bool(on_lists) and len(op._schema.returns) < 2


def first_list(arguments: dict[str, Any]) -> list[Any]:
    """Return the tensors that a call on lists goes through. A number may come before them."""
    return next(value for value in arguments.values() if isinstance(value, list))


def asked_shape(arguments: dict[str, Any]) -> list[int] | None:
    """Return the argument `size`, unless it is a single length, as that of `unfold`."""
    size = arguments.get("size")
    return size if isinstance(size, list) else None


def part(arguments: dict[str, Any], which: slice) -> dict[str, Any]:
    return {
        name: value[which] if isinstance(value, list | tuple) or name == "scalars" else value
        for name, value in arguments.items()
    }


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameters(op), args, strict=False)) | kwargs


def split(op: Any, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Split arguments into args and kwargs.

    As many as can go by position do, since Python keeps some names, as `self`, for itself.
    """
    args, kwargs = [], dict(arguments)
    for argument in op._schema.arguments:
        if argument.kwarg_only or argument.name not in kwargs:
            break
        args.append(kwargs.pop(argument.name))
    return args, kwargs


def invoke(op: Any, arguments: dict[str, Any]) -> Any:
    args, kwargs = split(op, arguments)
    return op(*args, **kwargs)


def outcome(op: Any, arguments: dict[str, Any], returned: Any) -> dict[str, Any]:
    """Return what a call gave and what it wrote, by name. Numbers become tensors."""
    schema = op._schema.returns
    values = returned if len(schema) > 1 else [returned]
    given = {
        f"result {number}" if len(schema) > 1 else "result": _as_tensor(value)
        for number, (entry, value) in enumerate(zip(schema, values, strict=False))
        if not (entry.alias_info and entry.alias_info.is_write)
    }
    return dict(named(given | {name: arguments.get(name) for name in written(op)}, Tensor))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, int | float | complex):
        return as_tensor(np.array(value))
    return value
