"""What every adapter promises. It runs for real on each device that this machine has."""

import glob
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import pytest

from kit.devices import _SHIPPED, device_class, open_device
from kit.errors import DeviceUnavailableError, InputError
from tests.standins.support import GAUDI, ROOT, declare_entry_point, in_fresh_process

KEPT = "kept the contract"


def installed(module):
    return importlib.util.find_spec(module) is not None


def must_open(name):
    """Its hardware and software are here, so "unavailable" is a failure."""
    import torch

    return {
        "cpu": True,
        "xla-cpu": installed("torch_xla"),
        "cuda": torch.backends.cuda.is_built() and glob.glob("/dev/nvidia[0-9]*"),
        "hpu": installed("habana_frameworks") and glob.glob("/dev/accel/accel*"),
        "npu": installed("torch_npu") and glob.glob("/dev/davinci[0-9]*"),
    }.get(name)


def needs_standin():
    import torch

    if torch.__version__ < "2.13" or installed("torch_xla") or installed("habana_frameworks"):
        pytest.skip("the Gaudi stand-in needs torch 2.13 or later, and no other back end")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.xla] * n.startswith("xla")) for n in _SHIPPED]
)
def test_a_shipped_device_keeps_the_contract_or_says_why_it_is_absent(name):
    said = in_fresh_process(keep_contract, name).splitlines()[-1]
    if said != KEPT:
        cause, remedy = json.loads(said)
        assert not must_open(name), cause
        assert cause.endswith(".") and remedy.endswith(".") and cause != remedy


@pytest.mark.parametrize("name", ["hpu", "hpu-lazy"])
def test_gaudi_keeps_the_contract_on_the_standin(name):
    needs_standin()
    assert KEPT in in_fresh_process(keep_contract, name, path=[GAUDI])


@pytest.mark.xla
def test_xla_synchronize_runs_what_was_traced_after_the_step():
    assert in_fresh_process(executions_after_a_step).splitlines()[-1] == "[0, 1]"


def executions_after_a_step():
    device = open_device("xla-cpu")
    import torch
    from torch_xla.debug import metrics

    def executions_in_synchronize():
        before = metrics.metric_data("ExecuteTime")[0]
        device.synchronize()
        return metrics.metric_data("ExecuteTime")[0] - before

    model = device.prepare_model(torch.nn.Linear(2, 2))
    device.backward(model(device.prepare_batch(torch.ones(2))).sum())
    device.step(torch.optim.SGD(model.parameters(), lr=1))
    device.synchronize()
    idle = executions_in_synchronize()
    with torch.no_grad():
        model.weight.mul_(0.5)
    print([idle, executions_in_synchronize()])


def test_a_plugin_keeps_the_contract(tmp_path):
    declare_entry_point(tmp_path, "kit.devices", "one-thread = kit_one_thread:OneThread")
    path = [tmp_path, ROOT / "tests/host/plugin_device"]
    assert KEPT in in_fresh_process(keep_contract, "one-thread", path=path)


def keep_contract(name):
    adapter = device_class(name)
    try:
        assert all(isinstance(value, str) for value in adapter.environment().values())
        assert "torch" not in sys.modules, "torch loaded before its variables could be set"
        device = open_device(name)
    except DeviceUnavailableError as error:
        print(json.dumps([error.cause, error.remedy]))
        return
    keep_promises(device)
    print(KEPT)


def keep_promises(device):
    for promise in (
        describes_itself,
        names_what_ray_needs,
        prepares_a_model,
        prepares_a_loader,
        steps_as_float64_does,
        repeats_from_a_seed,
        computes_in_the_named_precision,
        saves_for_any_machine,
        counts_or_says_none,
    ):
        promise(device)


def is_on(tensor, device):
    target = device.torch_device
    return tensor.device.type == target.type and target.index in (None, tensor.device.index)


def describes_itself(device):
    facts = device.describe()
    assert facts["name"] == device.name and facts["hardware"]
    assert all(isinstance(value, str) for value in facts.values())


def names_what_ray_needs(device):
    import torch.distributed

    type(device).load()  # a second time, as on a Ray worker
    assert device.ray_resource in (None, "GPU", "HPU", "NPU", "TPU")
    assert torch.distributed.is_backend_available(device.process_group_backend)


def prepares_a_model(device):
    from torch import nn

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model = device.prepare_model(model)
    assert all(is_on(tensor, device) for tensor in model.state_dict().values())
    assert model[2].weight is model[0].weight
    assert model[0].weight.requires_grad and not model[0].bias.requires_grad


def prepares_a_loader(device):
    import torch

    rows = [{"pair": (torch.tensor(n), torch.ones(2)), "text": str(n)} for n in range(5)]
    loader = device.prepare_loader(torch.utils.data.DataLoader(rows, batch_size=2))
    assert len(loader) == 3
    for _epoch in range(2):
        batches = list(loader)
        assert all(is_on(tensor, device) for batch in batches for tensor in batch["pair"])
        assert [batch["pair"][0].cpu().tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
        assert batches[0]["text"] == ["0", "1"]


def steps_as_float64_does(device):
    """Wide enough for a GPU to choose TF32, whose error would be 1e-3."""
    import copy

    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Flatten(), nn.Linear(1152, 64))
    inputs = torch.randn(16, 32, 8, 8)
    truth = copy.deepcopy(model).double()
    truth(inputs.double()).square().sum().backward()

    model = device.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    device.backward(model(device.prepare_batch(inputs)).square().sum())
    device.step(optimizer)
    device.synchronize()
    for weight, before in zip(model.parameters(), truth.parameters(), strict=True):
        assert weight.grad is None
        assert (before - weight.cpu() - before.grad).norm() < 1e-5 * before.grad.norm()


def repeats_from_a_seed(device):
    import torch

    def mask(seed):
        device.seed(seed)
        return torch.nn.functional.dropout(device.prepare_batch(torch.ones(256))).cpu()

    assert torch.equal(mask(1), mask(1))
    assert not torch.equal(mask(1), mask(2))


def computes_in_the_named_precision(device):
    import torch

    layer = device.prepare_model(torch.nn.Linear(4, 4))
    for precision, dtype in {"bf16": torch.bfloat16, "float32": torch.float32}.items():
        with device.autocast(precision):
            assert layer(device.prepare_batch(torch.ones(2, 4))).dtype == dtype
    with pytest.raises(InputError, match="Did you mean 'bf16'"):
        device.autocast("bf61")


def saves_for_any_machine(device):
    import torch

    model = torch.nn.Linear(4, 4)
    weight = model.weight.detach().clone()
    with tempfile.TemporaryDirectory() as folder:
        device.save(device.prepare_model(model), Path(folder, "weights.pt"))
        loaded = torch.load(Path(folder, "weights.pt"), weights_only=True)
    assert loaded["weight"].device.type == "cpu" and torch.equal(loaded["weight"], weight)


def counts_or_says_none(device):
    """The promises before this one have made it work."""
    for counter in (device.compilations, device.compile_seconds, device.peak_memory):
        assert counter() is None or counter() > 0
    assert device.own_memory() is None or device.own_memory() >= (device.peak_memory() or 0)
    assert all(isinstance(calls, int) for calls in (device.fallbacks() or {}).values())
