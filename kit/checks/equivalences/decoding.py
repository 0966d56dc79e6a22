"""`cache`: `generate` against one whole pass. Its tokens are forced, so no tie can lead it off."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kit.checks.equivalences import honest, traits, ways
from kit.checks.equivalences.pairs import DoesNotApplyError, LeftOut, Way, WayPair
from kit.checks.equivalences.rows import MASK, Inputs, taken, without
from kit.checks.equivalences.subject import Subject

TIMED = "past a window's edge"  # the pair whose `generate` is also timed
_STEPS, _PADS = 3, 3
_USUAL_WINDOW = 8
_DECODER = "decoder_input_ids"


def cache(subject: Subject) -> Iterator[WayPair | LeftOut]:
    model, rows = subject.model, subject.rows
    text = _text_of(subject)
    if "use_cache" in rows.whole:
        off, on = (
            Way(ways.forward, {"inputs": text.whole | {"use_cache": u}}) for u in (False, True)
        )
        yield WayPair("use_cache", "when the pass fills a cache", off, on)
    if reason := honest.decodes_otherwise(model):
        yield LeftOut("`generate`", reason)
        return
    late = text.length - _STEPS - 1
    yield replace(text.pair(TIMED, text.before_the_edge, 2 * _STEPS), needs_device=True)
    if text.key == _DECODER or MASK not in rows.token_keys:
        pass
    elif reason := honest.sees_padding(model) or honest.needs_right_padding(model):
        yield LeftOut("left padding", reason)
    else:
        yield text.pair("left padding", late, pads=_PADS)
    if rows.is_by_row:
        yield text.first_row().pair("a single row", late)
    flags = ("_can_compile_fullgraph", "_supports_static_cache")
    needs_its_own = traits.learns_a_prompt(model) or traits.setting(model, "cache_implementation")
    if any(getattr(model, flag, False) for flag in flags) and not needs_its_own:
        yield text.pair("a static cache", text.before_the_edge, 2 * _STEPS, static=True)
    if traits.learns_a_prompt(model):
        yield LeftOut("several tokens after a cache", "That holds its learned prompt too.")
    elif needs_its_own:
        yield LeftOut("several tokens after a cache", "Its cache has no room for them.")
    elif traits.takes_cache(model) and (text.key == _DECODER or not rows.has_media):
        yield text.pair("several tokens after a cache", late, cached=late - 4)
    if traits.model_type(model) == "whisper":
        yield LeftOut("beams", "Its `generate` does not return the logits of every beam.")
    else:
        yield text.pair("beams", late - 1, _STEPS + 1, beams=True)


def speed(subject: Subject) -> float:
    """Return the tokens a second of a greedy `generate` that has run before, over all rows."""
    text, device = _text_of(subject), subject.device
    way = text.pair("", text.before_the_edge, 2 * _STEPS).second
    model = way.model_on(device, subject.model)
    device.synchronize()
    started = time.perf_counter()
    logits = way.run(model, device.prepare_batch)["logits"]
    device.synchronize()
    return len(logits) / (time.perf_counter() - started)


@dataclass
class _Text:
    """A batch whose `key` holds all the tokens that a decoder reads."""

    subject: Subject
    whole: Inputs
    key: str

    @property
    def length(self) -> int:
        return int(self.whole[self.key].shape[1])

    @property
    def before_the_edge(self) -> int:
        """A prompt's length, from which decoding crosses a sliding window's edge."""
        edge = traits.window(self.subject.model) or _USUAL_WINDOW
        start = 0 if self.key == _DECODER else self.subject.rows.text_start
        return min(max(edge - 2, start + 1), self.length - 2 * _STEPS - 1)

    def first_row(self) -> _Text:
        return _Text(self.subject, taken(self.whole, slice(1)), self.key)

    def pair(
        self, name: str, prompt: int, steps: int = _STEPS, *, pads: int = 0, cached: int = 0,
        static: bool = False, beams: bool = False,
    ) -> WayPair:  # fmt: skip
        """Return `generate` and one whole pass as a pair.

        The first row's prompt is `pads` shorter.
        """
        ids, rows = self.whole[self.key], self.subject.rows
        starts = [prompt - pads * (not row) for row in range(len(ids))]
        tokens = torch.stack([row[at : at + steps] for row, at in zip(ids, starts, strict=True)])
        inputs = self._prompt(prompt)
        for key in rows.token_keys if pads else ():
            if key in inputs:
                inputs[key] = inputs[key].clone()
                inputs[key][0] = inputs[key][0].roll(pads, 0)
                inputs[key][0, :pads] = rows.pad if key == "input_ids" else 0
        options: dict[str, Any] = {"pad_token_id": rows.pad, "num_beams": 1 + beams}
        options |= {"decoder_start_token_id": int(ids[0, 0])} if self.key == _DECODER else {}
        options |= {"cache_implementation": "static"} if static else {}
        if traits.setting(self.subject.model, "output_router_logits"):
            options["output_router_logits"] = False  # the routers' loss cannot be made with a cache
        offers = _crossing_beams(tokens, rows.other_tokens(tokens)) if beams else _greedy(tokens)
        arguments = {"inputs": inputs, "steps": offers, "options": options}
        arguments |= {"earlier": self._prompt(cached)} if cached else {}
        first = [at - 1 - self.length for at in starts]
        spans = [(row, at, at + steps) for row, at in enumerate(first)]
        one_pass = Way(ways.forward, {"inputs": self.whole, "spans": spans})
        return WayPair(
            name, "in `generate` from one whole pass", one_pass, Way(ways.decoded, arguments)
        )

    def _prompt(self, length: int) -> Inputs:
        inputs = without(self.whole, "use_cache")
        if self.key == _DECODER:
            ids = inputs[_DECODER][:, :length]
            # The mask tells `generate` how many of them a cache holds already.
            takes_mask = traits.takes(self.subject.model, mask := "decoder_attention_mask")
            takes_mask &= not traits.learns_a_prompt(self.subject.model)  # which peft's would lack
            return inputs | {_DECODER: ids} | ({mask: torch.ones_like(ids)} if takes_mask else {})
        return self.subject.rows.cut(inputs, length)


def _text_of(subject: Subject) -> _Text:
    model, rows = subject.model, subject.rows
    if not (traits.predicts_tokens(model) and model.can_generate()):
        raise DoesNotApplyError("The model does not generate tokens.")
    if reason := honest.sees_later_tokens(model):
        raise DoesNotApplyError(reason)
    if rows.needs_targets or (traits.is_users_own(model) and not traits.takes_cache(model)):
        raise DoesNotApplyError("Its own `forward` is made for training, and not for `generate`.")
    whole = without(rows.whole, "labels")
    key = _DECODER if traits.is_encoder_decoder(model) else "input_ids"
    ids = rows.whole.get(key, rows.whole.get("labels"))
    if ids is None or ids.dim() != 2 or ids.is_floating_point():
        raise DoesNotApplyError("Its decoder reads something else than one row of tokens.")
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Identity) or getattr(head, "out_features", math.inf) <= ids.max():
        raise DoesNotApplyError("Its head was swapped for one that predicts no tokens.")
    # No special token among those that are forced: it might end the row.
    pool = rows.ordinary(ids)
    if key == _DECODER:
        ids = pool[torch.arange(len(ids) * 16) % len(pool)].view(len(ids), 16)
        start = getattr(model.config, "decoder_start_token_id", None)
        ids[:, 0] = traits.setting(model, "bos_token_id", rows.pad) if start is None else start
    else:
        keeps = torch.isin(ids, pool) | (torch.arange(rows.length) < max(rows.text_start, 1))
        ids = ids.where(keeps, rows.other_tokens(ids))
    return _Text(subject, whole | {key: ids}, key)


def _greedy(tokens: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    rows = torch.arange(len(tokens))
    return [(step[:, None], torch.zeros(len(tokens), 1), rows) for step in tokens.T]


def _crossing_beams(own: Tensor, other: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Offer two beams a row that overtake each other at each step, which reorders the cache."""
    count, both = len(own), torch.stack([own, other], 1)
    firsts = torch.arange(count) * 2
    start = both[..., 0].repeat_interleave(2, 0), torch.tensor([[0.0, -1]]).repeat(2 * count, 1)
    offers = [(*start, firsts)]
    for step in range(1, own.shape[1]):
        is_second = (step - 1) % 2
        tokens = both[..., step].roll(is_second, 1).reshape(-1, 1)
        offers.append((tokens, torch.tensor([[-2.0], [0]]).repeat(count, 1), firsts + is_second))
    return offers
