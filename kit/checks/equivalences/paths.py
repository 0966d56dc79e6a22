"""`attention` and `checkpointing`: another path through the code, to the same numbers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from kit.checks.equivalences import honest, traits, ways
from kit.checks.equivalences.masking import PADS, with_positions
from kit.checks.equivalences.pairs import Change, DoesNotApplyError, LeftOut, Way, WayPair
from kit.checks.equivalences.rows import MASK
from kit.checks.equivalences.subject import Subject


def attention(subject: Subject) -> Iterator[WayPair | LeftOut]:
    model, rows = subject.model, subject.rows
    other = _other_attention(model)
    prepare, change = _changes(subject, other)
    batches: dict[str, tuple[Any, Any]] = {"no padding": (rows.whole, ())}
    batches |= {name: (inputs, ()) for name, inputs in rows.short.items()}
    if MASK in rows.token_keys:
        length = rows.length + PADS
        for side in ["right"] if honest.needs_right_padding(model) else ["right", "left"]:
            left = side == "left"
            inputs, start = rows.padded(rows.whole, PADS, left), PADS * left
            # What comes out at the padding itself is nobody's concern.
            spans = [rows.span(row, 0, length, length) for row in range(rows.count)]
            spans[0] = rows.span(0, start, start + rows.length, length)
            batches[f"{side} padding"] = with_positions(subject, inputs) if left else inputs, spans
    for name, (inputs, spans) in batches.items():
        arguments = {"inputs": inputs, "spans": spans, "backward": True}
        first, second = Way(ways.forward, arguments), Way(ways.forward, arguments, change)
        yield WayPair(name, f"with {other} attention", first, second, prepare)


def _changes(subject: Subject, other: str) -> tuple[Change | None, Change]:
    """Return the change for both ways, and that for the second.

    Rebuilding loses what a script has done to its model.
    """
    model, anew = subject.model, partial(ways.rebuilt, attention=other)
    parts = [m for m in traits.bare(model).modules() if traits.is_library_model(m)]
    can_switch = all(getattr(part, "_can_set_attn_implementation", bool)() for part in parts)
    if traits.is_denoiser(model) or (can_switch and not subject.is_as_built):
        return None, partial(ways.switched, attention=other)
    if traits.has_adapter(model):
        raise DoesNotApplyError("With an adapter in it, its attention cannot be switched.")
    if not traits.is_made_from_config(model):
        raise DoesNotApplyError("Its attention can be neither switched nor asked for anew.")
    if subject.is_as_built:
        return None, anew
    return partial(ways.rebuilt, attention=model.config._attn_implementation), anew


def _other_attention(model: Any) -> str:
    bare = traits.bare(model)
    if traits.is_denoiser(model):
        kinds = {type(p).__name__ for p in getattr(bare, "attn_processors", {}).values()}
        if kinds != {"AttnProcessor2_0"} or traits.has_adapter(model):
            raise DoesNotApplyError("Its attention has no eager form.")
        return "eager"
    used = {getattr(config, "_attn_implementation", None) for config in traits.configs(model)}
    if used - {"eager", None}:
        return "eager"
    if not getattr(bare, "_supports_sdpa", False):
        raise DoesNotApplyError("The model has no other attention than the eager one.")
    return "sdpa"


def checkpointing(subject: Subject) -> Iterator[WayPair | LeftOut]:
    bare = traits.bare(subject.model)
    flags = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")
    has_switch = any(hasattr(module, "gradient_checkpointing") for module in bare.modules())
    if not (has_switch and any(getattr(bare, flag, False) for flag in flags)):
        raise DoesNotApplyError("The model has no gradient checkpointing.")
    if any(s.peft_type == "PREFIX_TUNING" for s in traits.adapters(subject.model)):
        raise DoesNotApplyError("Its learned prefix is a cache, which checkpointing turns off.")
    forms: dict[str, dict[str, Any]] = {"as by default": {}}
    if function := subject.device.checkpoint_function():
        forms = {"the device's own": {"function": function}}
    elif not traits.is_denoiser(bare):
        forms = {
            "not reentrant": {"options": {"use_reentrant": False}},
            "reentrant": {"options": {"use_reentrant": True}},
        }
    if "inputs_embeds" in subject.rows.labelled and "reentrant" in forms:
        del forms["reentrant"]
        yield LeftOut("reentrant", "It needs an input that has a gradient.")
    arguments = {"inputs": subject.rows.labelled}
    plain = Way(ways.trained, arguments)
    for name, form in forms.items():
        other = Way(ways.trained, arguments, partial(ways.checkpointed, **form))
        pair = WayPair(
            name, "with gradient checkpointing", plain, other, promised=name != "reentrant"
        )
        # Reentrant checkpointing cannot have a tensor that several layers share.
        limits = "through the graph a second time|again and again"
        yield replace(pair, may_raise=limits, needs_device=True)
