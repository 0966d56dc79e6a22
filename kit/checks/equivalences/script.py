"""A failing pair as a script that does without the kit. It is offered only if it fails too."""

from __future__ import annotations

import inspect
import io
import re
from typing import Any

import torch

from kit.checks.equivalences import ways
from kit.checks.equivalences.pairs import Change, Way
from kit.checks.equivalences.verdict import Failure, apart
from kit.devices import Device
from kit.watcher.operators.confirming import shows_fault
from kit.watcher.operators.keeping import SCRIPT
from kit.watcher.operators.reproducing import versions
from kit.watcher.operators.source import IS_WRONG

_DATA = "tensors.pt"
_TEXT = '''"""{title}

Seen with {versions}. It reads {data}, and exits 1 while the fault is there.
"""
from __future__ import annotations
import copy, os, tempfile
{environment}import {modules}
from torch.utils._pytree import tree_map_only

data = torch.load(os.path.join(os.path.dirname(__file__), "{data}"), weights_only=True)
{source}
model.load_state_dict(data["weights"])

{functions}
def run(function, arguments, change=None, device={device!r}, dtype=torch.float32):
    def place(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    own = moved(copy.deepcopy(model), device, dtype)
    own = moved(change(own), device, dtype) if change else own
    torch.manual_seed(0)
    return function(own.eval(), **tree_map_only(torch.Tensor, place, arguments))


first = {first}
{comparison}
raise SystemExit({ending})
'''
_DIFFERS = """second = {second}
name = {tensor!r}
first, second = (r.get(name, torch.zeros(())).detach().cpu().double() for r in (first, second))
error = float((first - second).norm() / (first.norm() or 1))
print("right:" if error <= {limit:.2g} else "{wrong}:", name, f"differs by {{error:.3g}}")"""
_RAISES = """try:
    [tensor.cpu() for tensor in {second}.values()]
except Exception as error:
    print("{wrong}:", repr(error))
    raise SystemExit(1)"""


def reproducer(
    title: str, failure: Failure, model: Any, source: str, device: Device, against_float64: bool
) -> dict[str, bytes] | None:
    """Return the files of a script that shows the fault, or None if it does not.

    `source` builds `model`. With `against_float64`, the first way runs so, on the CPU.
    """
    pair, parts = failure.pair, dict[str, Any]()
    exact = ', device="cpu", dtype=torch.float64' if against_float64 else ""
    values = {"second": _call(pair.second, "second", parts), "wrong": IS_WRONG}
    values |= {"tensor": failure.tensor}
    first = _call(pair.first, "first", parts, exact) if failure.tensor else "None"
    prepare = f"model = ({_change(pair.prepare, parts)})(model)\n" if pair.prepare else ""
    variables = device.environment()
    text = _TEXT.format(
        title=title.replace("\\", "/").replace('"""', "'"),
        versions=versions(["transformers", "diffusers", "peft", *device.vendor_modules]),
        data=_DATA,
        environment=f"os.environ.update({variables!r})\n" if variables else "",
        modules=", ".join(["torch", *device.vendor_modules, *parts.pop("modules", ())]),
        source=source.strip(),
        functions=_functions(f"moved( {first} {values['second']} {prepare}") + prepare,
        device=str(device.torch_device),
        first=first,
        comparison=(_DIFFERS if failure.tensor else _RAISES).format(limit=failure.limit, **values),
        ending=f"0 if error <= {failure.limit:.2g} else 1" if failure.tensor else 0,
    )
    torch.save(parts | {"weights": model.state_dict()}, data := io.BytesIO())
    files = {SCRIPT: text.encode(), _DATA: data.getvalue()}
    try:
        with apart():
            return files if shows_fault(files, in_this_process=True) else None
    except Exception:  # a crash shows nothing
        return None


def _call(way: Way, name: str, parts: dict[str, Any], more: str = "") -> str:
    parts[name] = way.arguments
    change = f", {_change(way.change, parts)}" if way.change else ""
    return f'run({way.function.__name__}, data["{name}"]{change}{more})'


def _change(change: Change, parts: dict[str, Any]) -> str:
    options = ""
    for key, value in change.keywords.items():
        if inspect.isfunction(value):
            parts["modules"] = [value.__module__]
            options += f", {key}={value.__module__}.{value.__name__}"
        else:
            options += f", {key}={value!r}"
    return f"lambda model: {change.func.__name__}(model{options})"


def _functions(calls: str) -> str:
    """Return the source of those of `ways` that this code uses, and that they use in turn."""
    sources = {n: inspect.getsource(f) for n, f in inspect.getmembers(ways, inspect.isfunction)}
    used = [calls]
    for code in used:
        used += [sources.pop(n) for n in [*sources] if re.search(rf"(?<![\w.]){n}[(,]", code)]
    return "".join(f"{source}\n\n" for source in used[1:])
