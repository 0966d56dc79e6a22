"""PyTorch/XLA, on XLA's own CPU runtime and on a TPU."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kit.devices import float32, tpu
from kit.devices.base import SIXTEEN_BITS, Coarseness, Device
from kit.devices.vendor import explain, import_vendor
from kit.errors import DeviceUnavailableError

if TYPE_CHECKING:
    import torch

_SHORT_SUMS = "torch_xla has XLA add up a 16-bit sum in 16 bits (torch_xla/csrc/reduction.cpp)."


class Xla(Device):
    """A device that traces operators, and compiles and runs them as one graph at a step's end."""

    runtime: ClassVar[str]
    process_group_backend = "xla"
    runs_under_torchrun = False
    compiler = "openxla"
    vendor_modules = ("torch_xla",)
    expected_fallbacks: ClassVar[Mapping[str, str]] = {
        "aten::upsample_nearest2d_backward": "torch_xla lowers it on TPUs only",
        "aten::_local_scalar_dense": "a value read by the host, as transformers does with masks",
    }
    coarseness: tuple[Coarseness, ...] = (
        Coarseness(
            ("aten.sum", "aten.mean", "aten.norm", "aten.linalg_vector_norm"),
            SIXTEEN_BITS,
            _SHORT_SUMS,
            accumulates=True,
            in_runs_of=32,  # the window of XLA's TreeReductionRewriter
        ),
        Coarseness(("aten.cumsum",), SIXTEEN_BITS, _SHORT_SUMS, accumulates=True),
        Coarseness(
            ("aten.convolution_backward*",),
            SIXTEEN_BITS,
            _SHORT_SUMS,
            accumulates=True,
            results=("result 2",),  # the bias's gradient
        ),
        Coarseness(
            ("aten.*",),
            SIXTEEN_BITS,
            "torch_xla writes a 16-bit function as several XLA operations, each of which may round "
            "to 16 bits (torch_xla/csrc/elementwise.cpp).",
        ),
    )
    always_checks_operators = False
    _last_set = "default"  # of the matmul precision, which torch_xla 2.5 cannot read
    _tensors_at_last_step: int | None = None
    _own: tuple[str, ...] = ()  # its device, where the launcher gives others to other threads

    @classmethod
    def environment(cls) -> dict[str, str]:
        return {"PJRT_DEVICE": cls.runtime, "USE_TORCH_XLA": "1"}

    def open(self, count: int) -> torch.device:
        self.select_runtime(count)
        import torch_xla

        from kit.private.xla import bindings

        # Starts the runtime. That must precede any backward pass, even one on the CPU,
        # or autograd fails an internal assertion.
        device: torch.device = torch_xla.device()
        found = torch_xla.runtime.addressable_runtime_device_count()
        if found < count or not torch_xla.real_devices()[0].startswith(self.runtime):
            raise DeviceUnavailableError(
                f"This needs {count} {self.runtime} device(s), and XLA is running with "
                f"{', '.join(torch_xla.real_devices())}.",
                "XLA starts once in a process: after a change of device, restart the kernel.",
            )
        if bindings._xla_get_replication_devices_count() > 1:
            self._own = tuple(bindings._xla_real_devices([str(device)]))
        return device

    @classmethod
    def select_runtime(cls, count: int) -> None:
        """Load torch_xla for this runtime without starting it, as torch_xla's launcher needs."""
        os.environ.update(cls.environment())
        import_vendor(
            "torch_xla",
            to_install="Use the stack xla; in Jupyter, its kernel.",
            to_repair="Install a torch_xla that was built for this torch.",
        )

    def use_full_precision(self) -> None:

        from kit.private.xla import bindings

        # The public name for this call, torch_xla.backends.set_mat_mul_precision, is not in 2.5.
        bindings._xla_set_mat_mul_precision("highest")
        self._last_set = "highest"

    def _matmul_precision(self) -> str:

        from kit.private.xla import bindings

        return getattr(bindings, "_xla_get_mat_mul_precision", str)() or self._last_set

    def describe(self) -> dict[str, str]:
        import torch_xla

        count = torch_xla.runtime.addressable_runtime_device_count()
        return super().describe() | {
            "hardware": f"{count} x XLA {self.runtime}",
            "matmul precision": self._matmul_precision(),
        }

    def seed(self, seed: int) -> None:
        import torch_xla

        super().seed(seed)
        torch_xla.manual_seed(seed)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        import torch_xla

        if not optimizer.state:
            _create_state(optimizer)
        super().step(optimizer)
        torch_xla.sync()
        self._tensors_at_last_step = _tensors_traced()

    def synchronize(self) -> None:
        import torch_xla

        from kit.private.xla import bindings

        if self._own:  # a sync is of its thread's device, which in a new thread is the first
            bindings._xla_set_default_device(str(self.torch_device))
        # Even with nothing pending, a sync visits every live tensor: 3% of a short step.
        traced = _tensors_traced()
        if traced is None or traced != self._tensors_at_last_step:
            torch_xla.sync()
        self.wait()

    @property
    def is_lazy(self) -> bool:
        return True

    def run_pending(self) -> None:
        import torch_xla

        # With no waiting: another thread's device may be in a collective that needs this one.
        torch_xla.sync()

    def wait(self) -> None:
        import torch_xla.core.xla_model as xm

        # Another replica's device may be in the next collective, waiting for this one.
        xm.wait_device_ops(list(self._own))

    def save(self, model: torch.nn.Module, path: Path) -> None:
        import torch_xla.core.xla_model as xm

        xm.save(model.state_dict(), str(path))

    def compilations(self) -> int:
        return _compile_metric()[0]

    def compile_seconds(self) -> float:
        return _compile_metric()[1] / 1e9

    def fallbacks(self) -> dict[str, int]:
        from torch_xla.debug import metrics

        names = [name for name in metrics.counter_names() if name.startswith("aten::")]
        return {name: metrics.counter_value(name) for name in names}

    def attention_implementation(self, precision: str) -> str:
        import torch

        # Rotary embeddings leave queries and keys in float32 and values in bf16. Tracing this
        # call compiles nothing, and retires the workaround once torch_xla accepts it.
        keys = torch.zeros(1, 1, 2, 2, device=self.torch_device)
        values = {"float32": keys.float, "bf16": keys.bfloat16, "fp16": keys.half}[precision]()
        try:
            with self.autocast(precision):
                torch.nn.functional.scaled_dot_product_attention(keys, keys, values)
        except RuntimeError:
            self.report_workaround(
                "XLA's autocast does not cast the inputs of scaled_dot_product_attention, which "
                "then refuses their mixed types, so the model uses eager attention."
            )
            return "eager"
        return "sdpa"

    def checkpoint_function(self) -> Callable[..., Any]:
        from torch_xla.utils.checkpoint import checkpoint

        self.report_workaround(
            "Layers are checkpointed by torch_xla's own function: PyTorch's looks for torch.xla, "
            "which does not exist, and XLA would merge its two passes back into one."
        )
        function: Callable[..., Any] = checkpoint
        return function

    def trainer_arguments(self) -> dict[str, Any]:
        self._require_one_device()
        self.report_workaround(
            "The Trainer uses optim='adamw_torch': newer releases default to fused AdamW, "
            "which raises on XLA."
        )
        # Pinned memory is for CUDA's copies, and each new loader would warn that it is unused.
        return {"optim": "adamw_torch", "dataloader_pin_memory": False}

    def accelerate_config(self) -> dict[str, Any]:
        self._require_one_device()
        return {"distributed_type": "XLA"}

    def _require_one_device(self) -> None:
        """Refuse a process that sees several devices.

        accelerate takes each device that it sees for a replica, and waits for them for ever.
        """
        import torch_xla

        if (found := torch_xla.runtime.addressable_device_count()) > 1:
            raise DeviceUnavailableError(
                f"The Trainer and accelerate need a process with one device, and this has {found}.",
                "Unset TPU_VISIBLE_CHIPS and TPU_CHIPS_PER_PROCESS_BOUNDS. A TPU v2 or v3 will not "
                "do, since each of its chips is two devices.",
            )


class XlaCpu(Xla):
    name = "xla-cpu"
    runtime = "CPU"

    @classmethod
    def select_runtime(cls, count: int) -> None:
        os.environ["CPU_NUM_DEVICES"] = str(count)
        super().select_runtime(count)

    def keep_few_graphs(self) -> None:
        # Each compiled kernel holds memory maps, and XLA aborts at Linux's usual limit of 65,530.
        os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "32")

    def accelerate_environment(self) -> dict[str, str]:
        self.report_workaround(
            "accelerate runs with distributed_type: XLA and LOCAL_RANK=0, which torch_xla's "
            "launcher does not set on the CPU runtime."
        )
        return {"LOCAL_RANK": "0"}


class XlaTpu(Xla):
    name = "xla-tpu"
    runtime = "TPU"
    serves_one_process = True

    @classmethod
    def select_runtime(cls, count: int) -> None:
        super().select_runtime(count)
        from kit.private.xla import tpu_host as host

        # Reads the PCI bus. Its relatives, and the runtime itself, would ask the cloud's
        # metadata service even on a machine with no TPU.
        if host.num_available_chips() == 0:
            raise DeviceUnavailableError(
                "No TPU is attached to this machine.",
                "Run on a TPU VM, or use xla-cpu to test torch_xla without one.",
            )
        _require_one_host(host.num_tpu_workers, count)
        if count == 1:
            # Otherwise it takes every chip. This keeps what torch_xla's launcher has set.
            host.configure_one_chip_topology()

    @classmethod
    def attach(cls, torch_device: torch.device) -> Device:
        device = super().attach(torch_device)
        device.coarseness = (*Xla.coarseness, *tpu.coarse_functions(tpu.generation()))
        return device

    def open(self, count: int) -> torch.device:
        self.coarseness = (*Xla.coarseness, *tpu.coarse_functions(tpu.generation()))
        return super().open(count)

    def short_products(self) -> dict[str, str]:
        return float32.for_all(self._matmul_precision())

    def describe(self) -> dict[str, str]:
        return super().describe() | {"chip": f"TPU {tpu.generation()}"}

    def peak_memory(self) -> int | None:
        return self._memory_info().get("peak_bytes_used")

    def own_memory(self) -> float | None:
        return self._memory_info().get("bytes_limit", math.inf)

    def _memory_info(self) -> dict[str, int]:
        import torch_xla.core.xla_model as xm
        import torch_xla.runtime

        # torch_xla has no figures for SPMD's one virtual device.
        return {} if torch_xla.runtime.is_spmd() else dict(xm.get_memory_info(self.torch_device))


def _require_one_host(count_hosts: Callable[[], int], chips: int) -> None:
    """Refuse a TPU of several hosts.

    The runtime of a larger slice waits for its other hosts, on which nothing is started.
    """
    try:
        hosts = count_hosts()
    except Exception as error:  # of the metadata service, or from parsing its answer
        if chips == 1:  # which waits for nobody
            return
        raise DeviceUnavailableError(
            f"torch_xla cannot tell how many hosts this TPU has: {explain(error)}",
            "Describe the TPU in TPU_WORKER_HOSTNAMES and its like, with TPU_SKIP_MDS_QUERY=1.",
        ) from error
    if hosts > 1:
        raise DeviceUnavailableError(
            f"This TPU is a slice of {hosts} hosts, and the kit drives one host.",
            "Use a TPU with a single host, such as v4-8, v5litepod-8, v5p-8 or v6e-8.",
        )


def _create_state(optimizer: torch.optim.Optimizer) -> None:
    """Start AdamW's moments as data on the device, so that every step is the same graph.

    Left to the optimizer they are constants in the first graph, which doubles the compile time.
    """
    import torch

    if type(optimizer) is not torch.optim.AdamW:
        return
    for group in optimizer.param_groups:
        if group["amsgrad"] or group["capturable"] or group["fused"]:
            continue
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            optimizer.state[weight]["step"] = torch.tensor(0.0)
            for moment in ("exp_avg", "exp_avg_sq"):
                zeros = torch.zeros(weight.shape, dtype=weight.dtype)
                optimizer.state[weight][moment] = zeros.to(weight.device)


def _tensors_traced() -> int | None:
    """Return how many tensors XLA has traced. It grows with every operator, in-place ones too."""
    from torch_xla.debug import metrics

    count: int | None = metrics.counter_value("CreateXlaTensor")
    return count


def _compile_metric() -> tuple[int, float]:
    """Return the count of compilations, and their nanoseconds."""
    from torch_xla.debug import metrics

    data = metrics.metric_data("CompileTime")
    return (data[0], data[1]) if data else (0, 0.0)
