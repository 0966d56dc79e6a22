"""The adapter for a device that the user's own code has opened, and its generators."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from kit.devices import Device, attach_device, device_class
from kit.errors import InputError


def adapter_for(place: torch.device, name: str | None = None) -> Device:
    """Return the adapter for weights on `place`: the named one, or else the usual one."""
    usual = "torch-tpu" if place.type == "tpu" else place.type
    if place.type == "xla":
        usual = f"xla-{sys.modules['torch_xla'].runtime.device_type().lower()}"
    try:
        kind = device_class(name or usual)
    except InputError as error:
        raise InputError(
            f"The weights are on {place}, and no adapter is called {usual}.",
            "Install that device's plug-in, and name it as in kit.watch(device='acme').",
        ) from error
    is_shipped = kind.__module__.startswith("kit.")
    if is_shipped and not f"{kind.name}-".startswith(f"{usual}-"):
        raise InputError(
            f"The block is to be checked on {kind.name}, and its weights are on {place}.",
            "Move the model there, or leave `device` out.",
        )
    return attach_device(kind.name, place)


@contextmanager
def generators_kept(place: torch.device) -> Iterator[None]:
    """Restore torch's generators afterwards: the host's, and those of each such device."""
    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        module: Any = getattr(torch, place.type, None)
        if place.type == "xla":
            xla = sys.modules["torch_xla.core.xla_model"]
            undo.callback(xla.set_rng_state, xla.get_rng_state())
        elif hasattr(module, "get_rng_state"):
            undo.enter_context(
                torch.random.fork_rng(range(module.device_count()), device_type=place.type)
            )
        yield
