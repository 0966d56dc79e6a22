"""Finds the ways by which a backward pass enters and leaves a block.

A twin of the block alone is given what reaches its outputs and its weights from outside, as from a
penalty. It would miss what enters midway, as at a router whose logits a hook collects, so whatever
lies behind such a side door is not compared.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

Edge = tuple[Any, int]  # a node of autograd, and which of its forward results


class Inside:
    """The nodes of autograd that one call made, on the way to its outputs."""

    def __init__(
        self, outputs: dict[str, Tensor], inputs: dict[Edge, str], numbers: range, casts: bool
    ) -> None:
        """With `casts`, autocast may give it the weights that it cast for an earlier call."""

        def is_own(node: Any) -> bool:
            if hasattr(node, "variable") or (node, 0) in inputs:
                return False
            is_cast = casts and node.name() == "ToCopyBackward0"
            return node._sequence_nr() in numbers or (
                is_cast and hasattr(node.next_functions[0][0], "variable")
            )

        self.inputs = inputs
        self.outputs: dict[Edge, str] = {
            (t.grad_fn, t.output_nr): key for key, t in outputs.items() if is_own(t.grad_fn)
        }
        self.nodes = set(walk((node for node, _ in self.outputs), is_own))
        self.edges = {edge for node in self.nodes for edge in node.next_functions}
        # The outputs whose gradient, once it reaches their node, has come from outside alone.
        # Not those that lead to other outputs, as logits do to a loss.
        self.doors = self.outputs.keys() - self.edges


class Ways:
    """How a backward pass from `roots` meets a block's calls.

    `is_open` tells whether a twin can be given the parts that come to an output from other nodes.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        calls: Sequence[Inside],
        weights: Collection[Tensor],
        is_open: Callable[[Edge], bool],
    ) -> None:
        inside = set().union(*(call.nodes for call in calls))
        doors = set().union(*(call.doors for call in calls))
        owners = {edge: call for call in calls for edge in call.outputs}
        starts = root_edges(roots)
        # Each brings a gradient from outside: a node, which of its results, and where that goes.
        self.feeds: list[tuple[Any, int, Edge]] = []
        entered = [edge for edge in starts if edge not in doors]
        for node in walk(node for node, _ in starts):
            for place, edge in enumerate(node.next_functions):
                # Another call of the block is outside too: a twin gives it constants.
                is_fed = edge in owners and edge not in doors and node not in owners[edge].nodes
                if is_fed:
                    self.feeds += [(node, place, edge)] * is_open(edge)
                    entered += [edge] * (not is_open(edge))
                elif node not in inside and getattr(edge[0], "variable", None) in weights:
                    self.feeds.append((node, place, edge))
                elif node not in inside and edge not in doors:
                    entered.append(edge)
        behind = set(walk((node for node, _ in entered), inside.__contains__))
        # What a call took by another way than as an input, a twin may compute again, or not.
        taken = (node for call in calls for node, _ in call.edges - call.inputs.keys())
        behind |= set(walk(n for n in taken if n not in inside and not hasattr(n, "variable")))
        # The edges to which a twin would bring another gradient than the device.
        self.spoilt: set[Edge] = {edge for node in behind for edge in node.next_functions}


def root_edges(roots: Sequence[Any]) -> list[Edge]:
    nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    return [(node, root.output_nr) for node, root in zip(nodes, roots, strict=True) if node]


def walk(starts: Iterable[Any], enters: Any = lambda node: True) -> Iterator[Any]:
    waiting, met = list(starts), {None}
    while waiting:
        if (node := waiting.pop()) not in met and enters(node):
            met.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
