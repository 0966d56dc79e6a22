"""The base for devices that PyTorch's `torch.accelerator` drives."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from kit.devices.base import Device
from kit.devices.vendor import explain
from kit.errors import DeviceUnavailableError

if TYPE_CHECKING:
    import torch


class Accelerator(Device):
    device_type: ClassVar[str]  # as in torch.device(...), and the name of torch's module for it
    hardware: ClassVar[str]  # for messages
    when_absent: ClassVar[str]  # the remedy

    @classmethod
    def environment(cls) -> dict[str, str]:
        # Otherwise transformers and accelerate take XLA wherever torch_xla is installed.
        return {"USE_TORCH_XLA": "0"}

    def open(self, count: int) -> torch.device:
        import torch

        found = self._count()
        if found < count:
            cause = f"This needs {count} {self.hardware}s, and torch finds {found}."
            raise DeviceUnavailableError(
                cause if found else f"torch finds no {self.hardware}.", self.when_absent
            )
        try:
            device = torch.device(self.device_type, self.select(found))
            # A card that is busy, or that this torch has no kernels for, fails only when used.
            torch.ones(1, device=device).add_(1).cpu()
        except RuntimeError as error:
            raise DeviceUnavailableError(
                f"The {self.hardware} does not start: {explain(error)}",
                "See whether another process holds it, and whether this build of torch supports "
                "it and its driver.",
            ) from error
        return device

    def select(self, found: int) -> int:
        """Make this process's card the current one, and return its index."""
        # Launchers show a process either its own card or all those of its node.
        index = max(int(os.environ.get("LOCAL_RANK") or 0), 0) if found > 1 else 0
        self.module.set_device(index)
        return index

    @abstractmethod
    def use_full_precision(self) -> None:
        """Make float32 mean float32: these devices multiply in a shorter type by default."""

    @abstractmethod
    def short_products(self) -> dict[str, str]:
        """Return those that the settings allow."""

    @property
    def module(self) -> Any:
        """torch's module for this device, such as `torch.cuda`."""
        import torch

        return getattr(torch, self.device_type)

    def hardware_name(self) -> str:
        return str(self.module.get_device_name(self.torch_device))

    def describe(self) -> dict[str, str]:
        return super().describe() | {"hardware": self.hardware_name()}

    def synchronize(self) -> None:
        import torch

        module = self.module if hasattr(self.module, "synchronize") else torch.accelerator
        module.synchronize(*self._card)

    @property
    def _card(self) -> tuple[torch.device, ...]:
        """The argument that names it, if there are several: a new thread's own is the first."""
        return (self.torch_device,) if self.torch_device.index else ()

    def peak_memory(self) -> int | None:
        # A back end that keeps no figures may also answer 0.
        return int(self._memory("max_memory_allocated", "max_memory_allocated") or 0) or None

    def own_memory(self) -> float | None:
        _free, total = self._memory("mem_get_info", "get_memory_info") or (0, 0)
        return float(total) or math.inf

    def _memory(self, own: str, generic: str) -> Any:
        """Ask the device's module for a memory figure, or else torch.accelerator.

        Return None if neither knows. torch has the generic functions whether or not the back end's
        allocator serves them, and that of torch_npu 2.9 to 2.12 does not.
        """
        import torch

        if hasattr(self.module, own):
            return getattr(self.module, own)(*self._card)
        try:
            return getattr(torch.accelerator, generic)()
        except (AttributeError, RuntimeError):
            return None

    def _count(self) -> int:
        import torch

        if not hasattr(torch, self.device_type):
            return 0
        if not hasattr(torch, "accelerator"):
            return int(self.module.device_count())
        if not torch.accelerator.is_available():
            return 0
        current = torch.accelerator.current_accelerator()
        if current and (other := current.type) != self.device_type:
            raise DeviceUnavailableError(
                f"torch drives one kind of accelerator, and here that is {other}.",
                f"Use a stack without the software for {other}.",
            )
        return int(torch.accelerator.device_count())
