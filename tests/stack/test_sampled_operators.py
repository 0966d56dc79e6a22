"""Large calls are judged on samples, and projections find what a sample would miss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kit.checks.replay.operators import judge_survey
from kit.replay.operators.sampler import Sampler
from kit.selftest import kernels
from tests.stack.operator_support import BF16, aten, surveyed, values, wrong

FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def sampled(device, work, change=None, size=1 << 12):
    return surveyed(device, work, change, sampler=Sampler(0, size))


def both_ways(layer, *shape, dtype=torch.float32, form=torch.contiguous_format):
    def work():
        inputs = torch.randn(*shape).to(dtype, memory_format=form).requires_grad_()
        result = layer().to(dtype)(inputs)
        result.backward(torch.randn_like(result))

    return work


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(
            x, x[:, ::2], x[:, 1::2], is_causal=True, enable_gqa=True
        )


LAYERS = {
    "linear": (lambda: nn.Linear(96, 200), 3, 70, 96),
    "convolution": (lambda: nn.Conv2d(12, 20, 3), 6, 12, 14, 14),
    "grouped": (lambda: nn.Conv2d(12, 24, 3, groups=6), 6, 12, 14, 14),
    "transposed": (lambda: nn.ConvTranspose2d(12, 20, 2, 2), 6, 12, 10, 10),
    "layer norm": (lambda: nn.LayerNorm(96), 3, 70, 96),
    "batch norm": (lambda: nn.BatchNorm2d(24), 6, 24, 9, 9),
    "softmax": (lambda: nn.Softmax(1), 30, 20, 40),
    "pool": (lambda: nn.MaxPool2d(2), 6, 24, 10, 10),
    "dropout": (lambda: nn.Sequential(nn.GELU(), nn.Dropout()), 90, 200),
    "attention": (Attention, 3, 8, 40, 16),
}


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_right_layer_passes_on_samples(cpu, name, dtype):
    survey = sampled(cpu, both_ways(*LAYERS[name], dtype=dtype))
    assert judge_survey(survey) and survey.sampled >= 2 and not survey.not_compared


def test_a_sample_keeps_channels_last(cpu):
    assert judge_survey(sampled(cpu, both_ways(*LAYERS["batch norm"], form=torch.channels_last)))


def spoiling(op, place, number=None):
    """A kernel that loses one place of a result, and only at the whole call's shapes."""

    def kernel(real, *args, **kwargs):
        returned = real(*args, **kwargs)
        result = returned if number is None else returned[number]
        if result is not None and result.numel() > 2000:
            result[place] = 0
        return returned

    return wrong(op, kernel)


def product():
    return values(700, 256) @ values(256, 900)


LOST = {
    "a tile": (product, spoiling(aten.mm.default, (slice(320, 336), slice(400, 416)))),
    "of a convolution": (
        both_ways(*LAYERS["convolution"]), spoiling(aten.convolution.default, (2, 11, 5)),
    ),
    "of its input's gradient": (
        both_ways(*LAYERS["convolution"]),
        spoiling(aten.convolution_backward.default, (3, 7, 5), 0),
    ),
    "of its weight's gradient": (
        both_ways(*LAYERS["convolution"]), spoiling(aten.convolution_backward.default, (9, 7), 1),
    ),
    "of attention": (both_ways(*LAYERS["attention"]), spoiling(FLASH, (1, 5, 17), 0)),
    "of its keys' gradient": (
        both_ways(*LAYERS["attention"]), spoiling(FLASH_BACKWARD, (1, 2, 17), 1),
    ),
    "the last element": (
        lambda: F.silu(values(300, 300) + 9), spoiling(aten.silu.default, (-1, -1)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LOST)
def test_one_lost_place_of_a_large_result_is_found(cpu, name):
    work, change = LOST[name]
    (fault, *_) = sampled(cpu, work, change).faults.values()
    assert fault.operator == change.operator and "unrepeatable" not in fault.evidence


def test_a_product_that_is_a_thousandth_too_large_fails_with_its_whole_shapes(cpu):
    survey = sampled(cpu, product, kernels.scaled(0.001, "bf16", aten.mm.default), size=1 << 16)
    assert "[700, 256] [256, 900]" in judge_survey(survey).detail and survey.faults


def test_only_a_few_of_equal_calls_are_judged_and_the_verdict_says_so(cpu):
    inputs = values(8, 8)
    survey = sampled(cpu, lambda: [inputs.exp() for _ in range(70)] + [inputs[:3].exp()])
    assert survey.rows["aten.exp", "bfloat16", "forward"].calls == 4 + 1
    assert "66 further calls" in judge_survey(survey).detail


def test_a_call_on_lists_is_sampled_and_made_whole(cpu):
    tensors = [torch.ones(200, n) for n in (50, 60, 70, 80, 90)]
    assert judge_survey(sampled(cpu, lambda: torch._foreach_mul_(tensors, 3)))
    assert all(tensor.eq(3).all() for tensor in tensors)
    change = wrong(aten._foreach_mul_.Scalar, lambda op, given, by: op(given, by * 1.001))
    assert sampled(cpu, lambda: torch._foreach_mul_(tensors, 3), change).faults
