"""Look at what each loss function of a checked step is given."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kit.replay.operation import Operation
from kit.tensors import is_dense, is_distributed, node_of
from kit.watcher.probes.lapses import Lapse, LapseProbe
from kit.watcher.probes.sites import Site

# Autograd's nodes that leave probabilities probabilities.
_KEEPING = re.compile(
    r"(View|UnsafeView|Reshape\w*|Permute|Transpose|T|Squeeze|Unsqueeze|Clone|ToCopy|Slice|Select"
    r"|Index|Alias|Expand|Cat|Stack|Upsample\w+|Clamp|BackwardHookFunction)Backward\d*"
)
_SQUASHING = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}
_ELEMENTWISE = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_RESHAPING = {"unsqueeze", "__getitem__", "view", "reshape"}
_SAMPLE = 4  # rows


class LossInputs(LapseProbe):
    """A lapse counts once a backward pass has gone through that loss, so a metric's does not."""

    part = "loss_inputs"

    def start(self) -> None:
        self._columns = WeakIdKeyDictionary()  # that the loop made, to compare all pairs
        self._pairwise = WeakIdKeyDictionary()  # differences of a column and a row, with shapes
        self._samples: dict[Site, Tensor] = {}  # of logits whose origin the graph hides

    def after_function(self, call: Operation, result: Any) -> None:
        if not isinstance(result, Tensor):
            return
        name = getattr(call.func, "__name__", "")
        if name in _RESHAPING and _is_column(result):
            source = call.args[0]  # some rows of a column were not made for this loss
            if not _is_column(source) or (source in self._columns and name != "__getitem__"):
                self._columns[result] = True
        if node_of(result) is None:
            return
        if call.func in _ELEMENTWISE:
            shapes = [list(call.input.shape), list(call.argument(1, "target").shape)]
            if _is_outer(*shapes):
                self._suspect(result, "broadcast", shapes=shapes)
        elif name in ("sub", "rsub", "__rsub__"):
            self._subtract(call, result)
        elif name in ("pow", "square", "abs") and (shapes := self._pairwise.get(call.args[0])):
            self._suspect(result, "broadcast", shapes=shapes)
        elif name.endswith(("_loss", "entropy", "_with_logits", "kl_div")):
            self._look_at_input(call, name, result)

    def result(self) -> list[Lapse]:
        for site, rows in self._samples.items():
            rows = rows.cpu().float()
            if (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-3).all():
                self.note("squashed twice", site, squash="softmax", loss="cross_entropy")
        return super().result()

    def _look_at_input(self, call: Operation, name: str, result: Tensor) -> None:
        if not isinstance(given := call.argument(0, "input"), Tensor):
            return
        node = _source(given.grad_fn)
        squash = _SQUASHING.get(_name(node))
        own = squash or ("log_softmax" if _name(node) == "LogSoftmaxBackward0" else None)
        takes_logits = name in ("cross_entropy", "binary_cross_entropy_with_logits")
        if not (takes_logits or name in ("nll_loss", "kl_div", "binary_cross_entropy")):
            return
        if takes_logits and squash:
            self._suspect(result, "squashed twice", squash=squash, loss=name)
        elif own and (earlier := _SQUASHING.get(_name(_before(node)))):
            self._suspect(result, "squashed twice", squash=earlier, loss=own)
        elif squash and name != "binary_cross_entropy":
            self._suspect(result, "no logarithm", squash=squash, loss=name)
        elif name == "cross_entropy" and given.dim() == 2 and given.shape[1] > 1:
            self._keep_sample(given, result)

    def _keep_sample(self, logits: Tensor, loss: Tensor) -> None:
        """Keep a few rows, for a softmax that is compiled or written by hand."""
        if loss.grad_fn and is_dense(logits) and not is_distributed(logits):
            site, rows = Site.here(), logits.detach()[:_SAMPLE].clone()
            loss.grad_fn.register_prehook(lambda _: self._samples.update({site: rows}))

    def _subtract(self, call: Operation, result: Tensor) -> None:
        sides = [side for side in call.args if isinstance(side, Tensor)]
        is_in_model = self.loop.step and self.loop.step.writer.open
        if len(sides) != 2 or is_in_model or all(side.requires_grad for side in sides):
            return
        shapes = [
            list(side.shape) for side in sorted(sides, key=lambda side: not side.requires_grad)
        ]
        is_meant = any(side in self._columns for side in sides)
        if sorted(map(len, shapes)) == [1, 2] and _is_outer(*shapes) and not is_meant:
            self._pairwise[result] = shapes

    def _suspect(self, loss: Tensor, kind: str, /, **facts: Any) -> None:
        assert loss.grad_fn
        site = Site.here()
        loss.grad_fn.register_prehook(lambda _: self.note(kind, site, **facts))


def _is_column(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[1] == 1


def _is_outer(predicted: list[int], target: list[int]) -> bool:
    """Return whether each row's prediction meets every row's target."""
    whole, count = torch.broadcast_shapes(predicted, target), math.prod(predicted)
    is_square = count > 1 and target == [count, count]  # the targets were broadcast already
    return is_square or whole.numel() > count == math.prod(target)


def _name(node: Any) -> str:
    return node.name() if node else ""


def _before(node: Any) -> Any:
    return _source(node.next_functions[0][0]) if node and node.next_functions else None


def _source(node: Any) -> Any:
    while node and _KEEPING.fullmatch(node.name()):
        node = node.next_functions[0][0]
    return node
