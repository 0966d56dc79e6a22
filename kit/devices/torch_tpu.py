"""A Google TPU, through TorchTPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kit.devices import float32, tpu
from kit.devices.accelerator import Accelerator
from kit.devices.base import Device
from kit.devices.vendor import import_vendor

if TYPE_CHECKING:
    import torch


class TorchTpu(Accelerator):
    name = "torch-tpu"
    vendor_modules = ("torch_tpu",)
    device_type = "tpu"
    hardware = "TPU"
    when_absent = "Run on a TPU VM, with TORCH_DEVICE_BACKEND_AUTOLOAD unset or 1."
    ray_resource = "TPU"
    process_group_backend = "tpu_dist"
    serves_one_process = True
    always_checks_operators = False

    @classmethod
    def load(cls) -> None:
        # It reads the PCI bus, and adds torch.tpu only where it finds a TPU.
        import_vendor(
            "torch_tpu",
            to_install="Use the stack torch-tpu, which needs Python 3.12 on Linux x86-64.",
            to_repair="Use the versions of torch and libtpu that this torch-tpu asks for.",
        )

    @classmethod
    def attach(cls, torch_device: torch.device) -> Device:
        device = super().attach(torch_device)
        device.coarseness = tpu.coarse_functions(tpu.generation())
        return device

    def open(self, count: int) -> torch.device:
        self.coarseness = tpu.coarse_functions(tpu.generation())
        return super().open(count)

    def hardware_name(self) -> str:
        return f"TPU {tpu.generation()}"  # some releases of torch.tpu have no get_device_name

    def select(self, found: int) -> int:
        import torch

        # The launcher binds a process to its chip, and TorchTPU refuses a change.
        return int(torch.accelerator.current_device_index())

    def use_full_precision(self) -> None:
        import torch

        torch.set_float32_matmul_precision("highest")

    def short_products(self) -> dict[str, str]:
        return float32.of_matmul_switch()

    def describe(self) -> dict[str, str]:
        import torch

        return super().describe() | {"matmul precision": torch.get_float32_matmul_precision()}
