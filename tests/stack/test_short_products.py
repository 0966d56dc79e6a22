"""TF32, a TPU's default precision and a stated coarseness, on a CPU that imitates the hardware."""

import numpy
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kit.devices import Coarseness, tpu
from kit.replay.imitation import Shortcuts
from kit.watcher.operators import reproducing
from tests.stack.script_support import check, watch, wrong

aten = torch.ops.aten
MATMULS = {aten.mm.default: (0, 1), aten.addmm.default: (1, 2), aten.bmm.default: (0, 1)}
CONVOLUTIONS = {aten.convolution.default: (0, 1), aten.convolution_backward.default: (0, 1, 2)}


class Hardware(TorchDispatchMode):
    """Keeps `bits` of each factor's fraction, and scales the products of matrices."""

    def __init__(self, operators, bits, rounding=numpy.rint, scale=1.0):
        super().__init__()
        self.operators, self.bits, self.rounding, self.scale = operators, bits, rounding, scale

    def short(self, tensor):
        fraction, exponent = numpy.frexp(tensor.detach().numpy())
        whole = self.rounding(numpy.ldexp(fraction, self.bits + 1))
        return torch.from_numpy(numpy.ldexp(whole, exponent - self.bits - 1))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        places = self.operators.get(func, ())
        if not places or args[0].dtype is not torch.float32:
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            args = [self.short(value) if n in places else value for n, value in enumerate(args)]
            result = func(*args, **(kwargs or {}))
            return result * self.scale if func in MATMULS else result


@pytest.fixture(autouse=True)
def _no_reproducers(monkeypatch):
    monkeypatch.setattr(reproducing, "_MOST", 0)  # each takes a process, which has no such hardware


def network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.Tanh(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 10),
    )  # fmt: skip


def watched(device, hardware, make=network):
    def loop():
        model = make()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            rows, labels = torch.randn(8, 3, 14, 14), torch.randint(10, (8,))
            nn.functional.cross_entropy(model(rows), labels).backward()
            optimizer.step()

    with hardware:  # the references run in a thread of their own, which has no such mode
        return watch(loop, device, operators=True, checked_steps=2)


def allowing(device, monkeypatch, **products):
    monkeypatch.setattr(device, "short_products", lambda: products)
    return device


@pytest.mark.parametrize("rounding", [numpy.rint, numpy.trunc])
@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("bf16-products", 7)])
def test_allowed_products_have_their_own_limits(cpu, monkeypatch, precision, bits, rounding):
    device = allowing(cpu, monkeypatch, matmul=precision, conv=precision)
    outcome = watched(device, Hardware(MATMULS | CONVOLUTIONS, bits, rounding))
    assert not wrong(outcome) and outcome.precision == precision
    assert not outcome.survey.not_compared


def test_they_fail_where_the_settings_do_not_allow_them(cpu, monkeypatch):
    outcome = watched(allowing(cpu, monkeypatch, conv="tf32"), Hardware(MATMULS | CONVOLUTIONS, 10))
    assert {fault.operator for fault in outcome.survey.faults.values()} == {"aten.mm", "aten.addmm"}


@pytest.mark.parametrize(
    ("fault", "failing"),
    [({"bits": 7}, {"operators"}), ({"bits": 10, "scale": 1.005}, {"operators", "gradients"})],
)
def test_a_kernel_that_is_worse_than_tf32_fails(cpu, monkeypatch, fault, failing):
    outcome = watched(allowing(cpu, monkeypatch, matmul="tf32"), Hardware(MATMULS, **fault))
    assert failing <= wrong(outcome).keys()


def test_a_switch_for_convolutions_loosens_nothing_in_a_model_without(cpu, monkeypatch):
    def make():
        return nn.Sequential(nn.Flatten(), nn.Linear(588, 32), nn.Tanh(), nn.Linear(32, 10))

    outcome = watched(allowing(cpu, monkeypatch, conv="tf32"), Hardware(MATMULS, 10), make)
    assert outcome.precision == "float32" and "gradients" in wrong(outcome)


class CoarseTanh(TorchDispatchMode):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is aten.tanh.default and result.dtype is torch.float32:
            return result * (1 + self.error * (1 + (50 * args[0]).sin()) / 2)
        return result


@pytest.mark.parametrize(("error", "fails"), [(1e-3, False), (5e-2, True)])
def test_a_stated_coarseness_holds_in_the_step_replay(cpu, monkeypatch, error, fails):
    stated = Coarseness(("aten.tanh",), ("float32",), "A table.", 1e-3 * 2**22, leans=True)
    assert "gradients" in wrong(watched(cpu, CoarseTanh(error)))

    monkeypatch.setattr(cpu, "coarseness", (stated, *tpu.coarse_functions("v4")))
    monkeypatch.setattr(Shortcuts, "note", lambda self, _: setattr(self, "stated", cpu.coarseness))
    outcome = watched(cpu, CoarseTanh(error))
    assert bool(check(outcome, "gradients")) == bool(check(outcome, "operators")) == (not fails)
