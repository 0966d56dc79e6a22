"""A limit follows from how far rounding can move that tensor, and from nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kit.replay.choices import Noting
from kit.replay.limits import LIMITS, Gradients, Values, noise_level
from tests.stack.script_support import check, train, watch, wrong


class Scaled(torch.autograd.Function):
    """Wrong in every type but float64, as a fault that the CPU shares with the device."""

    @staticmethod
    def forward(context, inputs, forward, backward):
        is_true = inputs.dtype is torch.float64
        context.factor = 1 if is_true else backward
        return inputs * (1 if is_true else forward)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None, None


class Off(nn.Module):
    def __init__(self, forward=1.0, backward=1.0):
        super().__init__()
        self.factors = forward, backward

    def forward(self, inputs):
        return Scaled.apply(inputs, *self.factors)


def images(*layers, bf16=False, offset=0.0):
    def loop():
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 16, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(4):
            with torch.autocast("cpu", enabled=bf16):
                logits = model(torch.randn(6, 8, 4, 4) + offset)
                F.cross_entropy(logits, torch.randint(3, (6,))).backward()
            optimizer.step()
            optimizer.zero_grad()

    return loop


def mix(**options):
    return nn.Conv2d(8, 8, 1, bias=False, **options)


def norm():
    return nn.BatchNorm2d(8)


CANCELLING = {
    "a mean after a norm": lambda: [norm(), mix(), norm()],
    "a scale that the next norm undoes": lambda: [mix(), norm(), nn.ReLU(), mix(groups=8), norm()],
    "a bias that the next norm removes": lambda: [nn.Conv2d(8, 8, 1), nn.GroupNorm(8, 8)],
}


@pytest.mark.parametrize("layers", CANCELLING.values(), ids=CANCELLING)
def test_terms_that_cancel_are_no_fault_and_hide_none(cpu, layers):
    torch.manual_seed(0)
    assert not wrong(watch(images(*layers()), cpu, checked_steps=2))
    faulty = images(*layers(), Off(backward=1.001))
    assert wrong(watch(faulty, cpu, checked_steps=2)) == {"gradients": "failed"}


def test_inputs_far_from_zero_are_no_fault(cpu):
    torch.manual_seed(0)
    assert not wrong(watch(images(mix(), norm(), nn.Tanh(), offset=1e4), cpu, checked_steps=2))


def test_a_norm_over_groups_of_one_value_is_no_fault(cpu):
    class Residual(nn.Sequential):
        def forward(self, inputs):
            return inputs + super().forward(inputs[..., None])[..., 0]

    def model():
        nn.init.normal_((norm := nn.GroupNorm(8, 8)).bias, std=1e-6)
        return nn.Sequential(nn.Linear(6, 8), Residual(norm, nn.ReLU()))

    loop = train(model, optimizer=lambda weights: torch.optim.SGD(weights, 1e-3))
    assert "failed" not in wrong(watch(loop, cpu, checked_steps=1)).values()


def sure(logits, labels):
    return F.cross_entropy(logits + 13 * F.one_hot(labels, 3), labels)


def sure_of_each(logits, labels):
    truths = F.one_hot(labels, 3).float()
    return F.binary_cross_entropy_with_logits(logits + 12 * (2 * truths - 1), truths)


def far_down_gelu(logits, _labels):
    return F.gelu(logits - 5).sum()


@pytest.mark.parametrize("loss", [sure, sure_of_each, far_down_gelu])
def test_what_cancels_inside_a_kernel_is_no_fault(cpu, loss):
    loop = train(loss=lambda model, inputs, labels: loss(model(inputs), labels))
    assert not wrong(watch(loop, cpu, checked_steps=2))


def test_an_output_below_float32s_range_may_be_zero():
    truths = Values({"density": torch.tensor([1e-50], dtype=torch.float64)}, LIMITS["float32"])
    flushed, wrong_size = {"density": torch.zeros(1)}, {"density": torch.tensor([1e-30])}
    assert truths.compare(flushed, flushed, truths.truths)[0].share < 1
    assert truths.compare(wrong_size, flushed, truths.truths)[0].share > 1


def deep(*inserted):
    torch.manual_seed(0)
    blocks = [nn.Sequential(mix(), norm(), nn.SiLU()) for _ in range(30)]
    return images(*blocks[:15], *inserted, *blocks[15:], bf16=True)


def test_many_norms_in_bf16_do_not_drown_the_gradients(cpu):
    outcome = watch(deep(), cpu, checked_steps=1)
    assert not wrong(outcome)
    assert not any(error.blind for error in outcome.parity.gradients)


def test_a_norm_that_the_reference_restarts_from_hides_no_fault(cpu):
    outputs = check(watch(deep(Off(forward=1.1)), cpu, checked_steps=1), "outputs")
    assert [finding.where for finding in outputs.findings] == ["16.1 (norm's input)"]
    assert wrong(watch(deep(Off(backward=1.3)), cpu, checked_steps=1)) == {"gradients": "failed"}


def test_a_layer_norm_may_add_up_many_rows_in_bf16_as_the_cpus_does(cpu):
    def loss(model, _inputs, _labels):
        with torch.autocast("cpu"):
            return F.mse_loss(model(rows := torch.randn(4096, 6))[:, :6], rows + 1)

    def model(*inserted):
        return lambda: nn.Sequential(nn.Linear(6, 16), *inserted, nn.LayerNorm(16))

    outcome = watch(train(model(), loss), cpu, checked_steps=1)
    assert not wrong(outcome) and max(error.error for error in outcome.parity.gradients) > 0.3
    assert any("1.bias" in text and "16 bits" in text for text in outcome.warnings)
    faulty = watch(train(model(Off(backward=1.5)), loss), cpu, checked_steps=1)
    assert wrong(faulty) == {"gradients": "failed"}


def test_a_cpu_that_is_exact_by_luck_convicts_no_device():
    truths = Values({"loss": torch.tensor(1e-9)}, LIMITS["float32"])
    noise, rounding = {"loss": 0.0}, {"loss": 1e-7}
    level = noise_level([(0.0, 1e-7), (2e-7, 1e-7), (3e-6, 1e-6)], truths.limits)
    assert truths.errors({"loss": 3e-7}, noise, rounding, level)[0].share < 1
    assert truths.errors({"loss": 1e-5}, noise, rounding, level)[0].share > 1


def test_a_simulation_that_rounds_too_much_widens_no_limit():
    truths = Values({"logits": torch.ones(1)}, LIMITS["bf16"])
    noise, rounding = {"logits": 0.005}, {"logits": 0.5}
    level = noise_level([(0.005, 0.5)], truths.limits)
    (simulated,), (plain,) = (truths.errors(noise, noise, r, level) for r in (rounding, {}))
    assert simulated.limit == pytest.approx(plain.limit)


def test_a_tensor_that_only_the_simulation_drowns_keeps_its_limit():
    truths = Gradients({"time": torch.ones(1)}, LIMITS["bf16"])
    assert truths.errors({"time": 0.5}, {"time": 0.003}, {"time": 0.8}, level=0.5)[0].share > 1


class MixesRows(nn.Module):
    """Adds a large offset and, in 16 bits, a share of the next row."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, inputs):
        return (
            inputs + 12 + inputs.detach().roll(1, 0) * self.share * (inputs.dtype is torch.bfloat16)
        )


def test_an_offset_that_a_norm_removes_hides_no_fault(cpu):
    torch.manual_seed(0)
    assert not wrong(watch(images(mix(), MixesRows(0), norm(), bf16=True), cpu, checked_steps=1))
    faulty = watch(images(mix(), MixesRows(0.3), norm(), bf16=True), cpu, checked_steps=1)
    assert wrong(faulty) == {"outputs": "failed"}


class Gated(nn.Module):
    """Nothing but a comparison reads what `change` gives."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, inputs):
        return inputs * (self.change(inputs.detach()) > 0)


GATES = {
    "shifted": (lambda x: x + 0.3 * (x.dtype is torch.float32), "failed"),
    "not finite": (lambda x: x * (torch.nan if x.dtype is torch.float32 else 1), "failed"),
    "cancelling": (lambda x: x + 1e5 - 1e5, None),
}


@pytest.mark.parametrize(("change", "status"), GATES.values(), ids=GATES)
def test_a_choice_is_followed_only_as_far_as_rounding_moves_its_input(cpu, change, status):
    torch.manual_seed(0)
    outcome = watch(images(mix(), Gated(change)), cpu, checked_steps=1)
    assert wrong(outcome).get("outputs") == status


@pytest.mark.parametrize("trains", [True, False])
def test_a_large_norm_is_copied_only_if_it_trains(trains):
    inputs = torch.ones(2, 8, 2**17, dtype=torch.bfloat16, requires_grad=trains)
    with Noting() as noting:
        F.group_norm(inputs, 2)
    assert sum(map(torch.numel, noting.seen.choices.values())) == trains * inputs.numel()
