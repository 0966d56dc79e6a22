"""What the starter calls in the case's interpreter, which has none of the kernel's packages."""

from __future__ import annotations

import os
import signal
import sys

from kit.devices import device_class, open_device
from kit.errors import InputError
from kit.launch.command.messages import Startup
from kit.private import require_supported_torch


def describe(device: str, has_ranks: bool, is_alone: bool) -> Startup:
    """Return the setup, in the case's interpreter. The device is not opened."""
    adapter = device_class(device)
    require_supported_torch()
    if has_ranks and not adapter.runs_under_torchrun:
        raise InputError(
            f"The kit does not run {device} under torchrun.",
            "Let the script start its replicas, as torch_xla.launch does.",
        )
    unopened = adapter.__new__(adapter)
    variables = adapter.environment() | unopened.script_environment()
    variables |= adapter.one_card_environment() if is_alone and not has_ranks else {}
    if "tpu" not in device:  # or torch_xla asks the cloud's metadata service about one
        variables["TPU_SKIP_MDS_QUERY"] = "1"
    return Startup(sys.prefix, variables, adapter.vendor_modules)


def try_device(device: str) -> None:
    open_device(device)


def become(words: list[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores, and a shell expects
    os.execvp(words[0], words)
