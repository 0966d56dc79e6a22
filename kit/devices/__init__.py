"""One adapter for each device, imported on first use.

Nothing here imports torch, since some back ends must be configured before it loads.
"""

from __future__ import annotations

from importlib.metadata import EntryPoint, entry_points

from kit.devices.base import Device
from kit.errors import DeviceUnavailableError, unknown_name

__all__ = ["Device", "device_class", "open_device"]

_PLUGIN_GROUP = "kit.devices"
_SHIPPED = {
    "cpu": "kit.devices.cpu:Cpu",
    "xla-cpu": "kit.devices.xla:XlaCpu",
    "xla-tpu": "kit.devices.xla:XlaTpu",
}


def open_device(name: str, count: int = 1) -> Device:
    """Open the named device, or say why it is unavailable. It is never swapped for another.

    `count` is the least number of devices that this process must see.
    """
    return device_class(name)(count)


def device_class(name: str) -> type[Device]:
    """The adapter's class, without taking the device."""
    adapters = {entry.name: entry for entry in entry_points(group=_PLUGIN_GROUP)}
    adapters |= {key: EntryPoint(key, path, _PLUGIN_GROUP) for key, path in _SHIPPED.items()}
    if name not in adapters:
        raise unknown_name("device", name, adapters)
    try:
        adapter: type[Device] = adapters[name].load()
    except ImportError as error:
        raise DeviceUnavailableError(
            f"The adapter for {name} does not load: {error}.", "Install what it lacks."
        ) from error
    return adapter
