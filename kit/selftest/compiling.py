"""Faults that exist only under torch.compile: one in each of its stages, and a silent fall-back.

None generates code, so they need no C++ compiler and take seconds.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kit.checks.compiling.compiler import AUTOGRAD, CAPTURE, GENERATION
from kit.private.dynamo import SkipFrame, parts_of_a_backend
from kit.selftest.planted import Mutant, Setting

COMPILED = Setting(compiles=True)
aot_autograd, make_boxed_func = parts_of_a_backend()


class WrongWhenCaptured(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input) if torch.compiler.is_dynamo_compiling() else F.gelu(input)


class _TracedWrongly(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, inputs: Tensor) -> Tensor:
        return inputs.clone()

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> Tensor:
        """Scale only tensors that stand for others, which only AOTAutograd passes."""
        return gradient if type(gradient) is Tensor else gradient * 1.01


def _opaque(inputs: Tensor) -> Tensor:
    return _TracedWrongly.apply(inputs)  # type: ignore[no-any-return]


class WrongWhenDifferentiated(nn.GELU):
    def __init__(self) -> None:
        super().__init__()
        torch.compiler.allow_in_graph(_opaque)

    def forward(self, input: Tensor) -> Tensor:
        return _opaque(F.gelu(input))


def _generate_wrongly(graph: torch.fx.GraphModule, _inputs: Any) -> Any:
    for node in graph.graph.nodes:
        if node.target is torch.ops.aten.gelu_backward.default:
            node.target, node.kwargs = torch.ops.aten.silu_backward.default, {}
    graph.recompile()
    return make_boxed_func(graph.forward)


def wrong_kernels(graph: torch.fx.GraphModule, inputs: Any) -> Any:
    return aot_autograd(fw_compiler=_generate_wrongly)(graph, inputs)


def gives_up(_graph: torch.fx.GraphModule, _inputs: Any) -> Any:
    raise SkipFrame


def _in(stage: str, name: str, **how: Any) -> Mutant:
    return Mutant(name, "compiler", stage=stage, setting=COMPILED, in_a_loop="gradients", **how)


FAULTS = [
    _in(
        CAPTURE,
        "code that dynamo captures wrongly",
        shared=lambda model: setattr(model, "gelu", WrongWhenCaptured()),
    ),
    _in(
        AUTOGRAD,
        "a backward pass that is traced wrongly",
        shared=lambda model: setattr(model, "gelu", WrongWhenDifferentiated()),
    ),
    _in(GENERATION, "a wrong generated kernel", backend=wrong_kernels),
    Mutant("a compiler that leaves the code eager", "compiled", backend=gives_up, setting=COMPILED),
]
HARMLESS = [Mutant("compiled forward and backward graphs", setting=COMPILED)]
