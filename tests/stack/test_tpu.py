"""What can be tried of a TPU without one. No test starts its runtime or asks the cloud anything."""

import os
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kit.devices import contract, device_class, open_device, tpu
from kit.errors import DeviceUnavailableError
from kit.results import Status
from tests.stack.operator_support import surveyed
from tests.standins.support import in_fresh_process

aten = torch.ops.aten
TOPOLOGY = ("TPU_VISIBLE_CHIPS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS")


@pytest.fixture
def select_tpu(monkeypatch):
    """torch_xla's own topology code, on a host that has four chips by its count."""
    from torch_xla._internal import tpu as host

    monkeypatch.setattr(host, "num_available_chips", lambda: 4)
    monkeypatch.setattr(host, "_get_metadata", mock.Mock(side_effect=OSError("no service")))
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)

    def select(count, hosts="a", **variables):
        described = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": hosts} if hosts else {}
        with mock.patch.dict(os.environ, described | variables):
            device_class("xla-tpu").select_runtime(count)
            return [os.environ.get(name) for name in TOPOLOGY]

    return select


@pytest.mark.xla
def test_one_device_takes_one_chip_and_a_mesh_or_a_replica_keeps_its_own(select_tpu):
    assert select_tpu(1) == select_tpu(1, hosts=None) == ["0", "1,1,1", "1,1,1"]
    assert select_tpu(4) == [None, None, None]
    replica = ["3", "1,1,1", "2,2,1"]
    assert select_tpu(1, **dict(zip(TOPOLOGY, replica, strict=True))) == replica


@pytest.mark.xla
def test_a_slice_of_several_hosts_is_refused(select_tpu):
    for count in (1, 4):
        with pytest.raises(DeviceUnavailableError, match="a slice of 2 hosts"):
            select_tpu(count, hosts="a,b")
    with pytest.raises(DeviceUnavailableError, match=r"cannot tell how many hosts.*no service"):
        select_tpu(4, hosts=None)


@pytest.mark.slow
@pytest.mark.xla
def test_the_trainer_and_accelerate_refuse_several_devices_and_do_not_wait():
    in_fresh_process(ask_with_four_devices)


def ask_with_four_devices():
    device = open_device("xla-cpu", 4)
    for ask in (device.trainer_arguments, device.accelerate_config):
        with pytest.raises(DeviceUnavailableError, match="one device, and this has 4"):
            ask()


def test_the_generation_is_read_from_the_bus(tmp_path, monkeypatch):
    monkeypatch.setattr(tpu, "PCI_DEVICES", tmp_path)
    for slot, (vendor, chip, generation) in enumerate([
        ("0x8086", "0x005e", "of an unknown generation"),
        ("0x1ae0", "0x0042", "of an unknown generation"),  # the VM's network card
        ("0x1ae0", "0x0063", "v5e"),
    ]):  # fmt: skip
        (tmp_path / str(slot)).mkdir()
        (tmp_path / f"{slot}/vendor").write_text(f"{vendor}\n")
        (tmp_path / f"{slot}/device").write_text(f"{chip}\n")
        assert tpu.generation() == generation


class Coarse(TorchDispatchMode):
    """Every result of one operator is too large by the same share."""

    def __init__(self, op, error):
        super().__init__()
        self.op, self.error = op, error

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        coarse = op.overloadpacket is self.op and result.dtype is torch.float32
        return result * (1 + self.error) if coarse else result


@pytest.mark.parametrize(
    ("generation", "name", "error", "is_right"),
    [
        ("v4", "tanh", 8e-5, True),
        ("v5e", "log", 2.4e-4, True),
        ("v4", "tanh", 1e-3, False),
        ("v4", "exp", 2.4e-4, False),
        ("v6e", "tanh", 8e-5, False),
        ("of an unknown generation", "log", 2.4e-4, False),
    ],
)
def test_a_function_may_be_as_coarse_as_its_chip_is_documented_to_be(
    cpu, generation, name, error, is_right
):
    cpu.coarseness = tpu.coarse_functions(generation)
    with Coarse(getattr(aten, name), error):
        promise = contract.check(cpu, "functions")
        survey = surveyed(cpu, lambda: getattr(torch, name)(torch.rand(64, 64) * 4))
    assert (promise.status is Status.PASSED) == is_right
    assert bool(survey.faults) != is_right
