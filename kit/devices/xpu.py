"""An Intel GPU, through PyTorch's own XPU build."""

from __future__ import annotations

from kit.devices import float32
from kit.devices.accelerator import Accelerator
from kit.errors import DeviceUnavailableError


class Xpu(Accelerator):
    name = "xpu"
    device_type = "xpu"
    compiler = "inductor"
    hardware = "Intel GPU"
    when_absent = (
        "See whether xpu-smi discovery lists it, ZE_AFFINITY_MASK hides it, or this user is "
        "missing from the group render."
    )
    ray_resource = "GPU"
    process_group_backend = "xccl"

    @classmethod
    def load(cls) -> None:
        import torch

        from kit.private.torch import is_built_for_xpu

        if not is_built_for_xpu():
            raise DeviceUnavailableError(
                f"torch {torch.__version__} was built without XPU.",
                "Install PyTorch's XPU build, or use Intel's image, and run the stack xpu there.",
            )

    def use_full_precision(self) -> None:
        import torch

        torch.set_float32_matmul_precision("highest")
        if hasattr(torch.backends.mkldnn, "allow_tf32"):  # for convolutions; older torch lacks it
            torch.backends.mkldnn.allow_tf32 = False  # type: ignore[assignment]

    def short_products(self) -> dict[str, str]:
        import torch

        is_on = getattr(torch.backends.mkldnn, "allow_tf32", False)
        return float32.for_all("tf32") if is_on else float32.of_matmul_switch()

    def own_memory(self) -> float:
        # mem_get_info raises on integrated GPUs and under some drivers.
        return float(self.module.get_device_properties(self.torch_device).total_memory)

    def describe(self) -> dict[str, str]:
        import torch

        return super().describe() | {
            "matmul precision": torch.get_float32_matmul_precision(),
            "oneDNN TF32": "on" if getattr(torch.backends.mkldnn, "allow_tf32", False) else "off",
        }
