"""`reload` and `merge`: the model that is handed on is the one that was trained."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from kit.checks.equivalences import traits, ways
from kit.checks.equivalences.pairs import Change, DoesNotApplyError, LeftOut, Way, WayPair
from kit.checks.equivalences.subject import Subject

# peft refuses an adapter on their `out_proj`, and has default targets for only one of them.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def reload(subject: Subject) -> Iterator[WayPair | LeftOut]:
    model, inputs = subject.model, subject.rows.whole
    forms: dict[str, Change | None] = {} if traits.has_adapter(model) else {"": None}
    if traits.has_adapter(model) or _gets_adapter(subject):
        forms["an adapter "] = _adapter(subject)
    if from_host := subject.device.is_lazy:
        subject.device.report_workaround(
            "A model is brought to the host before it is saved, as the Trainer does: "
            "save_pretrained asks for its weights' memory, which a lazy tensor does not have."
        )
    for what, prepare in forms.items():
        # Of a learned prompt, peft saves the tokens and not the network that made them.
        plain = Way(
            ways.forward if traits.learns_a_prompt(model) else ways.stored, {"inputs": inputs}
        )
        if any(getattr(s, "trainable_token_indices", None) for s in traits.adapters(model)):
            yield LeftOut(f"{what}loaded", "Its trained tokens cannot be taken out of the model.")
        elif traits.has_adapter(model) and not (
            hasattr(model, "unload") or traits.learns_a_prompt(model)
        ):
            yield LeftOut(f"{what}loaded", "This kind of adapter cannot be taken out of the model.")
        elif prepare or _is_as_configured(model):
            options = {} if prepare else _loading_options(model)
            load = partial(ways.reloaded, options=options, from_host=from_host)
            loaded = Way(plain.function, plain.arguments, load)
            promised = not (prepare or traits.is_users_own(model))
            claim = "after `save_pretrained` and `from_pretrained`"
            yield WayPair(
                f"{what}loaded", claim, plain, loaded, prepare, promised, needs_device=True
            )
        else:
            yield LeftOut("loaded", "It has other modules than its configuration makes.")
        live = {"inputs": inputs, "with_trainability": True}
        before, save = Way(ways.stored, live), partial(ways.saved, from_host=from_host)
        claim = "in the live model after `save_pretrained`"
        yield WayPair(
            f"{what}saved", claim, before, Way(ways.stored, live, save), prepare, needs_device=True
        )
        if prepare and _may_convert(model):
            claim += " with `path_initial_model_for_weight_conversion`, which makes a plain LoRA"
            after = Way(ways.stored, live, partial(save, converted=True))
            yield WayPair(f"{what}converted", claim, before, after, prepare)


def merge(subject: Subject) -> Iterator[WayPair | LeftOut]:
    model = subject.model
    if not (traits.has_adapter(model) or _gets_adapter(subject)):
        if traits.adapters(model):
            raise DoesNotApplyError("Its adapter is in no PeftModel, which could merge it.")
        raise DoesNotApplyError("The model has no adapter.")
    if traits.has_adapter(model) and not hasattr(model, "merge_and_unload"):
        raise DoesNotApplyError("This kind of adapter cannot be merged.")
    if any(re.match(r"peft\..*\.(bnb|torchao)$", type(m).__module__) for m in model.modules()):
        raise DoesNotApplyError("Merging into quantized weights rounds them anew by design.")
    arguments, prepare = {"inputs": subject.rows.whole}, _adapter(subject)
    plain = Way(ways.forward, arguments)
    for name, change, calls in (
        ("merged", ways.merged, "`merge_and_unload`"),
        ("unmerged again", ways.unmerged_again, "`merge_adapter` and `unmerge_adapter`"),
    ):
        other = Way(ways.forward, arguments, partial(change))
        yield WayPair(name, f"after {calls}", plain, other, prepare)


def _may_convert(model: Any) -> bool:
    """Return whether its LoRA began as a part of the weights, and so can be converted."""
    if not traits.has_adapter(model):  # the kit's own stands for those too
        return True
    settings, *others = traits.adapters(model)
    start = str(getattr(settings, "init_lora_weights", "")).lower()
    is_special = any(getattr(settings, n, None) for n in ("use_rslora", "target_parameters"))
    return start.startswith(("pissa", "olora", "corda", "lora_ga")) and not (others or is_special)


def _gets_adapter(subject: Subject) -> bool:
    has_linear = traits.has_module(subject.model, "^(Linear|Conv1D)$")
    return subject.gets_adapter and has_linear and find_spec("peft") is not None


def _adapter(subject: Subject) -> Change:
    model = subject.model
    if traits.has_adapter(model):
        return partial(ways.adapted)
    # peft takes these for plain linear layers, and its own then raise.
    odd = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward
        if re.search("Router|Grouped", type(module).__name__)
    ]
    options = {"exclude_modules": odd} if odd else {}
    return partial(ways.adapted, targets=_targets(model), **options)


def _targets(model: Any) -> str | list[str]:
    if getattr(model.config, "model_type", None) not in _MAMBAS:
        return "all-linear"
    linear = (name for name, m in model.named_modules() if isinstance(m, nn.Linear))
    return sorted({name.rpartition(".")[2] for name in linear} - {"out_proj", "lm_head"})


def _loading_options(model: Any) -> dict[str, Any]:
    """Return the options that a saved model leaves to whoever loads it."""
    if traits.is_denoiser(model):
        return {}
    is_eager = all(c._attn_implementation in ("eager", None) for c in traits.configs(model))
    options = {"torch_dtype": torch.float32} | (
        {"attn_implementation": "eager"} if is_eager else {}
    )
    return options | ({"use_kernels": False} if hasattr(model, "set_use_kernels") else {})


def _is_as_configured(model: Any) -> bool:
    """Return whether its configuration rebuilds it.

    A script may have swapped a layer or set its epsilon, which no file of weights can record.
    """
    if not (traits.is_denoiser(model) or traits.is_made_from_config(model)):
        return False
    with torch.device("meta"):
        fresh = (model.from_config if traits.is_denoiser(model) else type(model))(model.config)

    def outline(whole: Any) -> list[Any]:
        kinds = [(name, type(module).__name__) for name, module in whole.named_modules()]
        shapes = [(name, weight.shape) for name, weight in whole.named_parameters()]
        return [kinds, shapes, {*whole.state_dict()}]

    return outline(fresh) == outline(model) and all(
        getattr(own, key, value) == value
        for made, own in zip(fresh.modules(), model.modules(), strict=True)
        for key, value in vars(made).items()
        if isinstance(value, float) and key != "p" and "drop" not in key
    )
