"""The Gaudi adapter, on the stand-in; and that the stand-in is as strict as it claims."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kit.devices import device_class, open_device
from kit.errors import DeviceUnavailableError, InputError
from tests.stack.test_device_contract import needs_standin
from tests.standins.support import (
    GAUDI,
    declare_entry_point,
    in_fresh_process,
    recorded_events,
    unmarked_steps,
)


@pytest.fixture
def on_standin(tmp_path):
    needs_standin()
    autoload = "device_backend = habana_frameworks.autoload:__autoload"
    path = [GAUDI, declare_entry_point(tmp_path, "torch.backends", autoload)]

    def run(function, *arguments, **variables):
        in_fresh_process(function, *arguments, path=path, STANDIN_FOLDER=tmp_path, **variables)

    return run


def own_events():
    return recorded_events(Path(os.environ["STANDIN_FOLDER"]))[os.getpid()]


def train(device, model, inputs):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    device.backward(model(device.prepare_batch(inputs)).square().mean())
    device.step(optimizer)


@pytest.mark.parametrize(
    ("name", "setting", "mode"),
    [("hpu", "", "0"), ("hpu", "0", "0"), ("hpu", "1", "1"), ("hpu-lazy", "0", "1")],
)
def test_the_mode_is_always_explicit(monkeypatch, name, setting, mode):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", setting)
    assert device_class(name).environment()["PT_HPU_LAZY_MODE"] == mode


def test_a_mode_that_the_libraries_read_differently_is_refused(monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "true")
    with pytest.raises(InputError, match=r"0 \(eager\) or 1 \(lazy\)"):
        open_device("hpu")


@pytest.mark.slow("gaudi")
@pytest.mark.parametrize("mode", [0, 1])
def test_only_eager_mode_compiles_and_with_the_bridges_back_end(on_standin, mode):
    on_standin(compile_a_step, PT_HPU_LAZY_MODE=mode)


def compile_a_step():
    import torch

    device = open_device("hpu")
    model = device.prepare_model(torch.nn.Linear(4, 4))
    if device.is_lazy:
        with pytest.raises(InputError, match="lazy mode has no back end"):
            device.compile(model)
        return
    train(device, device.compile(model), torch.ones(2, 4))
    assert {"hpu_backend", "update"} <= set(own_events())


def test_lazy_mode_marks_steps_and_counts(on_standin):
    on_standin(mark_and_count, PT_HPU_LAZY_MODE=1, PT_HPU_PLACE_ON_CPU="tanh")


def mark_and_count():
    import torch

    from kit.devices import Device

    device = open_device("hpu")
    assert device.describe()["mode"] == "lazy"
    model = device.prepare_model(torch.nn.Linear(4, 4))
    device.synchronize()
    compiled = []
    for rows in (2, 2, 3):
        train(device, model, torch.ones(rows, 4))
        compiled.append(device.compilations())
    assert 0 < compiled[0] == compiled[1] < compiled[2]
    assert device.compile_seconds() == pytest.approx(compiled[2] / 1000)
    assert own_events().count("update") == 3 and not unmarked_steps(own_events())

    before = device.fallbacks()
    torch.ones(2, device="hpu").tanh()
    assert (before, device.fallbacks()) == ({}, {"aten::tanh": 1})

    torch.ones(2**20, device="hpu")
    assert 4 * 2**20 <= device.peak_memory() < 5 * 2**20

    class Forgetful(Device):
        def open(self, count):
            return torch.device("hpu")

    train(Forgetful(), model, torch.ones(2, 4))
    assert len(unmarked_steps(own_events())) == 2


def test_eager_is_the_default_and_loader_workers_stay_clear_of_the_bridge(on_standin, tmp_path):
    on_standin(load_in_workers)
    (events,) = recorded_events(tmp_path).values()
    assert events[:2] == ["import eager", "take card"]


def has_bridge(_rows):
    return "habana_frameworks.torch" in sys.modules


def load_in_workers():
    device = open_device("hpu")
    from kit.data import make_loader

    assert device.describe()["mode"] == "eager"
    assert device.compilations() is device.compile_seconds() is None
    assert list(make_loader([0, 1], 1, workers=1, collate=has_bridge)) == [False, False]


def test_a_bridge_that_was_loaded_first_keeps_its_mode(on_standin):
    on_standin(open_after_import)


def open_after_import():
    import habana_frameworks.torch  # noqa: F401

    assert open_device("hpu").describe()["mode"] == "lazy"
    os.environ["PT_HPU_LAZY_MODE"] = "0"
    with pytest.raises(DeviceUnavailableError, match=r"already loaded in lazy mode.*restart"):
        open_device("hpu")


def test_loading_takes_no_card_and_opening_says_why_it_cannot(on_standin):
    on_standin(load_without_a_card, STANDIN_CARDS=0)


def load_without_a_card():
    device_class("hpu").load()
    import torch

    assert torch.distributed.is_backend_available("hccl")
    with pytest.raises(DeviceUnavailableError, match=r"finds no card.*hl-smi"):
        open_device("hpu")
    os.environ["STANDIN_CARDS"] = "1"
    with pytest.raises(DeviceUnavailableError, match="one Gaudi card, and this needs 2"):
        open_device("hpu", count=2)
    device_class("hpu").load()
    assert own_events() == ["import eager"]

    import fcntl

    with open(Path(os.environ["STANDIN_FOLDER"], "card0.lock"), "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(DeviceUnavailableError, match=r"acquire failed.*one process at a time"):
            open_device("hpu")
    assert open_device("hpu").torch_device.type == "hpu"


@pytest.mark.e2e
def test_two_ranks_share_gradients_over_hccl(on_standin, tmp_path):
    def rank(number):
        # As Ray starts a worker: it sees one card, whatever its local rank.
        variables = {"HABANA_VISIBLE_MODULES": number, "LOCAL_RANK": number, "WORLD_SIZE": 2}
        on_standin(train_as_rank, number, GLOO_SOCKET_IFNAME="lo", **variables)

    with ThreadPoolExecutor() as pool:
        list(pool.map(rank, range(2)))
    for events in recorded_events(tmp_path).values():
        assert "hccl allreduce" in events and not unmarked_steps(events)


def train_as_rank(rank):
    device = open_device("hpu-lazy")
    import copy
    from datetime import timedelta

    import torch
    import torch.distributed as dist

    store = f"file://{os.environ['STANDIN_FOLDER']}/store"
    dist.init_process_group(device.process_group_backend, store, timedelta(minutes=2), 2, rank)
    torch.manual_seed(0)
    alone, inputs = device.prepare_model(torch.nn.Linear(4, 4)), torch.randn(2, 3, 4)
    together = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for _ in range(3):
        train(device, alone, inputs)
        train(device, together, inputs[rank])
    torch.testing.assert_close(together.module.weight.cpu(), alone.weight.cpu())
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    ranks = [None, None]
    dist.all_gather_object(ranks, rank)
    assert ranks == [0, 1]
    dist.barrier()
    dist.destroy_process_group()


def test_the_standin_refuses_what_gaudi_refuses(on_standin):
    on_standin(misuse)


def misuse():
    open_device("hpu")
    import torch

    ones = torch.ones(2, device="hpu")
    assert type(ones) is torch.Tensor and str(ones.device) == "hpu:0"
    for mistake, error, message in [
        (lambda: ones + torch.ones(2), RuntimeError, "on the HPU device"),
        (lambda: torch.nn.Linear(2, 2)(ones), RuntimeError, "on the HPU device"),
        (ones.double, RuntimeError, "float64"),
        (lambda: torch.ones(2).double().to("hpu"), RuntimeError, "float64"),
        (ones.numpy, TypeError, "cpu"),
        (lambda: torch.hpu.synchronize("hpu"), TypeError, "argument"),
        (lambda: torch.hpu.empty_cache(), AttributeError, "empty_cache"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


@pytest.mark.parametrize("name", ["hpu", "hpu-lazy"])
def test_a_script_is_judged_though_lazy_mode_changes_the_weights_class(on_standin, name):
    on_standin(watch_a_loop, name)


def watch_a_loop(name):
    device = open_device(name)
    import torch

    from tests.stack import script_support as support

    def moved(*extra):
        return lambda: torch.nn.Sequential(support.network(), *extra).to("hpu")

    def loss(model, *batch):
        weight = model[0][0].weight
        assert (type(weight).__name__ == "HabanaParameterWrapper") == device.is_lazy
        return support.plain_loss(model, *device.prepare_batch(batch))

    outcome = support.watch(support.train(moved(), loss), device, operators=True)
    assert not support.wrong(outcome)
    assert all(support.check(outcome, name) for name in ("gradients", "updates", "operators"))
    outcome = support.watch(support.train(moved(support.Faulty()), loss), device)
    assert support.wrong(outcome)["gradients"] == "failed"
