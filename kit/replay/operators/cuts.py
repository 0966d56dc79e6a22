"""The axes along which a call can be cut, so that a part of it is a call of the same operator.

A product's rows and columns can, and the terms of its sums cannot.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from kit.replay.operators import calls
from kit.replay.operators.kinds import OpKind, is_attention, kind_of_operator, plain_name

Arguments = dict[str, Any]
WHOLE = "."
_POINTWISE = r"""_to_copy|copy|clone|zero|fill|where|masked_fill|neg|abs|sign|floor|ceil|trunc|relu
    |threshold(_backward)?|hardtanh(_backward)?|clamp(_min|_max)?|(max|min)imum|nan_to_num
    |(zeros|ones|full|rand|randn)_like|bernoulli|native_dropout|normal|uniform"""
_ALONG = r"""_(log_|safe_)?softmax(_backward_data)?|sum|mean|cumsum|cat|a?(max|min)|arg(max|min)
    |var(_mean)?|std|logsumexp|linalg_vector_norm|sort|topk|glu(_backward)?"""
_PLANES = r"_?(adaptive_)?(max|avg)_pool2d.*|upsample_(nearest|bilinear)2d"
_RESULTS = ("result", "result 0", "result 1", "result 2")


@dataclass
class Cut:
    """A letter for each axis of the arguments and results, as in einsum, counted from the right.

    Only the results that it names are judged. An axis of length 1 is broadcast, and one that is a
    multiple of its letter's length comes in groups. A capital letter is never cut.
    """

    axes: dict[str, str]
    lengths: dict[str, int]
    settings: Callable[[dict[str, int]], Arguments] = field(default=lambda counts: {})
    linear: str = ""  # the letters along which a sum of arguments gives the sum of results
    separate: str = ""  # those along which the order can be changed at little cost


def cuts_of(op: Any, arguments: Arguments) -> list[Cut]:
    """Return the cuts that together cover a call's results, or none if it has no parts."""
    name = plain_name(op)
    given = {key: arguments.get(key, usual) for key, usual in calls.parameters(op).items()}
    if (
        op.namespace != "aten"
        or name.startswith("_amp")
        or any(a.is_out for a in op._schema.arguments)
    ):
        return []
    if is_attention(op):
        found = _attention(given)
    elif kind_of_operator(op) is OpKind.ELEMENTWISE or _matches(_POINTWISE, name):
        found = _pointwise(given)
    else:
        rules = (rule for pattern, rule in _RULES.items() if _matches(pattern, name))
        found = next(rules, lambda _: iter(()))(given)
    return list(found)


def _matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, name, re.VERBOSE))


def _tensors(given: Arguments) -> dict[str, Tensor]:
    return dict(calls.named(given, Tensor))


def _lengths(letters: str, shape: Any) -> dict[str, int]:
    return {letter: n for letter, n in zip(letters, shape, strict=True) if letter != WHOLE}


def _pointwise(given: Arguments) -> Iterator[Cut]:
    tensors = _tensors(given)
    shape = torch.broadcast_shapes(*(t.shape for t in tensors.values() if t.numel()))
    letters = ascii_lowercase[: len(shape)]
    yield Cut(dict.fromkeys([*tensors, *_RESULTS, "result[0]"], letters), _lengths(letters, shape))


def _along(given: Arguments) -> Iterator[Cut]:
    tensors, asked = _tensors(given), given.get("dim")
    shape = max((tensor.shape for tensor in tensors.values()), key=len)
    if shape and asked not in (None, []) and all(t.dim() == len(shape) for t in tensors.values()):
        along = {axis % len(shape) for axis in ([asked] if isinstance(asked, int) else asked)}
        letters = "".join(WHOLE if n in along else ascii_lowercase[n] for n in range(len(shape)))
        left = letters if given.get("keepdim", True) else letters.replace(WHOLE, "")
        axes = dict.fromkeys(tensors, letters)
        yield Cut(dict.fromkeys(_RESULTS, left) | axes, _lengths(letters, shape))


def _product(given: Arguments) -> Iterator[Cut]:
    *added, left, right = _tensors(given)
    batch = "b" * (given[left].dim() - 2)
    axes = dict.fromkeys([*added, "result"], f"{batch}mn") | {left: "bm.", right: "b.n"}
    lengths = _lengths(f"{batch}mn", [*given[left].shape[:-1], given[right].shape[-1]])
    yield Cut(axes, lengths, linear="mn")


def _convolution(given: Arguments) -> Iterator[Cut]:
    inputs, weight, groups = given["input"], given["weight"], given["groups"]
    rest = WHOLE * (weight.dim() - 2)

    def cut(result: str, free: str) -> Cut:
        # With groups, a channel is only of use with the others of its group.
        b, i, o = (letter if letter in free else WHOLE for letter in "bio")
        kernel = (i + o if given["transposed"] else o + i) if groups == 1 else "g."
        i, o = (i, o) if groups == 1 else "gg"
        outputs = weight.shape[1] * groups if given["transposed"] else len(weight)
        axes = {"input": b + i + rest, "weight": kernel + rest, "grad_output": b + o + rest}
        like = {"result": "grad_output", "result 0": "input", "result 1": "weight"}
        axes |= {"bias": o, result: axes[like[result]] if result in like else o}
        sides = {"b": len(inputs), "i": inputs.shape[1], "o": outputs, "g": groups}
        lengths = {letter: sides[letter] for letter in b + i + o if letter != WHOLE}

        def settings(counts: dict[str, int]) -> Arguments:
            changed: Arguments = {"groups": counts.get("g", 1)}
            if "output_mask" in given:
                share = counts.get(o, 1) / lengths.get(o, 1)
                changed["bias_sizes"] = given["bias_sizes"] and [round(outputs * share)]
                changed["output_mask"] = [result == name for name in _RESULTS[1:]]
            return changed

        return Cut(axes, lengths, settings, free if groups == 1 and len(free) == 2 else "")

    if "output_mask" not in given:
        yield cut("result", "bo")
        return
    for result, free, is_asked in zip(
        _RESULTS[1:], ("bi", "io", "io"), given["output_mask"], strict=True
    ):
        if is_asked:
            found = cut(result, free)
            found.linear *= result != "result 2"
            yield found


def _attention(given: Arguments) -> Iterator[Cut]:
    key = given["key"]
    if key.dim() != 4:
        return
    heads = ("query", "key", "value", "out", "grad_out", "grad_out_", "attn_mask", "attn_bias")
    is_backward = "out" in given
    axes = dict.fromkeys([*heads, *_RESULTS[1 : 4 if is_backward else 2]], "bh..")
    if is_backward:
        axes["logsumexp"] = "bh".ljust(given["logsumexp"].dim(), WHOLE)
    # The reference makes each head's scores, and keeps several such tensors.
    queries = given["query"].shape[1] // key.shape[1] * given["query"].shape[2]
    lengths = {"b": len(key), "h": key.shape[1], "Q": queries, "K": key.shape[2] // 4 + 1}
    asked = given.get("grad_input_mask")
    settings = {"grad_input_mask": [*asked[:3], False]} if asked else {}
    yield Cut(axes | {"scores": "bhQK"}, lengths, lambda _: settings, separate="bh")


def _layer_norm(given: Arguments) -> Iterator[Cut]:
    shape, last = given["input"].shape, len(given["normalized_shape"])
    rows = ascii_lowercase[: len(shape) - last] + WHOLE * last
    asked = given.get("output_mask")
    by_row = ("input", "grad_out", "mean", "rstd", *_RESULTS[1 : 2 if asked else 4])
    if not asked or asked[0]:
        only_first = {"output_mask": [True] + [False] * (len(asked) - 1)} if asked else {}
        yield Cut(dict.fromkeys(by_row, rows), _lengths(rows, shape), lambda _: only_first)
    if asked and any(asked[1:]) and last == 1:  # it is given the statistics of the whole rows
        by_column = ("input", "grad_out", "weight", "bias", "result 1", "result 2")
        yield Cut(
            dict.fromkeys(by_column, "c"),
            {"c": shape[-1]},
            lambda counts: {"normalized_shape": [counts["c"]], "output_mask": [False, *asked[1:]]},
        )


def _batch_norm(given: Arguments) -> Iterator[Cut]:
    shape = given["input"].shape
    channels = "c".ljust(len(shape) - 1, WHOLE)
    axes = {name: "c" for name, t in _tensors(given).items() if t.shape == shape[1:2]}
    axes |= dict.fromkeys(["input", "grad_out", "grad_output", "result 0"], channels)
    yield Cut(axes | {"result 1": "c", "result 2": "c"}, {"c": shape[1]})


def _planes(given: Arguments) -> Iterator[Cut]:
    if (inputs := given["self"]).dim() == 4:
        axes = dict.fromkeys([*_tensors(given), *_RESULTS], "bc..")
        yield Cut(axes, _lengths("bc..", inputs.shape))


def _embedding(given: Arguments) -> Iterator[Cut]:
    name = "weight" if "weight" in given else "grad_output"
    rows = given.get("num_weights", given["indices"].numel())
    yield Cut({name: "d", "result": "Rd"}, {"R": rows, "d": given[name].shape[-1]})


def _likelihoods_gradient(given: Arguments) -> Iterator[Cut]:
    if given["self"].dim() == 2:
        axes = {"self": "n.", "result": "n.", "target": "n", "grad_output": "n"}
        yield Cut(axes, {"n": len(given["self"])})


_RULES: dict[str, Callable[[Arguments], Iterator[Cut]]] = {
    _ALONG: _along,
    r"mm|bmm|addmm|baddbmm": _product,
    r"_?convolution(_backward)?(_overrideable)?": _convolution,
    r"(native_layer|_fused_rms)_norm(_backward)?": _layer_norm,
    r"(_?native|cudnn)_batch_norm(_legit|_backward)?": _batch_norm,
    _PLANES: _planes,
    r"embedding(_dense_backward)?": _embedding,
    r"nll_loss_backward": _likelihoods_gradient,
}
