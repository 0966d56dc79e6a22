"""A failing call as Python that needs only torch and the back end."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kit.devices import Device, float32
from kit.replay.operators import allowance, calls, layouts, leaning, memory, numbers
from kit.replay.operators.arrays import as_tensor
from kit.replay.operators.calls import Call, Operand
from kit.replay.operators.judging import RULES, Judge
from kit.replay.operators.kinds import OpKind, is_attention, kind_of
from kit.replay.operators.measures import Reading
from kit.replay.operators.products import kind_of_product
from kit.replay.operators.reference import keeps_type, true_results, wide_settings

IS_WRONG = "WRONG"
_DATA = "tensors.pt"
_MOST_WRITTEN = 2000  # numbers in the script's own text
_NOT_BOTH_NAN = "~(got.isnan() & true.isnan())"
# `off` is each element's error, in units of its `room`.
_ERRORS = {
    "wild": "off.abs().max()",
    "size": "(off.square().sum() / ((true != 0) | (off != 0)).sum()).sqrt()",
    "bias": "((off * true / room).sum() / (true / room).square().sum()).abs()",
}


@dataclass
class ScriptSource:
    title: str
    text: str
    data: dict[str, bytes]


def sources(call: Call, reading: Reading, judge: Judge, device: Device) -> Iterator[ScriptSource]:
    """Yield a script that has the CPU compute the truth, and then one that carries it."""
    needs_truth = kind_of(call) is not OpKind.RANDOM and reading.measure != "touched"
    if needs_truth and not is_attention(call.op):
        yield _Writer(call, reading, judge, device).script(carries_truth=False)
    yield _Writer(call, reading, judge, device).script(carries_truth=True)


class _Writer:
    def __init__(self, call: Call, reading: Reading, judge: Judge, device: Device) -> None:
        self.call, self.reading, self.judge, self.device = call, reading, judge, device
        self.names = {o: _variable(name) for name, o in call.operands.items()}
        self.tensors: dict[str, Tensor] = {}

    def script(self, carries_truth: bool) -> ScriptSource:
        call, device = self.call, self.device
        dtype = str(call.dtype).removeprefix("torch.")
        layout = f", for {call.layout} inputs" if call.layout else ""
        title = f"{call.operator} is wrong in {dtype} on {device.name}{layout}"
        work = [
            "given = [" + ", ".join(map(self._placed, call.operands.values())) + "]",
            *self._result("got", "given", call.arguments),
            *self._comparison(carries_truth),
            f'print("right" if error <= limit else "{IS_WRONG}", f"error {{error:.3g}}, '
            'limit {limit:.3g}")',
            "raise SystemExit(0 if error <= limit else 1)",
        ]
        defined, data = definitions(self.tensors)
        lines = [
            *preamble(title, device),
            *float32.as_code(call.products) * bool(kind_of_product(call.op)),
            *defined,
            *work,
        ]
        return ScriptSource(title, "\n".join(lines) + "\n", data)

    def _placed(self, operand: Operand) -> str:
        """Return the code that puts an operand on the device, in the layout that it had."""
        name, tensor, call = self.names[operand], operand.before, self.call
        to = ".to(device, copy=True)" if operand.on_device else ".clone()"
        self.tensors[name], axis = tensor, layouts.moved_axis(call)
        free = [call.operands[name] for name in layouts.free_arguments(call)]
        layout = call.layout if operand in free else ""
        if layout == "transposed" and tensor.dim() > 1:
            turn = f".transpose({axis - 1}, {axis})"
            return f"{name}{turn}.contiguous(){to}{turn}"
        if layout == "sliced" and tensor.dim():
            pair = f"[{name}, torch.full_like({name}, {layouts.FILLER})]"
            return f"torch.stack({pair}, {axis}){to}.select({axis}, 0)"
        offset = 1 if layout == "offset" else operand.offset
        if tensor.is_contiguous():
            shifted = f"torch.cat([{name}.new_zeros({offset}), {name}.flatten()]){to}[{offset}:]"
            return f"{shifted}.view({name}.shape)" if offset else name + to
        self.tensors[f"{name}_memory"] = memory.placed(memory.stretch(tensor), 0, tensor.device)
        whole = f"torch.cat([{name}.new_zeros({offset}), {name}_memory])"
        return f"{whole}{to}.as_strided({name}.shape, {tensor.stride()}, {offset})"

    def _result(self, variable: str, tensors: str, arguments: dict[str, Any]) -> list[str]:
        call, places = self.call, {o: n for n, o in enumerate(self.call.operands.values())}

        def text(value: Any) -> str:
            if isinstance(value, Operand):
                return f"{tensors}[{places[value]}]"
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, torch.device):
                return '"cpu"' if value.type == "cpu" else "device"
            return repr(value)

        args, kwargs = calls.split(call.op, arguments)
        given = [*map(text, args), *(f"{name}={text(value)}" for name, value in kwargs.items())]
        made, name = f"torch.ops.{call.op}({', '.join(given)})", self.reading.result
        if name in call.operands:
            return [made, f"{variable} = {text(call.operands[name])}.cpu()  # {name}"]
        picked = "".join(f"[{number}]" for number in re.findall(r"\d+", name))
        return [f"{variable} = torch.as_tensor({made}{picked}).cpu()"]

    def _comparison(self, carries_truth: bool) -> list[str]:
        call, reading = self.call, self.reading
        if reading.measure == "touched":
            return self._trespass()
        if kind_of(call) is OpKind.RANDOM:
            return self._draws()
        truth = true_results(call)
        if carries_truth:
            true, dtype = truth[reading.result], call.results[reading.result].dtype
            if reading.measure == "exact" and dtype.is_floating_point:  # by no cast of the device's
                self.tensors["true"] = as_tensor(numbers.rounded(numbers.array(true), dtype))
                return [f"error, limit = ((got.double() != true) & {_NOT_BOTH_NAN}).sum(), 0"]
            self.tensors["true"], lines = true, []
        else:
            wide = "t.clone()" if keeps_type(call) else (
                "t.double().clone() if t.is_floating_point() else t.clone()"
            )  # fmt: skip
            inputs = ", ".join(self.names.values())
            lines = [f"exact = [{wide} for t in [{inputs}]]"]
            lines += self._result("true", "exact", call.arguments | wide_settings(call))
        return [*lines, 'print("got ", got, "\\ntrue", true)', *self._error(truth)]

    def _error(self, truth: dict[str, Tensor]) -> list[str]:
        call, reading = self.call, self.reading
        got, true = call.results[reading.result], truth[reading.result]
        if reading.measure == "form":
            is_shape = got.shape != true.shape
            wrong = "got.shape != true.shape" if is_shape else f"got.dtype == {got.dtype}"
            return [f"error, limit = {wrong}, 0"]
        if reading.measure == "nan":
            return ["error, limit = (true.isnan() & got.isfinite()).sum(), 0"]
        if reading.measure == "truncation":
            return [
                "nearest = true.to(got.dtype).double()",
                "up = nearest.abs() > true.abs()",
                f"error, limit = (got.abs() < nearest.abs())[up].float().mean(), {reading.limit}",
            ]
        if reading.measure == "exact" or kind_of(call) not in RULES:
            wrong = f"(got != true.to(got.dtype)) & {_NOT_BOTH_NAN}"
            return [f"error, limit = ({wrong}).sum(), 0  # wrong elements"]
        spread = allowance.spreads(call, truth, self.judge.stated(call))[reading.result]
        if call.products:
            spread = spread + leaning.of_short_factors(call, reading.result, true)
        room = spread.nan_to_num(0, 1e38) + numbers.underflow(got.dtype)
        self.tensors["room"] = room.float()
        return [
            "off = (got.double() - true) / room  # in honest roundings of each element",
            "off = off.where(true.isfinite(), 0)",
            f"error, limit = {_ERRORS[reading.measure]}, {reading.limit:.3g}",
        ][:: 2 if true.isfinite().all() else 1]

    def _trespass(self) -> list[str]:
        operand = self.call.operands[self.reading.result]
        name, place = self.names[operand], list(self.names).index(operand)
        if not operand.may_change:
            changed = f"~got.isclose({name}, 0, 0, equal_nan=True)"
            return [f"error, limit = ({changed}).sum(), 0  # elements of an input that changed"]
        return [
            f"given[{place}].fill_({layouts.FILLER})",
            f"error, limit = (given[{place}]._base != {layouts.FILLER}).sum(), 0  # between them",
        ] if self.call.layout == "sliced" else ["error, limit = 0, 0"]  # fmt: skip

    def _draws(self) -> list[str]:
        """Return the code that compares the draws with float64 ones from the CPU."""
        name = self.reading.result
        self.tensors["true"] = true_results(self.call)[name].to(self.call.results[name].dtype)
        return [
            "got, true = (t.double().flatten().sort().values for t in (got, true))",
            "both = torch.cat([got, true])",
            "ranks = [torch.searchsorted(t, both, right=True) for t in (got, true)]",
            "error, limit = (ranks[0] - ranks[1]).abs().max() / len(got), 5 / len(got) ** 0.5",
        ]


def preamble(title: str, device: Device) -> list[str]:
    """Return a script's first lines, which end in the variable `device`."""
    variables = device.environment()
    return [
        f'"""{title}."""',
        "import os",
        *([f"os.environ.update({variables!r})"] if variables else []),
        f"import {', '.join(['torch', *device.vendor_modules])}",
        "from math import inf, nan",
        "",
        f"device = torch.device({str(device.torch_device)!r})",
    ]


def definitions(tensors: dict[str, Tensor]) -> tuple[list[str], dict[str, bytes]]:
    """Return the lines that define these variables, and the file that they read, if any."""
    if sum(tensor.numel() for tensor in tensors.values()) <= _MOST_WRITTEN:
        return [f"{name} = {_literal(t, name == 'room')}" for name, t in tensors.items()], {}
    file = io.BytesIO()
    whole = torch.contiguous_format
    torch.save([t.clone(memory_format=whole) for t in tensors.values()], file)
    path = f'os.path.join(os.path.dirname(__file__), "{_DATA}")'
    line = f"[{', '.join(tensors)}] = torch.load({path}, weights_only=True)"
    return [line], {_DATA: file.getvalue()}


def _variable(name: str) -> str:
    return "the_" + re.sub(r"\W+", "_", name).strip("_")


def _literal(tensor: Tensor, is_rough: bool) -> str:
    """Write a tensor as code, with as many digits as bring each number back exactly."""
    digits = 3 if is_rough else {2: 5, 4: 9}.get(tensor.element_size(), 17)
    values = tensor.flatten().tolist()
    texts = [f"{value:.{digits}g}" if isinstance(value, float) else repr(value) for value in values]
    return f"torch.tensor([{', '.join(texts)}], dtype={tensor.dtype}).view({list(tensor.shape)})"
