"""A Huawei Ascend NPU, through torch_npu."""

from __future__ import annotations

from kit.devices.accelerator import Accelerator
from kit.devices.vendor import import_vendor


class Npu(Accelerator):
    name = "npu"
    vendor_modules = ("torch_npu",)
    device_type = "npu"
    hardware = "Ascend NPU"
    when_absent = "See whether npu-smi info lists it, or ASCEND_RT_VISIBLE_DEVICES hides it."
    ray_resource = "NPU"
    process_group_backend = "hccl"

    @classmethod
    def load(cls) -> None:
        import_vendor(
            "torch_npu",
            to_install="Install Huawei's CANN, torch and the matching torch-npu, or use Huawei's "
            "image, and run the stack npu there.",
            to_repair="It needs CANN's set_env.sh to have been sourced, and the CPU build of the "
            "torch release that it was made for.",
        )

    def use_full_precision(self) -> None:
        # HF32 is Ascend's TF32, and convolutions use it by default.
        self.module.matmul.allow_hf32 = False
        self.module.conv.allow_hf32 = False

    def short_products(self) -> dict[str, str]:
        kinds = ("matmul", "conv")
        return {kind: "tf32" for kind in kinds if getattr(self.module, kind).allow_hf32}

    def describe(self) -> dict[str, str]:
        return super().describe() | {
            "matmul HF32": "on" if self.module.matmul.allow_hf32 else "off",
            "convolution HF32": "on" if self.module.conv.allow_hf32 else "off",
        }
