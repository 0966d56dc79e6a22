"""Single calls under the operator recorder, and kernels that are wrong in many ways."""

import os
from contextlib import nullcontext

import torch
import torch.nn.functional as F

from kit.selftest import kernels
from kit.selftest.kernels import KernelChange, PlantedKernel, in_float32
from kit.watcher.operators.surveying import Surveyor

aten = torch.ops.aten
BF16 = torch.bfloat16
FAULT_VARIABLE = "KIT_TEST_KERNEL"


def surveyed(device, work, change=None, reproduce=False, sampler=None):
    torch.manual_seed(0)
    surveyor = Surveyor(device, sampler)
    with PlantedKernel(change) if change else nullcontext():
        with surveyor.watching(1, lambda module: type(module).__name__):
            work()
        return surveyor.finish(reproduce)


def values(*shape, dtype=BF16):
    return torch.randn(*shape).to(dtype)


def wrong(op, kernel):
    return KernelChange("", op, kernel, any_type=True)


def _one_wild(result, _dtype):
    result.flatten()[result.numel() // 3] *= 1.2
    return result


def _scribbles(op, inputs):
    result = op(inputs)
    inputs.mul_(2)
    return result


def _ignores_offset(op, inputs):
    return op(inputs.as_strided(inputs.shape, inputs.stride(), 0))


def _ignores_strides(op, inputs):
    if inputs.dim() > 1 and inputs.mT.is_contiguous():
        inputs = inputs.mT.reshape(inputs.shape)
    return op(inputs)


def _writes_between(op, target, factor):
    if target.stride(-1) == 2:
        target.as_strided((2 * target.numel() - 1,), (1,))[1::2] = 0
    return op(target, factor)


def _attention():
    query, key, value = (values(2, 2, 16, 8).requires_grad_() for _ in range(3))
    mask = torch.rand(2, 1, 16, 16) > 0.3
    F.scaled_dot_product_attention(query, key, value, mask).sum().backward()


def _adam():
    weight = torch.nn.Parameter(torch.randn(8, 8))
    weight.grad = torch.randn(8, 8)
    torch.optim.Adam([weight], foreach=False).step()


def _batch_norm():
    torch.nn.BatchNorm1d(4)(torch.randn(8, 4))


def _other_momentum(op, *args):
    return op(*args[:6], args[6] * 0.9, args[7])


def _product(length=64):
    return lambda: values(32, length) @ values(length, 32)


def _silu():
    return F.silu(values(64, 64))


# By name: the work, the kernel, and the place that must fail.
KERNELS = {
    "scale": (_silu, kernels.scaled(0.01, "bf16", aten.silu.default), "aten.silu (bfloat16)"),
    "truncation": (
        _product(), wrong(aten.mm.default, in_float32(kernels._truncated)), "aten.mm (bfloat16)",
    ),
    "accumulator": (
        _product(256), wrong(aten.mm.default, kernels._short_accumulator), "aten.mm (bfloat16)",
    ),
    "wild element": (
        lambda: values(512, 512).exp(), wrong(aten.exp.default, in_float32(_one_wild)),
        "aten.exp (bfloat16)",
    ),
    "cast": (
        lambda: torch.randn(64).to(BF16),
        wrong(aten._to_copy.default, lambda op, t, **k: op(kernels._truncated(t, BF16), **k)),
        "aten._to_copy (bfloat16)",
    ),
    "integers": (
        lambda: torch.arange(9).cumsum(0),
        wrong(aten.cumsum.default, lambda op, t, d: op(t, d) - t),
        "aten.cumsum (int64)",
    ),
    "shorter type": (
        lambda: torch.randn(64).tanh(), wrong(aten.tanh.default, lambda op, t: op(t).to(BF16)),
        "aten.tanh (bfloat16)",
    ),
    "changed input": (_silu, wrong(aten.silu.default, _scribbles), "aten.silu (bfloat16, self)"),
    "offset": (
        _silu, wrong(aten.silu.default, _ignores_offset), "aten.silu (bfloat16, other layouts)",
    ),
    "transposed": (
        _silu, wrong(aten.silu.default, _ignores_strides), "aten.silu (bfloat16, other layouts)",
    ),
    "real strides": (
        lambda: F.silu(values(8, 16).T), wrong(aten.silu.default, _ignores_strides),
        "aten.silu (bfloat16)",
    ),
    "between elements": (
        lambda: values(8, 8).mul_(3), wrong(aten.mul_.Tensor, _writes_between),
        "aten.mul_ (bfloat16, self, other layouts)",
    ),
    "frozen Adam": (_adam, kernels.STRIDED_FAULT, "aten.addcdiv_ (float32, self, other layouts)"),
    "statistics": (
        _batch_norm, wrong(aten.native_batch_norm.default, _other_momentum),
        "aten.native_batch_norm (float32, running_mean)",
    ),
    "mask": (
        _attention,
        wrong(
            aten._scaled_dot_product_flash_attention_for_cpu.default,
            lambda op, *args, attn_mask: op(*args),
        ),
        "aten._scaled_dot_product_flash_attention_for_cpu (bfloat16, result 0)",
    ),
    "draws": (
        lambda: torch.empty(128, 128).bernoulli_(0.9),
        wrong(aten.bernoulli_.float, lambda op, t, p: op(t, p - 0.1)),
        "aten.bernoulli_ (float32, self)",
    ),
}  # fmt: skip

# In a reproducer's process, this module is the back end.
if name := os.environ.get(FAULT_VARIABLE):
    PlantedKernel(KERNELS[name][1]).__enter__()
