"""Finding adapters, and the parts of cuda, npu and torch-tpu that need none of their hardware."""

import json
import os

import pytest

from kit.devices import device_class, open_device
from kit.devices.accelerator import Accelerator
from kit.errors import DeviceBrokenError, DeviceUnavailableError, InputError
from tests.stack.test_device_contract import keep_promises, needs_standin
from tests.standins.support import GAUDI, declare_entry_point, in_fresh_process

PLUGIN = "from kit.devices import Device\nclass Mine(Device):\n"


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("raise OSError('no libmine.so')", DeviceBrokenError, "OSError: no libmine.so"),
        ("", DeviceUnavailableError, "has no attribute 'Mine'"),
        ("class Mine: pass", InputError, "not a subclass of kit.devices.Device"),
        (f"{PLUGIN} name = 'mine'", InputError, "lacks open"),
        (f"{PLUGIN} name = 'cpu'\n def open(self, count): pass", InputError, "name = 'mine'"),
    ],
)
def test_a_faulty_plugin_is_explained(tmp_path, monkeypatch, source, error, message):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    declare_entry_point(tmp_path, "kit.devices", f"mine = {tmp_path.name}:Mine")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(error, match=message):
        open_device("mine")


def test_a_name_means_one_adapter(tmp_path, monkeypatch):
    declare_entry_point(tmp_path, "kit.devices", "mine = first:Mine\ncpu = first:Cpu", "first")
    declare_entry_point(tmp_path, "kit.devices", "mine = second:Mine", "second")
    monkeypatch.syspath_prepend(tmp_path)
    assert device_class("cpu").__module__ == "kit.devices.cpu"
    with pytest.raises(InputError, match="first:Mine, second:Mine"):
        device_class("mine")
    with pytest.raises(InputError, match="Did you mean 'mine'"):
        device_class("nine")


@pytest.mark.parametrize(
    ("name", "package", "source", "cause", "remedy"),
    [
        ("hpu", "habana_frameworks", "assert 0, 'old torch'", "old torch", "Keep the torch"),
        ("hpu", "habana_frameworks", "import symengine_", "'symengine_'", "Keep the torch"),
        ("npu", "torch_npu", "raise RuntimeError() from OSError('libhccl')", "libhccl", "CANN"),
        ("torch-tpu", "torch_tpu", "raise OSError('bad symbol')", "bad symbol", "libtpu"),
    ],
)  # fmt: skip
def test_a_broken_install_gives_its_cause(tmp_path, name, package, source, cause, remedy):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text(source)
    said = json.loads(in_fresh_process(print_probe, name, path=[tmp_path]))
    assert not said["ok"] and remedy in said["remedy"]
    assert f"{package} does not load" in said["cause"] and cause in said["cause"]


def print_probe(name):
    from kit.devices.__main__ import probe

    print(json.dumps(probe(name)))


def test_cuda_keeps_to_one_gpu_and_turns_tf32_off():
    in_fresh_process(set_cuda_up, CUDA_VISIBLE_DEVICES="98,99")


def set_cuda_up():
    import torch

    cuda = object.__new__(device_class("cuda"))
    with pytest.raises(DeviceUnavailableError, match=r"finds no GPU.*nvidia-smi"):
        cuda.open(1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "98"

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    cuda.use_full_precision()
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32


def test_the_accelerator_base_keeps_the_contract_on_the_standin():
    needs_standin()
    in_fresh_process(drive_standin_as_accelerator, path=[GAUDI], STANDIN_CARDS=1)


def drive_standin_as_accelerator():
    import habana_frameworks.torch  # noqa: F401

    class Card(Accelerator):
        name = hardware = "card"
        device_type = "hpu"
        when_absent = "Buy one."

        def use_full_precision(self):
            pass

        def _api(self, function):
            # As on a torch before 2.6: torch.accelerator can count a back end that is written
            # in Python, but neither wait for it nor read its memory.
            return self.module

    class Gpu(Card):
        device_type = "cuda"

    keep_promises(Card())
    with pytest.raises(DeviceUnavailableError, match=r"needs 2 cards, and torch finds 1. Buy one"):
        Card(count=2)
    with pytest.raises(DeviceUnavailableError, match="here that is hpu"):
        Gpu()
