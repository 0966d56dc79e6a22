"""The paths that a script's own settings keep it from. A fault on one is only a warning.

Its training is what the script says. What follows training, such as generating, saving and
merging, is open to anybody who has the model, in the forms that its settings give.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor

from kit.checks.equivalences import traits
from kit.checks.equivalences.rows import MASK, Inputs


def unused_paths(model: Any, inputs: Inputs) -> dict[str, str]:
    """Return the reasons, by the name of a check or of a pair. `model` is as the script has it."""
    unused = _checkpointing(model) | _padding(model, inputs.get(MASK))
    positions = inputs.get("position_ids")
    starts_again = isinstance(positions, Tensor) and (positions.diff() < 0).any()
    if not (starts_again or any(key.startswith(("cu_seq_lens", "seq_idx")) for key in inputs)):
        unused["packing"] = "The script packs no documents by their position_ids."
    if _adapts_a_shared_weight(model):
        unused["merge"] = "peft advises against merging into a weight that two layers share."
    unused["a static cache"] = "The model's generation_config asks for none."
    unused["several tokens after a cache"] = (
        "`generate` does so only with a cache that it is given."
    )
    return unused


def _adapts_a_shared_weight(model: Any) -> bool:
    uses = Counter(w.data_ptr() for _, w in model.named_parameters(remove_duplicate=False))
    layers = (module.base_layer for module in model.modules() if hasattr(module, "base_layer"))
    return any(uses[w.data_ptr()] > 1 for layer in layers for w in layer.parameters())


def _checkpointing(model: Any) -> dict[str, str]:
    parts = [part for part in model.modules() if getattr(part, "gradient_checkpointing", False)]
    if not parts:
        return {"checkpointing": "The script has gradient checkpointing off."}
    functions = [getattr(part, "_gradient_checkpointing_func", None) for part in parts]
    asked = {getattr(function, "keywords", {}).get("use_reentrant") for function in functions}
    if asked not in ({True}, {False}):
        return {}
    other = "not reentrant" if True in asked else "reentrant"
    return {other: f"The script checkpoints with use_reentrant={asked.pop()}."}


def _padding(model: Any, mask: Any) -> dict[str, str]:
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.all():
        return {}
    if mask[:, -1].all():
        return {"right padding": "The script pads its rows on the left."}
    generates = traits.predicts_tokens(model) and not traits.is_encoder_decoder(model)
    if mask[:, 0].all() and not generates:  # prompts are padded on the left
        return {"left padding": "The script pads its rows on the right."}
    return {}
