"""Finds the weights of a block that get a gradient by another way than through its outputs.

A tied embedding does, and so does a router whose logits a hook collects. A twin of the block alone
would miss that part, so those are not compared.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor


class Inside:
    """The nodes of autograd that one call made, on the way to its outputs."""

    def __init__(self, outputs: dict[str, Tensor], numbers: range) -> None:
        def is_own(node: Any) -> bool:
            return not hasattr(node, "variable") and node._sequence_nr() in numbers

        edges = {(t.grad_fn, t.output_nr): key for key, t in outputs.items() if is_own(t.grad_fn)}
        self.outputs: dict[str, tuple[Any, int]] = {key: edge for edge, key in edges.items()}
        self.nodes = set(_walk((node for node, _ in edges), is_own))
        inner = {edge for node in self.nodes for edge in node.next_functions}
        # Outputs that lead to other outputs, as logits do to a loss. A twin passes through them.
        self.used_within = {key for edge, key in edges.items() if edge in inner}


def reached_otherwise(
    roots: Sequence[Any], insides: Sequence[Inside], weights: Collection[Tensor]
) -> set[Tensor]:
    """Return those of `weights` that a backward pass from `roots` reaches by a side door."""
    inside = set().union(*(call.nodes for call in insides))
    doors = {
        e for call in insides for key, e in call.outputs.items() if key not in call.used_within
    }
    starts = [edge for root in roots if (edge := _edge(root))]
    outer = (node for node in _walk(node for node, _ in starts) if node not in inside)
    edges = {*starts, *(edge for node in outer for edge in node.next_functions)}
    entered = [node for node, _ in edges - doors if node in inside or hasattr(node, "variable")]
    behind = _walk(entered, lambda node: node in inside or hasattr(node, "variable"))
    return {node.variable for node in behind if getattr(node, "variable", None) in weights}


def _edge(root: Any) -> tuple[Any, int] | None:
    node = root.grad_fn if isinstance(root, Tensor) else root.node
    return (node, root.output_nr) if node else None


def _walk(starts: Iterable[Any], enters: Any = lambda node: True) -> Iterator[Any]:
    waiting, met = list(starts), {None}
    while waiting:
        if (node := waiting.pop()) not in met and enters(node):
            met.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
