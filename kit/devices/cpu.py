"""The host's CPU."""

from __future__ import annotations

import os
import platform
from functools import cache
from typing import TYPE_CHECKING, Any

from kit.devices import float32
from kit.devices.base import SIXTEEN_BITS, Coarseness, Device
from kit.devices.vendor import require_program
from kit.errors import DeviceUnavailableError

if TYPE_CHECKING:
    import torch


class Cpu(Device):
    name = "cpu"
    compiler = "inductor"
    coarseness = (
        Coarseness(
            ("aten.native_layer_norm_backward",),
            SIXTEEN_BITS,
            "The CPU's layer norm adds up its weights' gradients in the input's own 16 bits "
            "(ATen/native/cpu/layer_norm_kernel.cpp).",
            accumulates=True,
        ),
        Coarseness(
            ("aten.convolution_backward",),
            SIXTEEN_BITS,
            "Without oneDNN, the CPU's convolution rounds its gradients after each image and each "
            "position of the kernel (ATen/native/ConvolutionMM2d.cpp).",
            factor=4,
        ),
    )

    def open(self, count: int) -> torch.device:
        import torch

        if count > 1:
            raise DeviceUnavailableError(
                f"cpu is one device, and this needs {count}.", "xla-cpu can act as several."
            )
        # Otherwise transformers and accelerate take XLA wherever torch_xla is installed.
        os.environ["USE_TORCH_XLA"] = "0"
        return torch.device("cpu")

    def describe(self) -> dict[str, str]:
        import torch

        return super().describe() | {
            "hardware": f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}",
            "threads": str(torch.get_num_threads()),
            "matmul precision": self.short_products().get("matmul", "highest"),
        }

    def use_full_precision(self) -> None:
        if float32.allowed(**float32.ON_HOST):
            float32.use_all_bits()

    def short_products(self) -> dict[str, str]:
        """Return those that the switches allow, if this processor has such an instruction."""
        allowed = float32.allowed(**float32.ON_HOST)
        return {kind: short for kind, short in allowed.items() if _multiplies_in(short)}

    def require_compiler(self, backend: str) -> None:
        if backend != "inductor":
            return
        from kit.private.dynamo import cpp_compilers

        require_program("C++ compiler", cpp_compilers(), "CXX", "g++")

    def trainer_arguments(self) -> dict[str, Any]:
        return {"use_cpu": True}

    def script_environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0", "DS_ACCELERATOR": "cpu"}

    def prepare_deepspeed(self, deepspeed: Any) -> None:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.report_workaround(
            "DeepSpeed's shared-memory collectives are off, since it would compile them at "
            "start-up. The ranks talk through gloo."
        )

    def deepspeed_adam(self) -> dict[str, Any]:
        return {"torch_adam": True}  # its own must be compiled

    def accelerate_config(self) -> dict[str, Any]:
        return super().accelerate_config() | {"use_cpu": True}


@cache
def _multiplies_in(precision: str) -> bool:
    """Return whether oneDNN can. On x86-64 it takes AMX, and for TF32 the AMX that has fp16."""
    from kit.private.torch import has_amx

    is_tf32 = precision == "tf32"
    return has_amx(for_fp16=is_tf32) if platform.machine() == "x86_64" else not is_tf32
