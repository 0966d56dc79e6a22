"""The adapter interface. Its defaults suit a device that runs each operator as it is called."""

from __future__ import annotations

import os
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from kit.errors import InputError, unknown_name
from kit.records import write_record

if TYPE_CHECKING:
    import torch

PRECISIONS = ("float32", "bf16", "fp16")
SIXTEEN_BITS = ("bfloat16", "float16")


@dataclass(frozen=True)
class Coarseness:
    """Operators that this hardware is documented to compute with roundings between their steps.

    coarseness = (Coarseness(("aten.gelu*",), ("bfloat16",), "It uses a table.", factor=4),)
    """

    operators: tuple[str, ...]  # patterns, as "aten.gelu*"
    dtypes: tuple[str, ...]  # as "bfloat16"
    reason: str  # a sentence for the report, with its source
    factor: float = 1  # on each element's spread
    accumulates: bool = False  # in the result's own type, so the spread grows with the length
    in_runs_of: int | None = None  # terms along each axis, after which it starts a new sum
    results: tuple[str, ...] = ()  # those that it accumulates, as "result 2", if not all
    leans: bool = False  # an approximation, whose errors need not cancel over many elements

    def covers(self, operator: str, dtype: str) -> bool:
        return dtype in self.dtypes and any(fnmatchcase(operator, p) for p in self.operators)


class Device(ABC):
    """An adapter: all that differs between devices. No other code asks which one it is on.

    class Acme(Device):
        name = "acme"

        def open(self, count):
            return torch.device("acme")
    """

    name: ClassVar[str]
    # What a script that does without the kit must import to use the device.
    vendor_modules: ClassVar[tuple[str, ...]] = ()
    # Operators that are known to run on the CPU instead, each with its reason.
    expected_fallbacks: ClassVar[Mapping[str, str]] = {}
    # What a Ray worker asks for (None: no accelerator), and its process group's back end.
    ray_resource: ClassVar[str | None] = None
    process_group_backend: ClassVar[str] = "gloo"
    runs_under_torchrun: ClassVar[bool] = True
    # For the check `operators`: what the hardware is documented to round more often than the rule.
    # `open` may add to it, where that depends on the chip.
    coarseness: tuple[Coarseness, ...] = ()
    # Whether that check runs in float32 with nothing failing. Not where it takes a long compile.
    always_checks_operators: ClassVar[bool] = True
    # Whether a second process is refused the device while this one has it.
    serves_one_process: ClassVar[bool] = False
    # torch.compile's back end for this device, if the kit knows one.
    compiler: ClassVar[str | None] = None

    def __init__(self, count: int = 1) -> None:
        self.workarounds: list[str] = []
        os.environ.update(self.environment())
        self.load()
        self.torch_device = self.open(count)

    @classmethod
    def attach(cls, torch_device: torch.device) -> Device:
        """Return an adapter for a device that this process uses already. It changes no setting."""
        device = cls.__new__(cls)
        device.workarounds, device.torch_device = [], torch_device
        return device

    def __repr__(self) -> str:
        return ", ".join(f"{key}: {value}" for key, value in self.describe().items())

    @classmethod
    def environment(cls) -> dict[str, str]:
        """Return the variables that must be set before torch is imported."""
        return {}

    @classmethod
    def one_card_environment(cls) -> dict[str, str]:
        """Return the variables that show a script with no launcher only one of several cards."""
        return {}

    @classmethod  # noqa: B027
    def load(cls) -> None:
        """Import the vendor's software and register its process group's back end.

        Takes no card, so a Ray driver may call it. Raises DeviceUnavailableError.
        """

    @abstractmethod
    def open(self, count: int) -> torch.device:
        """Take the device, after `load`, or raise DeviceUnavailableError."""

    def describe(self) -> dict[str, str]:
        """Return the facts that a report shows.

        Adapters add the hardware and the matmul precision.
        """
        return {"name": self.name, "torch device": str(self.torch_device)}

    def use_full_precision(self) -> None:  # noqa: B027
        """Make float32 mean float32, for the kit's own recipes and experiments."""

    def short_products(self) -> dict[str, str]:
        """Return the float32 products that the present settings let it take in fewer bits.

        The kinds are matmul, conv, rnn and attention. Each is "tf32" or "bf16-products".
        """
        return {}

    def report_workaround(self, sentence: str) -> None:
        if sentence not in self.workarounds:
            self.workarounds.append(sentence)
        write_record("workaround", sentence)

    # Getting work onto the device.

    def seed(self, seed: int) -> None:
        import torch

        torch.manual_seed(seed)

    def prepare_model(self, model: torch.nn.Module) -> torch.nn.Module:
        """Move the model, keeping shared weights shared. Make the optimizer afterwards."""
        places: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            places.setdefault(id(parameter), []).append(name)
        model = model.to(self.torch_device)
        for first, *others in places.values():
            shared = model.get_parameter(first)
            for name in others:
                if model.get_parameter(name) is not shared:
                    owner, _, attribute = name.rpartition(".")
                    setattr(model.get_submodule(owner), attribute, shared)
                    self.report_workaround(
                        f"Moving the model untied {name} from {first}, so they were tied again."
                    )
        return model

    def prepare_batch(self, batch: Any) -> Any:
        """Move every tensor in a batch."""
        from kit.tensors import map_tensors

        return map_tensors(batch, lambda tensor: tensor.to(self.torch_device))

    def prepare_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        """Return the loader's batches on the device. It keeps its workers and start method."""
        return _PreparedLoader(loader, self)

    # torch.compile.

    def compile(self, model: torch.nn.Module) -> torch.nn.Module:
        """Wrap a prepared model in torch.compile, with this device's back end."""
        import torch

        compiled: Any = torch.compile(model, backend=self.compile_backend())
        return cast(torch.nn.Module, compiled)

    def compile_backend(self) -> str:
        """Return torch.compile's back end. Raise InputError if there is none, or it cannot work."""
        import torch

        if self.compiler is None:
            raise InputError(
                f"The adapter for {self.name} names no back end for torch.compile.",
                "Leave compile off, or set the adapter's `compiler`.",
            )
        if self.compiler not in torch.compiler.list_backends(exclude_tags=()):
            raise InputError(
                f"torch.compile has no back end {self.compiler!r} here, which {self.name} needs.",
                "Use a release of the device's software that registers it, or leave compile off.",
            )
        self.require_compiler(self.compiler)
        return self.compiler

    def require_compiler(self, backend: str) -> None:  # noqa: B027
        """Raise InputError if that back end lacks a tool, or this mode of the device forbids it."""

    # The training step.

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        import torch

        if precision not in PRECISIONS:
            raise unknown_name("precision", precision, PRECISIONS)
        if precision == "float32":
            return nullcontext()
        dtype = torch.bfloat16 if precision == "bf16" else torch.float16
        return torch.autocast(self.torch_device.type, dtype=dtype)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Update the weights and clear the gradients."""
        optimizer.step()
        optimizer.zero_grad()

    def synchronize(self) -> None:  # noqa: B027
        """Run all pending work, and wait for it."""

    @property
    def is_lazy(self) -> bool:
        """Whether it traces operators, and compiles a graph whenever a result is read."""
        return False

    def run_pending(self) -> None:
        """Start all pending work."""
        self.synchronize()

    def keep_few_graphs(self) -> None:  # noqa: B027
        """Shrink the cache of graphs. Call it first, in work that compiles many for one use."""

    def wait(self) -> None:
        """Wait for the work that has been started. A lazy device need not start the rest."""
        self.synchronize()

    def save(self, model: torch.nn.Module, path: Path) -> None:
        """Save the weights so that a machine without this device can `torch.load` them."""
        import torch

        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        # Gaudi's lazy mode changes the default to 4, which a stock torch.load refuses.
        torch.save(weights, path, pickle_protocol=2)

    # Counters, since the process began. None where the device cannot count.

    def compilations(self) -> int | None:
        return None

    def compile_seconds(self) -> float | None:
        return None

    def fallbacks(self) -> dict[str, int] | None:
        """Return how often each operator ran on the CPU instead."""
        return None

    def peak_memory(self) -> int | None:
        """Return the most bytes in use so far: by default the process's, as for the CPU."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    def own_memory(self) -> float | None:
        """Return the device's own memory in bytes: inf if unknown, None if it uses the host's."""
        return None

    # What Hugging Face's libraries must be told about this device.

    def attention_implementation(self, precision: str) -> str:
        """Return the `attn_implementation` for a model with rotary position embeddings."""
        return "sdpa"

    def checkpoint_function(self) -> Callable[..., Any] | None:
        """Return the function that checkpoints a layer here, if PyTorch's own does not."""
        return None

    def trainer_arguments(self) -> dict[str, Any]:
        """Return keyword arguments for `TrainingArguments`."""
        return {}

    def prepare_deepspeed(self, deepspeed: Any) -> None:  # noqa: B027
        """Adapt DeepSpeed to this device, as soon as a rank has imported it."""

    def deepspeed_adam(self) -> dict[str, Any]:
        """Return entries for the `params` of an Adam in DeepSpeed's JSON."""
        return {}

    def accelerate_config(self) -> dict[str, Any]:
        """Return entries of accelerate's config file, for one process on this device."""
        return {"distributed_type": "NO"}

    def script_environment(self) -> dict[str, str]:
        """Return the variables that lead a script here, if it takes the best device it finds."""
        return {}

    def accelerate_environment(self) -> dict[str, str]:
        """Return variables that `accelerate launch` needs beside that file."""
        return {}


class _PreparedLoader:
    def __init__(self, loader: Iterable[Any], device: Device) -> None:
        self.loader = loader
        self.device = device

    def __iter__(self) -> Iterator[Any]:
        return map(self.device.prepare_batch, self.loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]
