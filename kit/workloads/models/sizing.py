"""Whether a model fits in memory, worked out before any of it is allocated."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from torch import nn

from kit.checks import Recipe
from kit.devices import Device
from kit.errors import AbsentError, InputError
from kit.replay.layers import cannot_cut, is_cut
from kit.results import Scope
from kit.workloads.models.activations import activations
from kit.workloads.models.plan import SizePlan

SHALLOW_LAYERS = 2

# Bytes for a frozen and for a trainable parameter, with an optimizer that keeps two moments.
_ON_DEVICE = (4, 16)  # the weight, its gradient and the moments
_TRAINING_HOST = (12, 12)  # the initial weights, the final ones and the loaded checkpoint
_PARITY_HOST = (20, 36)  # also a step's prior state, and one float64 reference
_BUILDING = (4, 4)
_RANK_PARITY = (24, 72)  # three recorded steps wait for their references
_LIBRARIES = 1.5e9
_FLOAT64 = 8
_MOST_WEIGHTS = 1e9  # beyond which whole references take hours, even where they fit
_REMEDY = "Use a smaller size or batch_size, fewer layers (-p layers=2), or a larger machine."


@dataclass
class Fit:
    """What a verdict will cover, and the depth at which float64 references fit in memory."""

    scope: Scope
    _layers: int | None
    _need: str = ""  # of the kit's own, which the host does not meet even at that depth

    @property
    def parity_layers(self) -> int | None:
        """The depth of the references, or None for the whole model. Raises if none fits."""
        if self._need:
            raise InputError(self._need, _REMEDY)
        return self._layers

    def parity_recipe(self, recipe: Recipe) -> Recipe | None:
        """Return the recipe on the first layers if references must be cut to those, or None."""
        whole: Callable[..., nn.Module] = recipe.make_model

        def make_model() -> nn.Module:
            if self._need:
                raise AbsentError(self._need, applies=True)
            return whole(self._layers)

        return replace(recipe, make_model=make_model) if self._layers else None


def fit(
    plan: SizePlan,
    skeleton: Callable[[int | None], nn.Module],
    device: Device | None,
    shards: int = 1,
    ranks_here: int | None = None,
    attention: str = "sdpa",
) -> Fit:
    """Refuse a model that cannot train here, and cut the references where float64 is too much.

        fit = sizing.fit(plan, partial(llama.make_skeleton, plan), device)

    `skeleton(layers)` builds the model from its configuration. `shards` devices share its weights.
    Each of this host's `ranks_here` builds the model and replays its own steps. With no `device`,
    as before Ray has started, its share counts as the host's.
    """
    scope = scope_of(plan, skeleton)
    with torch.device("meta"):
        whole = skeleton(None)
    own, host = device.own_memory() if device else None, host_memory()
    training, parity = (_BUILDING, _RANK_PARITY) if ranks_here else (_TRAINING_HOST, _PARITY_HOST)
    count = f"{_count(whole):,} parameters"

    def host_bytes(model: nn.Module, costs: tuple[int, int]) -> float:
        device_share = _bytes(model, _ON_DEVICE) if own is None else 0
        return _LIBRARIES + (ranks_here or 1) * (_bytes(model, costs) + device_share)

    def parity_bytes(model: nn.Module) -> float:
        # A tiny size's own rows need megabytes, and finding that out takes half a second.
        held = activations(model, plan, attention) if plan.size != "tiny" or plan.own.length else 0
        return host_bytes(model, parity) + (ranks_here or 1) * _FLOAT64 * held

    def require(needed: float, available: float, place: str) -> None:
        if needed > available:
            raise InputError(
                f"Size {plan.size} ({count}) needs at least {needed / 1e9:.1f} GB of memory on "
                f"{place}, which has {available / 1e9:.1f} GB.",
                _REMEDY,
            )

    require(host_bytes(whole, training), host, "this host")
    if device and own is not None:
        require(_bytes(whole, _ON_DEVICE) / shards, own, device.name)
    if _count(whole) <= _MOST_WEIGHTS and parity_bytes(whole) <= host:
        return Fit(scope, None)
    layers = min(SHALLOW_LAYERS, plan.own.layers or SHALLOW_LAYERS)
    scope.caveats.append(
        f"Float64 references for all {count} are too much for this host. Steps and operators are "
        f"sampled where the workload can. Other comparisons cover the first {layers} layers at "
        "full width."
    )
    needed = parity_bytes(_cut(whole, skeleton, layers) or whole)
    need = (
        f"The kit's own references for {layers} layers need at least {needed / 1e9:.1f} GB of "
        f"memory on this host, which has {host / 1e9:.1f} GB."
    )
    return Fit(scope, layers, need * (needed > host))


def scope_of(plan: SizePlan, skeleton: Callable[[int | None], nn.Module]) -> Scope:
    """Return what a verdict on this plan covers, with any cut in depth.

    scope = sizing.scope_of(plan, partial(llama.make_skeleton, plan))
    """
    own = plan.own
    scope = Scope(plan.size, own.model or plan.pretrained or "random")
    scope.data = own.data.description if own.data else ""
    if own.layers:
        with torch.device("meta"):
            whole = skeleton(sys.maxsize)
        if cut := _cut(whole, skeleton, own.layers):
            scope.caveats.append(
                f"The model is cut to a depth of {own.layers}: {_count(cut):,} of "
                f"{_count(whole):,} parameters."
            )
    return scope


def _cut(whole: nn.Module, skeleton: Callable[[int], nn.Module], layers: int) -> nn.Module | None:
    """Build the model cut to this depth, or return None if it is no deeper.

    Raise if it cannot be cut.
    """
    with torch.device("meta"):
        if not hasattr(whole, "config"):  # a pipeline, which its family cuts by hand
            cut = skeleton(layers)
            return cut if _count(cut) < _count(whole) else None
        try:
            cut = skeleton(layers)
        except Exception as error:  # since the whole model builds, the cut is at fault
            raise cannot_cut(whole.config, f"with {layers} it does not build") from error
    return cut if is_cut(whole, cut, layers) else None


def host_memory() -> float:
    """Return the machine's memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return float(min(limits))


def _count(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def _bytes(model: nn.Module, costs: tuple[int, int]) -> float:
    return sum(p.numel() * costs[p.requires_grad] for p in model.parameters())
