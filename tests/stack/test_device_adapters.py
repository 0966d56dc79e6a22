"""Finding adapters, and the parts of the accelerators' that need none of their hardware."""

import json
import math
import os
from types import SimpleNamespace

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

    # As transformers does for tf32=True and torch_compile=True.
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
    cuda.torch_device, cuda.hardware_name = torch.device("cuda"), lambda: "absent"
    cuda._has_tf32 = True
    assert cuda.short_products()["matmul"] == "tf32"
    assert cuda.describe()["matmul TF32"] == "on"
    cuda.use_full_precision()
    assert cuda.describe()["matmul TF32"] == cuda.describe()["cuDNN TF32"] == "off"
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

        def short_products(self):
            return {}

    class Gpu(Card):
        device_type = "cuda"

    keep_promises(Card())
    with pytest.raises(DeviceUnavailableError, match=r"needs 2 cards, and torch finds 1. Buy one"):
        Card(count=2)
    with pytest.raises(DeviceUnavailableError, match="here that is hpu"):
        Gpu()
    drive_shipped_adapters_on_it()


def drive_shipped_adapters_on_it():
    import torch

    def on_standin(name):
        swapped = {"device_type": "hpu", "process_group_backend": "gloo", "load": lambda self: None}
        return type(name, (device_class(name),), swapped)()

    def refuse():
        raise RuntimeError("The device doesn't support querying the available free memory.")

    # As with torch_npu 2.9 to 2.12: torch.accelerator has the functions, and the allocator not.
    with pytest.raises(RuntimeError):
        torch.accelerator.get_memory_info()
    torch.hpu.matmul, torch.hpu.conv = (SimpleNamespace(allow_hf32=True) for _ in range(2))
    keep_promises(npu := on_standin("npu"))
    assert npu.describe()["convolution HF32"] == npu.describe()["matmul HF32"] == "off"
    assert 0 < npu.peak_memory() < npu.own_memory() == torch.hpu.memory_stats()["Limit"]

    torch.hpu.mem_get_info = refuse
    torch.hpu.get_device_properties = lambda device: SimpleNamespace(total_memory=2**34)
    keep_promises(xpu := on_standin("xpu"))
    assert xpu.own_memory() == 2**34

    del torch.hpu.mem_get_info, torch.hpu.max_memory_allocated
    torch._C._mps_get_name = lambda: "a stand-in"  # only a build with MPS has it
    keep_promises(on_standin("mps"))
    assert (npu.peak_memory(), npu.own_memory()) == (None, math.inf)


@pytest.mark.parametrize(
    ("driver", "cards", "causes"),
    [
        ("535.183.01", ["8.0"], ["driver 580 or newer, and this machine has 535"]),
        ("580.65.06", ["7.0"], ["7.5 (Turing) or newer, and the newest here has 7.0"]),
        ("470.82", ["6.1"], ["driver 580", "Turing"]),
        ("450.80", None, ["driver 580"]),  # too old to be asked for its cards
        ("580.65.06", ["6.1", "12.0"], []),
        (None, None, []),
    ],
)
def test_cuda_names_an_old_driver_or_card_only_where_that_is_the_cause(
    tmp_path, monkeypatch, driver, cards, causes
):
    import torch

    for field, lines in {"driver_version": driver and [driver], "compute_cap": cards}.items():
        if lines:
            (tmp_path / f"--query-gpu={field}").write_text("\n".join(lines))
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\ncat "{tmp_path}/$1"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_75 sm_100", raising=False)
    cuda = object.__new__(device_class("cuda"))
    monkeypatch.setattr(cuda, "_count", lambda: 0)
    with pytest.raises(DeviceUnavailableError) as raised:
        cuda.open(1)
    assert all(cause in raised.value.cause for cause in causes or ["torch finds no GPU"])
    assert raised.value.cause.count("needs") == len(causes)
