"""The model and batch that equivalences are about, and how they are found in a step."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from kit.checks.equivalences import traits
from kit.checks.equivalences.pairs import Way
from kit.checks.equivalences.rows import Inputs, Rows, without
from kit.devices import Device
from kit.replay import state
from kit.replay.choices import Following
from kit.replay.compare import Under
from kit.replay.state import State, Tensors
from kit.replay.twin import Arithmetic, Program, Reference, Twin
from kit.tensors import map_tensors, to_host


@dataclass
class Subject:
    """`model` is on the CPU in float32, and is only ever copied."""

    model: Any
    inputs: Inputs
    device: Device
    label: str = ""  # before each finding's place
    gets_adapter: bool = False  # for `merge` and `reload`, if it has none
    is_as_built: bool = False  # from its configuration, and changed by no script
    tokens_per_second: float | None = None
    caveat: str = ""  # how `model` differs from the one that trains

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.model, self.inputs)

    def results(self, way: Way, model: nn.Module | None = None) -> Tensors:
        """On the device, and brought to the host."""
        prepared = way.model_on(self.device, model or self.model)
        self.device.seed(0)
        found = way.run(prepared, self.device.prepare_batch)
        self.device.synchronize()
        return to_host(found)


class _FoundError(Exception):
    """Ends the step, whose rest is not needed."""


def subject_of(
    twin: Twin, program: Program, start: State, device: Device, under: Sequence[Under] = ()
) -> Subject | None:
    """The first model of a Hugging Face library that the step trains, with what it was given."""
    found: dict[str, Inputs] = {}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and any(w.requires_grad for w in module.parameters()):
            names = inspect.signature(type(traits.bare(module)).forward).parameters
            found[name] = dict(zip([*names][1:], args, strict=False)) | kwargs
            raise _FoundError

    def watched(reference: Reference) -> None:
        with ExitStack() as hooks, suppress(_FoundError):
            for name, module in state.modules(reference.model).items():
                if traits.is_library_model(module):
                    hook = partial(note, name)
                    hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            program(reference)

    if not any(map(traits.is_library_model, twin.initial.modules())):
        return None
    modes = [make() for make in under]
    twin.run(watched, start, lambda: Following([{}]), Arithmetic.WORKING, under=modes)
    for name, inputs in found.items():
        with twin.loaded(start, exact=False) as whole:
            return plain_subject(copy.deepcopy(state.modules(whole)[name]), inputs, device)
    return None


def plain_subject(model: Any, inputs: Inputs, device: Device) -> Subject:
    """Takes `model` over: in float32, and without what a loop has attached to it."""
    patchers = set()
    for module in model.modules():
        for key, hook in [*module._forward_hooks.items()]:
            # transformers collects hidden states and routers' logits through hooks of its own.
            if not getattr(hook, "__module__", "").startswith("transformers."):
                del module._forward_hooks[key]
        unwrapped = vars(module).pop("_original_forward", None)  # under accelerate's autocast
        patch = _tied_to_the_original(unwrapped or vars(module).get("forward"))
        if unwrapped or patch:
            del module.forward
        if patch:
            patchers.add(patch.__globals__["__name__"])
            added = inspect.getfullargspec(patch).kwonlyargs if module is traits.bare(model) else ()
            inputs = without(inputs, *(name for name in added if not traits.takes(model, name)))
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().float() if tensor.is_floating_point() else tensor

    label = f"{traits.model_type(model)}: {type(traits.bare(model)).__name__}"
    subject = Subject(nn.Module.float(model), map_tensors(inputs, plain), device, label)
    if patchers:
        subject.caveat = f"The `forward` that {', '.join(sorted(patchers))} set is left off."
    return subject


def _tied_to_the_original(forward: Any) -> Any:
    """Return the function behind a patched `forward`, if it calls a module that no copy replaces.

    TRL's closes over the live model's own `forward`, so every copy would compute with that model.
    """
    function = getattr(forward, "__func__", forward)
    if not inspect.isfunction(function):
        return None
    reach = inspect.getclosurevars(function)
    owners = (getattr(v, "__self__", v) for v in {**reach.globals, **reach.nonlocals}.values())
    return function if any(isinstance(owner, nn.Module) for owner in owners) else None
