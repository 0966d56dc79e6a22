"""A script that shows one module's fault without the kit, to attach to an upstream issue."""

from __future__ import annotations

import ast
import io
import math
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import nn

from kit.checks.locating.constructors import assembly, constructor
from kit.checks.locating.locate import Located
from kit.devices import Device, float32
from kit.replay import state
from kit.replay.limits import LIMITS
from kit.replay.state import Tensors
from kit.watcher.operators.confirming import shows_fault
from kit.watcher.operators.keeping import SCRIPT, keep, keep_private
from kit.watcher.operators.made_up import made_up
from kit.watcher.operators.reproducing import versions
from kit.watcher.operators.source import IS_WRONG

_TEMPLATE = Path(__file__).with_name("reproducer.py.txt")
_PACKAGES = ("torch_xla", "transformers", "diffusers")
_TENSORS, _PICKLE = "tensors.pt", "module.pickle"
_MOST_NUMBERS = 8


class NoReproducerError(Exception):
    """Says why no script is offered."""


def write_reproducer(device: Device, located: Located, folder: Path) -> str:
    """Write reproduce.py into the folder, and return a sentence on the numbers that it runs on.

    A script is written only once it has been run, and has shown the fault.
    """
    with located.step.twin.loaded(located.step.before, exact=False) as model:
        writer = _ModuleWriter(model, device, located)
        source = constructor(model, located.module)
        if not (public := source or assembly(writer.module)):
            why = "The module's class is your own"
        elif _holds_data(writer.call.arguments):
            why = "The module is given texts or lists of your own"
        elif shows_fault(files := writer.on_made_up_numbers(public), device.serves_one_process):
            keep(files, folder)
            return "Its script runs on made-up numbers."
        else:
            why = "Made-up numbers do not show the fault"
        if not (source or find_spec("cloudpickle")):
            raise NoReproducerError(f"{why}, so its script needs `--with cloudpickle`.")
        if not shows_fault(files := writer.on_own_numbers(source), device.serves_one_process):
            raise NoReproducerError(
                "No script is offered: one that runs this module alone, on the step's own numbers, "
                "did not show the fault. Look also at what runs before the module and around it."
            )
        return keep_private(files, folder, why)


class _ModuleWriter:
    def __init__(self, model: nn.Module, device: Device, located: Located) -> None:
        assert located.culprit.result is not None
        self.device, self.located, self.result = device, located, located.culprit.result
        self.module = module = state.modules(model)[located.module]
        self.call = call = located.step.device[located.culprit.call]
        self.prefix = f"{located.module}." if located.module else ""
        self.given = {
            "state": dict(module.named_parameters()) | dict(module.named_buffers()),
            "input": call.inputs,
            "output gradient": call.output_gradients,
        }

    def on_made_up_numbers(self, source: str) -> dict[str, bytes]:
        generator = torch.Generator().manual_seed(0)
        tensors = {name: made_up(tensor, generator) for name, tensor in _flat(self.given).items()}
        # The limit was set for other numbers. An error far below the run's is not the same fault.
        error = self.result.error if math.isfinite(self.result.error) else 0
        script = self._script(source, "made up", max(self.result.limit, error / 10))
        return {SCRIPT: script, _TENSORS: _saved(tensors)}

    def on_own_numbers(self, source: str | None) -> dict[str, bytes]:
        step, call, prefix = self.located.step, self.call, self.prefix
        recorded = {
            "recorded/output": call.outputs,
            "recorded/input gradient": call.input_gradients,
            "recorded/own": {
                name: step.results[prefix + name]
                for name in (*self.module._parameters, *self.module._buffers)
                if prefix + name in step.results and prefix + name not in step.tied
            },
        }
        files = {_TENSORS: _saved(_flat(self.given | recorded))}
        if not source:
            import cloudpickle  # only here, since a script's environment may lack it

            files[_PICKLE] = cloudpickle.dumps(self.module)
            # A class that can be imported is pickled by its name.
            folders = [str(Path(entry).absolute()) for entry in sys.path]
            source = f"unpickle({_PICKLE!r}, {folders!r})"
        return files | {SCRIPT: self._script(source, "from a real step", self.result.limit)}

    def _script(self, source: str, numbers: str, limit: float) -> bytes:
        located, precision = self.located, self.located.step.twin.precision
        script = Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
            summary=repr(
                f"{located.module or 'The model'} ({type(self.module).__name__}), "
                f"{located.direction}"
            ),
            versions=versions(_PACKAGES),
            numbers=numbers,
            open_device=_open_device(self.device),
            make_module=source,
            arguments=_source(self.call.arguments, ""),
            needs_gradient=sorted(self.call.input_gradients),
            autocast=None if precision == "float32" else LIMITS[precision].dtype,
            limit=f"{limit:.3g}",
            suspect=repr(self._suspect()),
            wrong=IS_WRONG,
        )
        return script.encode()

    def _suspect(self) -> str:
        """Return the script's name for the result that was wrong."""
        where, call = self.result.where, self.call
        if self.located.direction == "forward" and where in call.outputs:
            return f"output/{where}"
        if self.located.direction == "backward" and where in call.input_gradients:
            return f"input gradient/{where}"
        return f"own/{where.removeprefix(self.prefix)}"


def _flat(groups: Mapping[str, Mapping[str, torch.Tensor]]) -> Tensors:
    return {
        f"{group}/{name}": tensor.detach().clone(memory_format=torch.contiguous_format)
        for group, named in groups.items()
        for name, tensor in named.items()
    }


def _saved(tensors: Tensors) -> bytes:
    torch.save(tensors, file := io.BytesIO())
    return file.getvalue()


def _open_device(device: Device) -> str:
    lines = ["import os\n", f"os.environ.update({device.environment()!r})\n", "import torch"]
    lines += [f"import {module}" for module in device.vendor_modules]
    lines += ["", *float32.as_code(None)]
    return "\n".join([*lines, f"\ndevice = torch.device({str(device.torch_device)!r})"])


def _holds_data(arguments: Any) -> bool:
    """Return whether their source would spell out a text, or enough numbers for a row."""
    nodes = list(ast.walk(ast.parse(_source(arguments, ""))))
    names: list[object] = [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    names += [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key]
    kinds = [type(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in names]
    return str in kinds or bytes in kinds or kinds.count(int) + kinds.count(float) > _MOST_NUMBERS


def _source(value: Any, name: str) -> str:
    """Write the arguments as Python, with each tensor looked up by its saved name."""

    def inner(key: Any, item: Any) -> str:
        return _source(item, f"{name}.{key}" if name else str(key))

    if isinstance(value, torch.Tensor):
        return f"inputs[{name!r}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {inner(key, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = "".join(f"{inner(n, item)}, " for n, item in enumerate(value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    try:
        return repr(ast.literal_eval(repr(value)))
    except (ValueError, SyntaxError):
        return "None"  # such as an empty cache object
