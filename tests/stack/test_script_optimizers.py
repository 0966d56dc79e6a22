"""Every optimizer of torch and timm, and the low-bit ones, in float32 and under bf16 autocast."""

import functools
import inspect

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kit.replay.operators import calls
from tests.stack.script_support import batch, check, plain_loss, watch, wrong
from tests.stack.update_support import assert_right

pytestmark = pytest.mark.slow("score")


def loop_with(make, autocast=False, dtype=torch.float32):
    """One matrix is large enough for a low-bit optimizer to quantize its state."""

    def loop():
        layers = nn.Linear(6, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
        model = nn.Sequential(*layers).to(dtype)
        optimizer = make(list(model.parameters()))
        getattr(optimizer, "train", bool)()
        for _ in range(7):
            inputs, labels = batch(16)
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = plain_loss(model, inputs.to(dtype), labels)
            loss.backward(create_graph=getattr(optimizer, "is_second_order", False))
            optimizer.step()
            optimizer.zero_grad()
        getattr(optimizer, "eval", bool)()
        return model

    return loop


def assert_all_right(cpu, makers, **options):
    assert makers
    problems = {}
    for name, make in makers.items():
        try:
            assert_right(cpu, loop_with(make, **options))
        except AssertionError as error:
            problems[name] = str(error)[:500]
    assert not problems, "\n".join(f"{name}: {text}" for name, text in problems.items())


def classes_in(module, *left_out):
    return {
        name: kind
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", *left_out)
    }


@pytest.mark.parametrize("options", [{}, {"autocast": True}, {"dtype": torch.bfloat16}])
def test_those_of_torch(cpu, options):
    """The three that are left out need other loops, which test_script_updates.py has."""
    makers = classes_in(torch.optim, "LBFGS", "SparseAdam", "Muon")
    makers["ASGD"] = functools.partial(makers["ASGD"], lr=0.5)  # it keeps its rate in its state
    assert_all_right(cpu, makers, **options)


@pytest.mark.parametrize("autocast", [False, True])
def test_those_of_timm(cpu, autocast):
    optim = pytest.importorskip("timm.optim")
    names = optim.list_optimizers(exclude_filters=["fused*", "bnb*"])
    make = functools.partial(optim.create_optimizer_v2, lr=1e-3, weight_decay=0.01)
    makers = {name: functools.partial(make, opt=name) for name in [*names, "lookahead_adam"]}
    for name in [name for name in makers if "kron" in name]:  # it compiles its parts
        outcome = watch(loop_with(makers.pop(name), autocast), cpu, backend="aot_eager")
        assert not wrong(outcome), [check(outcome, name).detail for name in wrong(outcome)]
    assert_all_right(cpu, makers, autocast=autocast)


def test_those_of_bitsandbytes(cpu):
    optim = pytest.importorskip("bitsandbytes.optim")
    makers = {name: functools.partial(kind, lr=1e-3) for name, kind in classes_in(optim).items()}
    for name in [name for name in makers if "SGD" in name or "LARS" in name]:
        makers[name] = functools.partial(makers[name], momentum=0.9)
    assert_all_right(cpu, makers)


class Hasty(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        arguments = calls.by_name(func, args, kwargs or {})
        if "8bit_blockwise" in func.__name__:
            arguments["lr"] *= 1.001
        return calls.invoke(func, arguments)


def test_an_8_bit_kernel_whose_step_is_slightly_too_long_fails(cpu):
    loop = loop_with(pytest.importorskip("bitsandbytes.optim").AdamW8bit)
    with Hasty():
        assert wrong(watch(loop, cpu)) == {"updates": "failed"}


def test_the_schedule_free_ones(cpu):
    module = pytest.importorskip("schedulefree")
    makers = {name: kind for name, kind in classes_in(module).items() if "Closure" not in name}
    assert_all_right(cpu, makers)


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("AdamW8bit", {}, torch.float32),
        ("AdamW4bit", {}, torch.float32),
        ("_AdamW", {"bf16_stochastic_round": True}, torch.bfloat16),
    ],
)
def test_those_of_torchao(cpu, name, options, dtype):
    kind = getattr(pytest.importorskip("torchao.optim"), name)
    loop = loop_with(functools.partial(kind, **options), dtype=dtype)
    outcome = watch(loop, cpu, backend="aot_eager")
    assert "updates" not in wrong(outcome), check(outcome, "updates").detail
