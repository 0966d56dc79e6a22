"""One adapter for each device, imported on first use.

Nothing here imports torch, since some back ends must be configured before it loads.
"""

from __future__ import annotations

import inspect
import os
import sys
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from kit.devices.base import Coarseness, Device
from kit.devices.vendor import explain
from kit.errors import DeviceBrokenError, InputError, unknown_name
from kit.private import require_supported_torch

if TYPE_CHECKING:
    import torch

__all__ = ["Coarseness", "Device", "attach_device", "device_class", "open_device"]

_PLUGIN_GROUP = "kit.devices"
_SHIPPED = {
    "cpu": "kit.devices.cpu:Cpu",
    "cuda": "kit.devices.cuda:Cuda",
    "hpu": "kit.devices.hpu:Hpu",
    "hpu-lazy": "kit.devices.hpu:HpuLazy",
    "mps": "kit.devices.mps:Mps",
    "npu": "kit.devices.npu:Npu",
    "torch-tpu": "kit.devices.torch_tpu:TorchTpu",
    "xla-cpu": "kit.devices.xla:XlaCpu",
    "xla-tpu": "kit.devices.xla:XlaTpu",
    "xpu": "kit.devices.xpu:Xpu",
}
_opened: list[str] = []


def open_device(name: str, count: int = 1, *, full_precision: bool = True) -> Device:
    """Open the named device, or raise an error that says why not. It is never swapped for another.

        device = open_device("cuda")
        model = device.prepare_model(model)
        device.backward(model(**device.prepare_batch(batch)).loss)

    `count` is the least number of devices that this process must see. Unless `full_precision` is
    false, TF32 and its like are switched off.
    """
    adapter = device_class(name)
    require_supported_torch()
    # A vendor's software must start before torch's first backward pass and transformers' import.
    if "ipykernel" in sys.modules and adapter.vendor_modules and _opened and name not in _opened:
        raise InputError(
            f"This kernel has opened {_opened[0]}, and {name} needs a new one.",
            f"Restart the kernel, or for the stack of {name} run `kit lab WORKLOAD/{name}`.",
        )
    device = adapter(count)
    if full_precision:
        device.use_full_precision()
    _opened.append(name)
    return device


def attach_device(name: str, place: torch.device) -> Device:
    """Return the adapter for a device that this process uses already, and change no setting.

    adapter = attach_device("cuda", model.device)
    """
    if name in _SHIPPED:
        return device_class(name).attach(place)
    variables = dict(os.environ)
    try:
        return device_class(name)()  # a plug-in may learn in `open` what its other members need
    finally:
        for added in os.environ.keys() - variables.keys():
            del os.environ[added]
        os.environ.update(variables)


def device_class(name: str) -> type[Device]:
    """Return an adapter's class, without taking the device.

    backend = device_class("hpu").process_group_backend  # "hccl"
    """
    entry = _entry_point(name)
    try:
        adapter = entry.load()
    # A plug-in may import its vendor's software at once, and that can raise anything.
    except Exception as error:
        raise DeviceBrokenError(
            f"The adapter for {name}, {entry.value}, does not load: {explain(error)}",
            "Install what it lacks, or repair it.",
        ) from error
    if not (isinstance(adapter, type) and issubclass(adapter, Device)):
        problem = "is not a subclass of kit.devices.Device"
    elif inspect.isabstract(adapter):
        problem = f"lacks {', '.join(sorted(adapter.__abstractmethods__))}"
    elif getattr(adapter, "name", None) != name:
        problem = f"does not have name = {name!r}"
    else:
        return adapter
    raise InputError(
        f"The adapter for {name}, {entry.value}, {problem}.", "Correct it, or its entry point."
    )


def _entry_point(name: str) -> EntryPoint:
    """Find an adapter's entry point. A shipped name always means the shipped adapter."""
    if name in _SHIPPED:
        return EntryPoint(name, _SHIPPED[name], _PLUGIN_GROUP)
    plugins = entry_points(group=_PLUGIN_GROUP)
    found = {entry.value: entry for entry in plugins if entry.name == name}
    if not found:
        raise unknown_name("device", name, [*_SHIPPED, *plugins.names])
    if len(found) > 1:
        raise InputError(
            f"Several plug-ins offer the device {name}: {', '.join(sorted(found))}.",
            "Install only one of them.",
        )
    return found.popitem()[1]
