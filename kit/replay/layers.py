"""A model's stacks of layers: cutting them in its configuration, and seeing that it worked."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from kit.errors import InputError

# num_hidden_layers, n_layer, encoder_layers, num_decoder_layers, decoder_num_hidden_layers, ...
_COUNT = re.compile(r"(num_|n_)?((en|de)coder_)?(num_)?(hidden_)?layers?|num_blocks|depth")
_COUNTS_BY_STAGE = ("depths", "depth", "block_sizes")
_BY_LAYER = re.compile(r"layer|_types$")


def cut_depth(config: Any, layers: int | None) -> Any:
    """Keep the first layers: of an encoder and a decoder alike, and of each stage of a ResNet."""
    if layers is None:
        return config
    deep_parts = [part for part in _parts(config) if _cut(part, layers)]
    if not deep_parts:
        raise cannot_cut(config, "its configuration gives no number of layers")
    return config


def is_cut(whole: Any, cut: Any, layers: int) -> bool:
    """Return whether `cut` is shallower than `whole`.

    An error if the model did not follow the cut.
    """
    config, before = cut.config, stacks(whole)
    changed = config.to_dict() != whole.config.to_dict()
    if any(map(_stages, _parts(config))):
        return bool(changed)
    deep = {name: stack for name, stack in stacks(cut).items() if len(stack) > layers}
    shortened = any(len(stack) < len(before[name]) for name, stack in stacks(cut).items())
    for name, stack in deep.items():
        # A speech model's few convolutions are no part of its depth.
        attends = any("Attention" in type(module).__name__ for module in stack.modules())
        if attends or (changed and not shortened):
            raise cannot_cut(config, f"{name} keeps its {len(stack)} layers")
    try:
        type(config).from_dict(config.to_dict())
    except Exception as error:  # `reload` would blame the library for it
        raise cannot_cut(config, "its other settings depend on the number of layers") from error
    return bool(changed)


def stacks(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Return the outermost lists of layers that hold weights, by name."""
    found: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        is_inner = any(name.startswith(f"{outer}.") for outer in found)
        if isinstance(module, nn.ModuleList) and not is_inner and any(map(_has_weights, module)):
            found[name] = module
    return found


def _has_weights(module: nn.Module | None) -> bool:
    return module is not None and next(module.parameters(), None) is not None


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if hasattr(value, "model_type"):
            yield from _parts(value)


def _stages(config: Any) -> str | None:
    names = (name for name in _COUNTS_BY_STAGE if isinstance(vars(config).get(name), list | tuple))
    return next(names, None)


def _cut(config: Any, layers: int) -> bool:
    """Cut one configuration to its first layers. Return False if it has no depth."""
    settings = vars(config)
    if name := _stages(config):
        settings[name] = type(settings[name])(min(depth, layers) for depth in settings[name])
        return True
    alias = config.attribute_map.get("num_hidden_layers")
    counts = {
        name: value
        for name, value in settings.items()
        if type(value) is int and (name == alias or _COUNT.fullmatch(name))
    }
    # Some configurations have no count, and derive it from a list of the layers' kinds.
    depths = {*counts.values()} or {getattr(config, "num_hidden_layers", None) or 0}
    for name, value in settings.items():
        if isinstance(value, list | tuple) and len(value) in depths and _BY_LAYER.search(name):
            settings[name] = value[:layers]
    settings.update({name: min(depth, layers) for name, depth in counts.items()})
    if "attention_types" in settings and max(depths) > layers:  # GPT-Neo's pattern, and its repeats
        settings["attention_types"] = [[config.attention_layers, 1]]
    if len(settings.get("stage_names", ())) > layers + 1:  # a backbone's stem, and then its layers
        settings["stage_names"] = names = settings["stage_names"][: layers + 1]
        settings.update(_out_features=names[-1:], _out_indices=[layers])
    return bool(depths)


def cannot_cut(config: Any, reason: str) -> InputError:
    return InputError(
        f"The kit cannot cut this {config.model_type} model: {reason}.",
        "Run it whole: leave layers out, on a machine that has the memory for it.",
    )
