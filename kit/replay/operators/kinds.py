"""What kind of arithmetic an operator does, which decides how it is judged."""

from __future__ import annotations

import enum
import re
from functools import cache
from typing import Any

import torch

from kit.replay.operators.calls import Call


class OpKind(enum.Enum):
    VIEW = "view"
    UNSET = "allocation"  # its values are whatever the memory held
    EXACT = "exact"  # moves, selections and casts
    ELEMENTWISE = "elementwise"
    SUM = "sum"  # and products of matrices, which are sums
    SCATTER = "scattered sum"  # which every back end adds up in the result's own memory
    COMPOUND = "compound"  # a formula of several steps, and any operator that is not known here
    RANDOM = "random"


_MAX = 2  # a bag's mode
_PATTERNS = {
    OpKind.UNSET: r"(new_)?empty.*|resize(_as)?|set",
    OpKind.EXACT: r"""
        _to_copy|copy|_copy_from.*|clone|lift_fresh|_local_scalar_dense|_unsafe_view|unsafe_split.*
        |(new_)?(zeros|ones|full)(_like)?|zero|fill|eye|scalar_tensor|cat|stack|repeat|flip|roll
        |tri[lu]|(constant|reflection|replication)_pad(_nd|\dd)|pixel_(un)?shuffle|im2col
        |embedding|gather|take|put|(_unsafe_)?index(_select|_copy|_fill|_put|_put_impl)?|where
        |masked_(fill|select|scatter)|(slice|select|diagonal)_(backward|scatter)|scatter
        |neg|abs|sign|floor|ceil|trunc|relu|threshold(_backward)?|hardtanh(_backward)?
        |clamp(_min|_max)?|a?(max|min)(imum)?|sort|topk|kthvalue|nan_to_num|nextafter
        |(adaptive_)?max_pool\dd(_with_indices)?|_?upsample_nearest(_exact)?\dd""",
    OpKind.ELEMENTWISE: r"""
        rsub|floor_divide|(gelu|silu|mish|elu|celu|softplus|leaky_relu|hardswish|hardsigmoid)
        (_backward)?|log_sigmoid_(forward|backward)|_prelu_kernel|native_dropout_backward
        |_fused_(adamw?|sgd|adagrad)|_amp_foreach_non_finite_check_and_unscale""",
    # Tagged as pointwise, and made of several steps.
    OpKind.COMPOUND: r"logit|mvlgamma|igammac?|special_.*_polynomial_.*",
    OpKind.SUM: r"""
        (add|badd|addb)?b?mm|(add)?mv|dot|matmul|linear|_?convolution(_backward)?(_overrideable)?
        |conv\dd|sum|mean|cumsum|_grouped_mm""",
    OpKind.SCATTER: r"""
        embedding_dense_backward|index_add|scatter_add|col2im|unfold_backward|bincount
        |_embedding_bag(_dense)?_backward
        |(adaptive_)?max_pool\dd(_with_indices)?_backward|_?upsample_.*_backward
        |_?(adaptive_)?avg_pool\dd_backward|(reflection|replication)_pad\dd_backward""",
}


@cache
def plain_name(op: Any) -> str:
    """Return the name that an operator shares with its forms in place and on lists."""
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach_").removesuffix("_")


def is_attention(op: Any) -> bool:
    return plain_name(op).startswith("_scaled_dot_product_") and op.namespace == "aten"


def kind_of(call: Call) -> OpKind:
    kind = kind_of_operator(call.op)
    if kind is OpKind.EXACT and (call.argument("accumulate") or call.argument("reduce")):
        return OpKind.COMPOUND if call.argument("reduce") == "multiply" else OpKind.SCATTER
    name = plain_name(call.op)
    if name in ("scatter_reduce", "index_reduce") and call.argument("reduce") in ("sum", "mean"):
        return OpKind.SCATTER
    if name in ("_embedding_bag", "_embedding_bag_forward_only") and call.argument("mode") != _MAX:
        return OpKind.SCATTER
    return kind


@cache
def kind_of_operator(op: Any) -> OpKind:
    name = plain_name(op)
    if torch.Tag.nondeterministic_seeded in op.tags and not is_attention(op):
        return OpKind.RANDOM
    if op.namespace != "aten":
        return OpKind.COMPOUND
    for kind, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, name, re.VERBOSE):
            return kind
    if op.is_view or {torch.Tag.view_copy, torch.Tag.inplace_view} & set(op.tags):
        return OpKind.VIEW
    forms = getattr(torch.ops.aten, name, op.overloadpacket)
    tagged = any(torch.Tag.pointwise in getattr(forms, form).tags for form in forms.overloads())
    return OpKind.ELEMENTWISE if tagged else OpKind.COMPOUND
