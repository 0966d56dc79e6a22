"""A script that shows one module's fault without the kit, to attach to an upstream issue."""

from __future__ import annotations

import ast
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

import cloudpickle
import torch
from safetensors.torch import save_file
from torch import nn

from kit.checks.kernels.reproducing import versions
from kit.checks.locating.locate import Located
from kit.devices import Device
from kit.replay import state
from kit.replay.limits import LIMITS

_TEMPLATE = Path(__file__).with_name("reproducer.py.txt")
_PACKAGES = ("torch_xla", "transformers", "diffusers")


def write_reproducer(device: Device, located: Located, folder: Path) -> Path:
    """Write reproduce.py and tensors.safetensors, and return the script's path."""
    with located.step.twin.loaded(located.step.before, exact=False) as model:
        return _write(model, device, located, folder)


def _write(model: nn.Module, device: Device, located: Located, folder: Path) -> Path:
    step, precision = located.step, located.step.twin.precision
    module, call = state.modules(model)[located.module], step.device[located.culprit.call]
    prefix = f"{located.module}." if located.module else ""
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    groups: dict[str, Mapping[str, torch.Tensor]] = {
        "state": dict(module.named_parameters()) | dict(module.named_buffers()),
        "input": call.inputs,
        "output gradient": call.output_gradients,
        "recorded/output": call.outputs,
        "recorded/input gradient": call.input_gradients,
        "recorded/own": {
            name: step.results[prefix + name]
            for name in own
            if prefix + name in step.results and prefix + name not in step.tied
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"{group}/{name}": tensor.detach().clone(memory_format=torch.contiguous_format)
        for group, named in groups.items()
        for name, tensor in named.items()
    }
    save_file(tensors, folder / "tensors.safetensors")
    assert located.culprit.result is not None
    script = Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        summary=repr(
            f"{located.module or 'The model'} ({type(module).__name__}), {located.direction}"
        ),
        versions=versions(_PACKAGES),
        open_device=_open_device(device),
        make_module=_constructor(model, located.module, folder),
        arguments=_source(call.arguments, ""),
        needs_gradient=sorted(call.input_gradients),
        autocast=None if precision == "float32" else LIMITS[precision].dtype,
        limit=f"{located.culprit.result.limit:.3g}",
    )
    path = folder / "reproduce.py"
    path.write_text(script, encoding="utf-8")
    return path


def _open_device(device: Device) -> str:
    lines = ["import os\n", f"os.environ.update({device.environment()!r})\n", "import torch"]
    lines += [f"import {module}" for module in device.vendor_modules]
    return "\n".join([*lines, f"\ndevice = torch.device({str(device.torch_device)!r})"])


def _constructor(model: nn.Module, name: str, folder: Path) -> str:
    """An expression that builds the module: readable where that is possible, or else a pickle."""
    modules = state.modules(model)
    module = modules[name]
    if type(module) is getattr(nn, type(module).__name__, None):
        try:
            if repr(eval(f"nn.{module!r}")) == repr(module):
                return f"torch.nn.{module!r}"
        except (SyntaxError, NameError, TypeError):
            pass  # the repr of a container, for one, is no constructor
    parts = name.split(".") if name else []
    for depth in range(len(parts), -1, -1):
        owner = modules.get(".".join(parts[:depth]))
        if from_library := _library_constructor(owner):
            return f"{from_library}.get_submodule({'.'.join(parts[depth:])!r})"
    (folder / "module.pickle").write_bytes(cloudpickle.dumps(module))
    return '__import__("pickle").loads((HERE / "module.pickle").read_bytes())'


def _library_constructor(model: Any) -> str | None:
    library, kind = type(model).__module__.partition(".")[0], type(model).__name__
    if library not in ("transformers", "diffusers") or not hasattr(model, "save_pretrained"):
        return None
    if getattr(sys.modules[library], kind, None) is not type(model):
        return None
    source = f'__import__("{library}").{kind}'
    if library == "diffusers":
        return f"{source}.from_config({json.loads(model.to_json_string())!r})"
    settings = json.loads(model.config.to_json_string(use_diff=False))
    settings |= {
        key: 0.0 for key, value in settings.items() if "drop" in key and isinstance(value, float)
    }
    settings["attn_implementation"] = model.config._attn_implementation
    return f"{source}({source}.config_class(**{settings!r}))"


def _source(value: Any, name: str) -> str:
    """The arguments as Python, with each tensor looked up by the name it was saved under."""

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
