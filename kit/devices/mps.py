"""An Apple GPU, through Metal."""

from __future__ import annotations

from typing import Any

from kit.devices.accelerator import Accelerator
from kit.errors import DeviceUnavailableError


class Mps(Accelerator):
    name = "mps"
    device_type = "mps"
    compiler = "inductor"
    hardware = "Apple GPU"
    when_absent = "Run on Apple silicon, with a release of macOS that this torch supports."
    runs_under_torchrun = False

    @classmethod
    def environment(cls) -> dict[str, str]:
        # Nothing counts its fallbacks to the CPU, so an operator that it lacks must raise.
        exact = {"PYTORCH_ENABLE_MPS_FALLBACK": "0", "PYTORCH_MPS_FAST_MATH": "0"}
        return super().environment() | exact

    @classmethod
    def load(cls) -> None:
        import torch

        if not torch.backends.mps.is_built():
            raise DeviceUnavailableError(
                f"torch {torch.__version__} was built without MPS.", cls.when_absent
            )

    def select(self, found: int) -> int:
        return 0

    def use_full_precision(self) -> None:
        """Do nothing: Metal has no TF32, and its fast math is off from the start."""

    def short_products(self) -> dict[str, str]:
        return {}

    def hardware_name(self) -> str:
        import torch

        return str(getattr(torch.backends.mps, "get_name", lambda: self.hardware)())

    def own_memory(self) -> None:
        """Return None: it shares the host's memory."""

    def trainer_arguments(self) -> dict[str, Any]:
        return {"dataloader_pin_memory": False}  # or each new loader warns that it is unused
