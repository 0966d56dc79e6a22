"""Reads which token each position of a language model is taught, from its logits' gradient.

A likelihood's gradient is `softmax - one_hot(target)`, so half of its weight lies on the target,
and it is zero where nothing is learnt. That holds however the loss was sliced, gathered or masked.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from kit.errors import AbsentError
from kit.private.torch import are_functorch_transforms_active
from kit.replay.loop.operations import counted_targets
from kit.replay.operation import Operation
from kit.tensors import host_copy, is_dense, named_tensors, node_of
from kit.watcher.probes.alignment import IGNORED, UNSURE, Head, Reading, ahead, heads_of, offset_of
from kit.watcher.probes.probe import Probe
from kit.watcher.probes.sites import Site
from kit.watcher.probes.text_options import TextOptions

if TYPE_CHECKING:
    from kit.watcher.recorder import LoopRecorder

_PRODUCTS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.einsum, torch.addmm)
_WHOLE = (torch.int64, torch.int32, torch.int16, torch.uint8)
_DOMINANT = 0.4  # of a gradient's weight; label smoothing and rounding take some of the half
_MOST_READINGS = 64
_MOST_MASKS = 16  # in one call: the first layer's attention tells
_FUSED = -1  # in place of a head's number


@dataclass
class Targets:
    heads: list[Head]
    unlabelled: list[Reading]  # if no call had any label


class TargetsProbe(Probe):
    part = "targets"

    def __init__(self, loop: LoopRecorder) -> None:
        super().__init__(loop)
        self._readings: list[Reading] = []
        self._options: dict[str, TextOptions] = {}  # by model
        self._call: Operation | None = None  # while it runs
        self._site = Site()  # of that call
        self._open: Reading | None = None
        self._is_of_call = False  # the open reading began in the call under way
        self._labels: Tensor | None = None  # that call's
        self._shifts_labels = False
        self._masks_read = 0
        self._hides_loss = False  # a compiled model got tokens and their targets
        self._hooks = self.enter_context(ExitStack())

    def before_call(self, call: Operation) -> None:
        if self._is_wanted:
            self._call, self._site, self._is_of_call = call, Site.here(), False
            self._labels, self._shifts_labels = call.kwargs.get("labels"), False

    def after_function(self, call: Operation, result: Any) -> None:
        if call.func is F.embedding:
            if self._is_wanted and _are_tokens(call.input):
                self._embedded(call)
        elif reading := self._open:
            if call.func in _PRODUCTS and _is_near(result, reading.widths):
                self._follow(reading, result)
                reading.has_idle_head |= not result.requires_grad and torch.is_grad_enabled()
            elif call.args and call.args[0] is self._labels:
                self._follow_labels(call, result)
            elif reading.heads and (counted := counted_targets(call)) is not None:
                if result.requires_grad and _is_plain(counted):
                    reading.counted = (reading.counted or 0) + int(counted)
                    reading.loss_site = Site.here()
            elif not reading.is_causal and isinstance(result, Tensor | tuple):
                reading.is_causal = self._masks_future(call, reading)

    def after_call(self, call: Operation, result: Any) -> None:
        if self._call is None:
            return
        model, outputs = call.args[0], [t for _, t in named_tensors(result) if t.requires_grad]
        is_unheard = not self._is_of_call and outputs and next(model.parameters(), None) is not None
        if is_unheard and (tokens := _given_tokens(call)) is not None:  # compiled, or one-hot
            begun = self._begin()
            begun.inputs.append(rows := host_copy(tokens).long())
            others = (t for t in begun.arguments.values() if t.shape == rows.shape)
            self._hides_loss |= any(offset_of([(rows, other)])[0] == 1 for other in others)
        if reading := self._open:
            for part in model.modules():
                flags = (vars(part).get(name) for name in ("is_causal", "is_decoder"))
                reading.is_causal |= any(flag is True for flag in flags)
            layers = [part for part in model.modules() if isinstance(part, nn.RNNBase)]
            reading.recurrent += len(layers) * all(not layer.bidirectional for layer in layers)
            if self._is_of_call:
                self._follow_outputs(reading, model, outputs)
        self._call = self._labels = None

    def after_backward(self) -> None:
        self._open = None

    def after_update(self, optimizer: Optimizer) -> None:
        self._open = self._call = self._labels = None
        self._hooks.close()
        self._readings = [r for r in self._readings if r.taught]

    def result(self) -> Targets:
        readings = [reading for reading in self._readings if reading.taught and reading.inputs]
        for reading in readings:
            # The call's labels stand in only for logits that are hidden, or come in pieces.
            if (given := reading.taught.pop(_FUSED, None)) is not None:
                whole = (t for t in reading.taught.values() if t.numel() >= given[:, 1:].numel())
                reading.taught |= {} if any(map(_are_named, whole)) else {_FUSED: given}
        if heads := heads_of(readings):
            return Targets(heads, [])
        if readings and all(reading.counted == 0 for reading in readings):
            return Targets([], readings)
        if self._hides_loss:
            raise AbsentError(
                "The model computes its loss where the kit cannot see it, as in compiled code.",
                applies=True,
            )
        raise AbsentError("The kit saw no loss that teaches a model its next token.")

    @property
    def _is_wanted(self) -> bool:
        if not self.is_checked or are_functorch_transforms_active():
            return False
        return torch.is_grad_enabled() and len(self._readings) < _MOST_READINGS

    def _begin(self) -> Reading:
        call = self._call
        given = named_tensors([call.args[1:], call.kwargs] if call else [])
        arguments = {
            name.removeprefix("1."): host_copy(tensor).long()
            for name, tensor in given
            if _is_plain(tensor) and tensor.dim() == 2 and tensor.dtype in (*_WHOLE, torch.bool)
        }
        site = self._site if call else Site.here()
        # A library only passes on the labels that the script's data and options make.
        site = replace(site, library="") if site.file else site
        self._open = Reading(_name_of(call.args[0] if call else None), site, arguments)
        self._is_of_call, self._masks_read = True, 0
        self._readings.append(self._open)
        return self._open

    def _embedded(self, call: Operation) -> None:
        tokens = host_copy(call.input).long()
        for rows in (tokens, tokens.T):
            if rows.shape[1] > 1 and (rows == rows[0, 0] + torch.arange(rows.shape[1])).all():
                return  # positions
        reading = self._open if self._open and self._is_of_call else self._begin()
        if len(reading.inputs) < 8 and tokens.min() < tokens.max():
            reading.inputs.append(tokens)
            reading.widths.add(len(call.argument(1, "weight")))

    def _masks_future(self, call: Operation, reading: Reading) -> bool:
        """Return whether an attention is told to be causal, or is given a triangular mask."""
        if call.kwargs.get("is_causal") is True:
            return True
        for mask in (*call.args, *call.kwargs.values()) if reading.inputs else ():
            if not (_is_plain(mask) and mask.dim() > 1) or mask.requires_grad:
                continue
            is_square = mask.shape[-1] == mask.shape[-2] in reading.inputs[-1].shape
            if is_square and self._masks_read < _MOST_MASKS:
                self._masks_read += 1
                first = mask[(0,) * (mask.dim() - 2)].cpu()
                is_open = first != first[0, -1]
                if not is_open.triu(1).any() and is_open.tril(-1).any():
                    return True
        return False

    def _follow_labels(self, call: Operation, result: Any) -> None:
        if call.func is Tensor.__getitem__:
            index = call.args[1]
            last = index[-1] if isinstance(index, tuple) and len(index) == 2 else None
            self._shifts_labels |= isinstance(last, slice) and last.start == 1
        elif call.func in (F.pad, Tensor.to):
            self._labels = result

    def _follow_outputs(self, reading: Reading, model: nn.Module, outputs: list[Tensor]) -> None:
        for output in outputs if reading.inputs and not reading.heads else ():
            tokens = reading.inputs[-1]
            is_each = output.dim() > 1 and output.shape[:-1].numel() == tokens.numel()
            if is_each and not reading.widths and output.shape[-1] > tokens.max():
                self._follow(reading, output)
        # A head that is fused with its loss has no logits. Such models ignore the label -100.
        if reading.is_causal and any("generation_config" in vars(m) for m in model.modules()):
            targets = self._given_targets(reading)
            for output in outputs:
                if targets is not None and output.dim() in (0, 2):
                    self._hook(reading, output, partial(_read_fused, reading, targets))

    def _given_targets(self, reading: Reading) -> Tensor | None:
        given = reading.arguments
        tokens, labels = given.get("input_ids"), given.get("shift_labels", given.get("labels"))
        if tokens is None or labels is None or labels.shape != tokens.shape:
            return None
        is_unshifted = offset_of([(tokens, labels)])[0] != 1 or self._shifts_labels
        targets = ahead(labels, 1) if is_unshifted and "shift_labels" not in given else labels
        if reading.counted is None:
            reading.counted = int((targets >= 0).sum())
        return targets

    def _follow(self, reading: Reading, logits: Tensor) -> None:
        reading.heads += 1
        self._hook(reading, logits, partial(_read_logits, reading, reading.heads))

    def _hook(self, reading: Reading, tensor: Tensor, read: Callable[[Tensor], None]) -> None:
        shape, base = tensor.shape, tensor._base
        # An operator in place would take a view's own node out of the graph.
        is_whole = base is not None and base.numel() == tensor.numel() and base.is_contiguous()
        owner = base if base is not None and is_whole and tensor.is_contiguous() else tensor
        if type(tensor) is not Tensor or (node := node_of(owner)) is None:
            return
        if reading.model not in self._options:
            model = self._call.args[0] if self._call else None
            self._options[reading.model] = TextOptions.of_loop(model)
        reading.options, place = self._options[reading.model], owner.output_nr

        def hear(gradients: tuple[Tensor | None, ...]) -> None:
            if (gradient := gradients[place]) is not None:
                self.tell(lambda: read(gradient.detach().reshape(shape)))

        self._hooks.callback(node.register_prehook(hear).remove)


def _read_logits(reading: Reading, head: int, gradient: Tensor) -> None:
    sums = torch.linalg.vector_norm(gradient, 1, -1), gradient.sum(-1)
    # In one transfer, since each makes a lazy device run a graph.
    parts = torch.stack([part.float() for part in (*gradient.min(-1), *gradient.max(-1), *sums)])
    low, lowest, high, highest, weight, total = parts.cpu()
    is_up = (-low >= _DOMINANT * weight) & (-low >= 0.9 * high)
    # A penalty on the logits' size has one sign, and a likelihood's gradient adds up to zero.
    is_down = ~is_up & (high >= _DOMINANT * weight) & (total.abs() < 0.05 * weight)
    targets = torch.where(is_up, lowest, torch.where(is_down, highest, UNSURE)).long()
    targets = targets.masked_fill(weight == 0, IGNORED)
    if head not in reading.taught or _are_named(targets):
        reading.taught[head] = targets
    if _are_named(targets):
        live = (targets != IGNORED).sum(-1)
        reading.pushes_down |= bool(((is_down.sum(-1) > 0.9 * live) & (live > 1)).any())


def _read_fused(reading: Reading, targets: Tensor, gradient: Tensor) -> None:
    """Take the call's labels as the targets. `gradient` is the loss's, or each token's."""
    weights, (rows, length) = gradient.cpu(), targets.shape
    if not weights.dim():
        reading.taught.setdefault(_FUSED, targets)
    elif weights.shape in ((rows, length), (rows, length - 1)):
        weights = F.pad(weights, (0, length - weights.shape[1])) * (targets >= 0)
        reading.taught[_FUSED] = targets.masked_fill(weights == 0, IGNORED)
        reading.pushes_down |= bool(weights.min() < 0 < weights.max())


def _are_named(targets: Tensor) -> bool:
    """Return whether gradients name tokens as a likelihood's do, and a hidden layer's do not."""
    return bool((targets >= 0).sum() > (targets == UNSURE).sum())


def _are_tokens(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.dim() == 2 and tensor.dtype in _WHOLE


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and is_dense(value) and value.numel() > 0


def _name_of(model: nn.Module | None) -> str:
    """Return its class, inside any wrapper. A loop that begins with an embedding shows none."""
    if model is None or isinstance(model, nn.Embedding):
        return "the model"
    inner = [part for name, part in model.named_children() if name in ("module", "_orig_mod")]
    return _name_of(inner[0]) if inner else type(model).__name__


def _given_tokens(call: Operation) -> Tensor | None:
    named = [call.kwargs.get(name) for name in ("decoder_input_ids", "input_ids")]
    tensors = (tensor for _, tensor in named_tensors([named, call.args[1:], call.kwargs]))
    return next((tensor for tensor in tensors if _are_tokens(tensor)), None)


def _is_near(logits: Tensor, widths: set[int]) -> bool:
    """Return whether they are as wide as a vocabulary. Either may be padded for speed."""
    return (
        _is_plain(logits)
        and logits.dim() in (2, 3)
        and any(abs(logits.shape[-1] - w) <= w / 50 + 2 for w in widths)
    )
