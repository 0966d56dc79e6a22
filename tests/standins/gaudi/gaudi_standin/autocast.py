"""Gaudi's autocast, for the operators that the workloads use. It lowers more than the CPU's."""

import functools

import torch

from gaudi_standin.kernels import map_tensors, operator

_LOWERED = {
    "addmm", "baddbmm", "bmm", "conv1d", "conv2d", "dropout", "linear", "log_softmax", "matmul",
    "mean", "mm", "mul", "scaled_dot_product_attention", "softmax",
}  # fmt: skip
_ONLY_INPUT_LOWERED = {"batch_norm", "group_norm", "layer_norm"}
_IN_FLOAT32 = {
    "cross_entropy_loss", "div", "embedding", "exp", "log", "mse_loss", "nll_loss", "pow",
    "reciprocal", "rsqrt",
}  # fmt: skip

_KEY = "AutocastPrivateUse1"
_KEYS = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
_library = torch.library.Library("aten", "IMPL")
_others = torch.library.Library("_", "IMPL")


def register():
    _others.fallback(torch.library.fallthrough_kernel, _KEY)
    listed = _LOWERED | _ONLY_INPUT_LOWERED | _IN_FLOAT32
    for name in torch._C._dispatch_get_all_op_names():
        base = name.removeprefix("aten::").partition(".")[0]
        if base in listed and not operator(name)._schema.is_mutable:
            _library.impl(name, functools.partial(_cast_and_run, base, name), _KEY)


def _cast_and_run(base, name, /, *args, **kwargs):
    dtype = torch.float32 if base in _IN_FLOAT32 else torch.get_autocast_dtype("hpu")

    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.device.type == "hpu"
        return tensor.to(dtype) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        if base in _ONLY_INPUT_LOWERED:
            return operator(name)(cast(args[0]), *args[1:], **kwargs)
        return operator(name)(*map_tensors(args, cast), **map_tensors(kwargs, cast))
