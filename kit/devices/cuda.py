"""An NVIDIA GPU, or with a ROCm build of torch an AMD one."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

from kit.devices import float32, nvidia
from kit.devices.accelerator import Accelerator
from kit.devices.base import SIXTEEN_BITS, Coarseness
from kit.devices.vendor import require_program
from kit.errors import DeviceUnavailableError

if TYPE_CHECKING:
    import torch


class Cuda(Accelerator):
    name = "cuda"
    device_type = "cuda"
    compiler = "inductor"
    hardware = "GPU"
    when_absent = (
        "See whether nvidia-smi (for ROCm, amd-smi) lists it, or CUDA_VISIBLE_DEVICES or "
        "HIP_VISIBLE_DEVICES hides it."
    )
    ray_resource = "GPU"
    process_group_backend = "nccl"
    coarseness = (
        Coarseness(
            ("aten.*mm", "aten.convolution*"),
            SIXTEEN_BITS,
            "A 16-bit product that is split along its sum may round each part to 16 bits "
            "(PyTorch's notes on numerical accuracy, under reduced precision reduction).",
            factor=2,
        ),
        Coarseness(
            ("aten._scaled_dot_product_efficient_attention*",),
            ("float32",),
            "Fused float32 attention makes each product of three in TF32, whatever the switches "
            "say (mem_eff_attention/gemm_kernel_utils.h).",
            factor=4,
            leans=True,  # the larger part of each factor is cut off, not rounded
        ),
    )

    @classmethod
    def load(cls) -> None:
        import torch

        if not torch.backends.cuda.is_built():
            raise DeviceUnavailableError(
                f"torch {torch.__version__} was built without CUDA.",
                "Use a CUDA build: a wheel folder or index with CPU builds may be hiding it. "
                "For an AMD GPU, use the stack rocm.",
            )

    @classmethod
    def one_card_environment(cls, may_be_hip: bool = True) -> dict[str, str]:
        is_hip = may_be_hip and os.environ.get("HIP_VISIBLE_DEVICES")
        variable = "HIP_VISIBLE_DEVICES" if is_hip else "CUDA_VISIBLE_DEVICES"
        return {variable: os.environ.get(variable, "0").partition(",")[0]}

    def open(self, count: int) -> torch.device:
        import torch

        from kit.private.torch import cuda_architectures

        # Given several GPUs and no launcher, the Trainer uses all and multiplies the batch size.
        if count == 1 and "LOCAL_RANK" not in os.environ and not torch.cuda.is_initialized():
            os.environ.update(self.one_card_environment(bool(torch.version.hip)))
        try:
            return super().open(count)
        except DeviceUnavailableError as error:
            if (cuda := torch.version.cuda) and (
                mismatch := nvidia.mismatch(cuda, cuda_architectures())
            ):
                raise mismatch from error
            raise

    def use_full_precision(self) -> None:
        # TF32 keeps 10 bits of each factor, and cuDNN's convolutions use it by default.
        float32.use_all_bits()

    def short_products(self) -> dict[str, str]:
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" or not self._has_tf32:
            return {}
        return float32.allowed(matmul="cuda.matmul", conv="cudnn.conv", rnn="cudnn.rnn")

    @cached_property
    def _has_tf32(self) -> bool:
        return bool(self.module.get_device_capability(self.torch_device) >= (8, 0))

    def require_compiler(self, backend: str) -> None:
        if backend == "inductor":  # Triton builds each kernel's launcher from C
            named = os.environ.get("CC")
            require_program("C compiler", [named] if named else ["gcc", "clang"], "CC", "gcc")

    def describe(self) -> dict[str, str]:
        import torch

        overrides = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE")
        hip, short = torch.version.hip, self.short_products()
        return (
            super().describe()
            | ({"ROCm": hip} if hip else {"CUDA": str(torch.version.cuda)})
            | {
                "matmul TF32": "on" if "matmul" in short else "off",
                "cuDNN TF32": "on" if "conv" in short else "off",
            }
            | {name: os.environ[name] for name in overrides if name in os.environ}
        )
