"""torch_xla's SPMD: one process drives a mesh of devices, and the compiler splits the work."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from kit.devices import device_class
from kit.errors import InputError
from kit.replay import state
from kit.tensors import map_tensors, named_tensors
from kit.watcher.recipe.recipe import Recipe
from kit.watcher.recipe.stepping import Stepper


class DataMesh:
    """An XLA adapter whose batches are split by rows across all devices. Each holds every weight.

    `count` is the least number of devices; XLA's CPU runtime makes exactly that many.
    """

    axis = "data"
    shards_weights = False

    def __init__(self, name: str, count: int) -> None:
        adapter = device_class(name)
        if not hasattr(adapter, "select_runtime"):
            raise InputError(f"{name} has no SPMD mode.", "Use xla-cpu or xla-tpu.")
        if count < 2:
            raise InputError(f"A mesh of {count} shards nothing.", "Use 2 or more devices.")
        adapter.select_runtime(count)
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr

        if not xr.is_spmd():
            xr.use_spmd()
        self.device = adapter(count)
        self.count: int = xr.global_runtime_device_count()
        self.mesh = xs.Mesh(np.arange(self.count), (self.count,), (self.axis,))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.device, name)

    def __repr__(self) -> str:
        return f"{self.device}, mesh: {self.count} x {self.axis}"

    def prepare_batch(self, batch: Any) -> Any:
        return map_tensors(self.device.prepare_batch(batch), self._split_rows)

    def prepare_loader(self, loader: Any) -> Any:
        return map(self.prepare_batch, loader)

    def measure_pieces(self, recipe: Recipe, batch: Any) -> dict[str, tuple[float, float]]:
        """Take a step on a new model, and return what the devices really hold.

        For each tensor that is the largest share that one device has, and the share that is due.
        """
        model = self.prepare_model(recipe.new_model())
        self.synchronize()
        batch, optimizer = self.prepare_batch(batch), recipe.make_optimizer(model)
        # Kept until the step has run, as in training, so that the graph is the same one.
        _loss = recipe.train_step(
            model, batch, optimizer, Stepper(self, optimizer, recipe.precision)
        )
        self.synchronize()
        tensors = dict(named_tensors(batch, "batch"))
        if self.shards_weights:
            tensors |= state.parameters(model)
        return {name: _largest_share(name, tensor, self.count) for name, tensor in tensors.items()}

    def _split_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        import torch_xla.distributed.spmd as xs

        if len(tensor) % self.count:
            raise InputError(
                f"A batch of {len(tensor)} rows does not split across {self.count} devices.",
                f"Make batch_size a multiple of {self.count}.",
            )
        xs.mark_sharding(tensor, self.mesh, (self.axis, *[None] * (tensor.dim() - 1)))
        return tensor


class FullySharded(DataMesh):
    """FSDPv2: the weights are split too, and each `layer` is recomputed in the backward pass.

    With no `layer`, a Hugging Face model names its own.
    """

    axis = "fsdp"
    shards_weights = True

    def __init__(self, name: str, count: int, layer: type[nn.Module] | None = None) -> None:
        super().__init__(name, count)
        self.layer = layer

    def prepare_model(self, model: nn.Module) -> nn.Module:
        from torch_xla.distributed.fsdp import checkpoint_module
        from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
            SpmdFullyShardedDataParallel as Fsdp,
        )

        model = self.device.prepare_model(model)
        for name in layer_names(model, self.layer):
            # torch_xla's own checkpointing: XLA would merge PyTorch's two passes back into one.
            layer = checkpoint_module(model.get_submodule(name))
            owner, _, attribute = name.rpartition(".")
            wrapped = Fsdp(layer, mesh=self.mesh, shard_output=self._split_output)
            setattr(model.get_submodule(owner), attribute, wrapped)
        sharded: nn.Module = Fsdp(model, mesh=self.mesh, shard_output=self._split_output)
        return sharded

    def save(self, model: nn.Module, path: Path) -> None:
        import torch_xla.core.xla_model as xm

        xm.save({state.plain_name(k): v for k, v in model.state_dict().items()}, str(path))

    def _split_output(self, output: Any, _mesh: Any) -> None:
        self._split_rows(next(tensor for _, tensor in named_tensors(output) if tensor.dim()))


def layer_names(model: nn.Module, layer: type[nn.Module] | None) -> list[str]:
    """Return the outermost of that class, or of those that the model asks never to be split."""
    named = getattr(model, "_no_split_modules", None) or ()
    names: list[str] = []
    for name, module in model.named_modules():
        is_layer = isinstance(module, layer) if layer else type(module).__name__ in named
        if is_layer and name and not any(name.startswith(f"{outer}.") for outer in names):
            names.append(name)
    if not names:
        kind = layer.__name__ if layer else "layer in its _no_split_modules"
        raise InputError(f"The model has no {kind}.", "Give FullySharded its layer's class.")
    return names


def _largest_share(name: str, tensor: torch.Tensor, count: int) -> tuple[float, float]:
    from kit.private.xla import bindings

    # One piece for each device of this host. A tensor that was never sharded is whole on each.
    if bindings._get_xla_sharding_spec(tensor):
        pieces = [piece for piece, _ in bindings._get_local_shards([tensor])[0]]
    else:
        pieces = [tensor]
    share = max(piece.numel() for piece in pieces) / tensor.numel()
    # A side that the devices don't divide is padded.
    side = len(tensor) if name.startswith("batch.") else max(tensor.shape)
    return share, -(-side // count) / side
