"""The model and batch that equivalences are about."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from kit.checks.equivalences import finding, traits, ways
from kit.checks.equivalences.pairs import Way
from kit.checks.equivalences.rows import Batches, Inputs, without
from kit.checks.equivalences.usage import unused_paths
from kit.devices import Device, attach_device
from kit.replay import state
from kit.replay.choices import Following
from kit.replay.compare import Under
from kit.replay.loop.playback import Playback
from kit.replay.loop.quantized import Dequantized
from kit.replay.state import State, Tensors
from kit.replay.twin import Arithmetic, Program, Twin
from kit.tensors import map_tensors, to_host


@dataclass
class Subject:
    """The model and batch under test. `model` is on the CPU in float32, and is only ever copied."""

    model: Any
    inputs: Inputs
    device: Device
    label: str = ""  # before each finding's place
    gets_adapter: bool = False  # for `merge` and `reload`, if it has none
    is_as_built: bool = False  # from its configuration, and changed by no script
    tokens_per_second: float | None = None
    caveat: str = ""  # how `model` differs from the one that trains
    of_script: bool = False
    unused: dict[str, str] = field(default_factory=dict)  # why a script is not on these paths
    spares_compiler: bool = False  # what concerns only library code runs on the CPU

    @cached_property
    def rows(self) -> Batches:
        return Batches(self.model, self.inputs)

    @cached_property
    def on_cpu(self) -> Subject:
        return replace(self, device=attach_device("cpu", torch.device("cpu")))

    def results(self, way: Way, model: nn.Module | None = None) -> Tensors:
        """Run a way on the device, and bring its results to the host."""
        prepared = way.model_on(self.device, model or self.model)
        self.device.seed(0)
        found = way.run(prepared, self.device.prepare_batch)
        self.device.synchronize()
        return to_host(found)


def subject_of(
    twin: Twin, program: Program, start: State, device: Device, under: Sequence[Under] = ()
) -> Subject | None:
    """Find the first Hugging Face model that the step trains, with what it was given."""
    if isinstance(program, Playback):
        finding.admit_holders(program.stage)
    if not any(map(traits.is_library_model, twin.initial.modules())):
        return None
    search, modes = finding.Search(program), [make() for make in under]
    twin.run(search, start, lambda: Following([{}]), Arithmetic.WORKING, under=modes)
    for name, inputs in (search.called or search.guessed).items():
        with twin.loaded(start, exact=False) as whole:
            model = copy.deepcopy(state.modules(whole)[name])
        subject = plain_subject(model, inputs, device, of_script=isinstance(program, Playback))
        subject.spares_compiler = device.is_lazy
        if search.called or _takes(subject):
            return subject
    return None


def _takes(subject: Subject) -> bool:
    """Return whether the whole model runs on what the step gave to a part of it."""
    try:
        Way(ways.forward, {"inputs": subject.inputs}).on_cpu(subject.model)
    except Exception:
        return False
    return True


def plain_subject(model: Any, inputs: Inputs, device: Device, of_script: bool = False) -> Subject:
    """Take `model` over: in float32, and without what a loop has attached to it."""
    patchers, unused = set(), unused_paths(model, inputs) if of_script else {}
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
            if of_script and "labels" in added:
                unused["loss"] = "The script's trainer computes the loss in the model's place."
        if isinstance(module, Dequantized):  # so that peft knows it, and it computes in float32
            module.__class__ = nn.Linear  # type: ignore[assignment]
        if getattr(module, "_tp_size", None):  # or transformers would gather it to save it
            module._tp_size = None
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().float() if tensor.is_floating_point() else tensor

    label = f"{traits.model_type(model)}: {type(traits.bare(model)).__name__}"
    subject = Subject(nn.Module.float(model), map_tensors(inputs, plain), device, label)
    subject.of_script, subject.unused = of_script, unused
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
