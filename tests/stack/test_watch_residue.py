"""A block's side effects are the block's own: the kit changes nothing, and leaves nothing."""

import gc
import os
import pickle
import random
import sys
import tempfile
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.jit._builtins import _get_builtin_table
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import kit
from kit.devices import Device, float32
from kit.devices.cpu import Cpu
from kit.replay.loop.step import LoopStep
from tests.stack.watch_support import make, train

OWNERS = (
    torch, torch.Tensor, torch.autograd, torch.autograd.Function, torch.autocast, torch.utils,
    nn.Module, nn.utils, nn.utils.stateless, nn.functional, torch.optim.Optimizer,
    torch.distributed, torch._C.ScriptFunction, torch._functorch.apis, Device, Cpu,
)  # fmt: skip
CALLS = 0


def process_state(model):
    hooks = {name: v for name, v in vars(nn.modules.module).items() if name.startswith("_global")}
    weights = [(w._backward_hooks, w._post_accumulate_grad_hooks) for w in model.parameters()]
    return {
        "attributes": [{k: id(v) for k, v in vars(o).items() if callable(v)} for o in OWNERS],
        "apply": vars(torch.autograd.Function)["apply"],
        "hooks": repr([hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks, weights]),
        "modules": [
            {k: repr(v) for k, v in vars(m).items() if "hook" in k} for m in model.modules()
        ],
        "modes": [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()],
        "python": [sys.gettrace(), sys.getprofile(), *sys.meta_path, *warnings.filters],
        "builtins": len(_get_builtin_table()),
        "variables": dict(os.environ) | {"PYTEST_CURRENT_TEST": ""},
        "files": [*os.listdir(), *os.listdir(tempfile.gettempdir())],
        "switches": [float32.read_switches(), torch.is_grad_enabled()],
    }


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Imports add attributes and filters, once."""
    with kit.watch() as run:
        train(*make(0.5), 4)
    run.assert_ok()


@pytest.fixture
def shortened():
    before = float32.read_switches()
    torch.set_float32_matmul_precision("high")
    yield
    float32.write_switches(before)


@pytest.mark.parametrize("error", [None, ValueError("mine"), KeyboardInterrupt()])
@pytest.mark.parametrize("steps", [1, 3])  # it ends in a recorded step, or in a surveyed one
def test_no_hook_or_setting_is_left_however_it_ends(error, steps, shortened, tmp_path, monkeypatch):
    class Raising(torch.autograd.Function):
        @staticmethod
        def forward(_context, _rows):
            raise error

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, optimizer = make(0.5)
    before = process_state(model)
    with pytest.raises(type(error)) if error else nullcontext() as caught, kit.watch() as run:
        train(model, optimizer, steps)
        assert torch.get_float32_matmul_precision() == "high"
        if error:
            with model[1].register_forward_hook(lambda _module, _rows, out: Raising.apply(out)):
                model(torch.ones(4))
    assert process_state(model) == before and b"kit" not in pickle.dumps((model, optimizer))
    assert run.checks["gradients"] and bool(run) == (not error)
    assert not error or (caught.value is error and type(error).__name__ in run.error)
    assert not error or not any("/kit/replay/" in str(entry.path) for entry in caught.traceback)


def test_a_change_of_precision_in_the_block_stays(shortened):
    with kit.watch() as run:
        train(*make(), 1)
        torch.set_float32_matmul_precision("medium")
    assert run and torch.get_float32_matmul_precision() == "medium"


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_the_newer_switches_come_back_unset_where_they_were(request):
    request.addfinalizer(partial(float32.write_switches, float32.read_switches()))
    torch.backends.mkldnn.matmul.fp32_precision = "none"  # an opened device has set it
    before = float32.read_switches()
    torch.backends.fp32_precision = "tf32"
    with kit.watch() as run:
        train(*make(), 1)
    assert run and torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = before[""]
    assert float32.read_switches() == before


def test_training_and_the_users_variables_end_as_they_do_unwatched():
    def trained(block):
        global CALLS
        torch.manual_seed(3)
        random.seed(3)
        model, optimizer = make(0.5)
        model.insert(1, nn.BatchNorm1d(8))
        CALLS, seen, last, total, norms = 0, [torch.ones(1)], {}, torch.zeros(()), []

        def hook(module, _rows, result):
            global CALLS
            CALLS += 1
            seen.append(result.detach() * random.random())
            last["result"] = model.kept = result.detach()
            total.add_(result.detach().sum())
            result.register_hook(lambda gradient: norms.append(gradient.norm().item()))

        model[0].register_forward_hook(hook)
        with block as run:
            train(model, optimizer, 5)
            model.eval()
        assert run is None or run
        gradients = [weight.grad for weight in model.parameters()]
        state = model.state_dict(), optimizer.state_dict()["state"], gradients, model.kept
        draws = torch.rand(1), random.random(), torch.initial_seed()
        return state, draws, model.training, CALLS, seen, last, total, norms

    torch.testing.assert_close(trained(kit.watch()), trained(nullcontext()), rtol=0, atol=0)


def test_neither_the_run_nor_a_kept_wrapper_holds_the_model_or_its_copies(request):
    def recorded_steps():
        return sum(type(item) is LoopStep for item in gc.get_objects())

    gc.collect()
    (model, optimizer), before = make(), recorded_steps()
    gc.disable()  # or a collection that comes by chance would help
    request.addfinalizer(gc.enable)
    with kit.watch() as run:
        kept = nn.utils.clip_grad_norm_, torch.isnan, torch.compile, torch.autograd.Function.apply
        train(model, optimizer, 4)
    references = [weakref.ref(thing) for thing in (model, optimizer, model[0].weight)]
    assert recorded_steps() == before
    del model, optimizer
    assert run and [reference() for reference in references] == [None] * 3
    assert not kept[1](torch.ones(1))


def test_a_patch_that_the_block_makes_stays(monkeypatch):
    monkeypatch.setattr(nn.Module, "cuda", nn.Module.cuda)
    with kit.watch() as run:
        nn.Module.cuda = mine = lambda module: module
    assert not run and nn.Module.cuda is mine


def test_a_loop_in_another_thread_leaves_no_mode_on_this_one():
    with kit.watch() as run, ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: train(*make(), 2)).result()
    assert run and not _get_current_function_mode_stack()
