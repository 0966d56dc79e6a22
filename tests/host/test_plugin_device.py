"""A package adds a device through its entry point, with no edit to the kit."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PLUGIN = Path(__file__).with_name("plugin_device")


def kit_run(folder, *arguments):
    command = [sys.executable, "-m", "kit", "run", *map(str, arguments), "--out", "run"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.e2e
def test_with_brings_a_device_in(tmp_path):
    done = kit_run(tmp_path, "bert", "--device", "one-thread", "--with", PLUGIN)
    assert done.returncode == 0, done.stdout + done.stderr
    (case,) = json.loads((tmp_path / "run/results.json").read_text())["cases"]
    assert (case["id"], case["status"]) == ("bert/one-thread@stock", "passed")
    assert case["packages"]["kit-one-thread"] == "1.0"
    assert case["device"]["hardware"] == "CPU, 1 thread"


def test_without_its_package_the_device_is_unknown(tmp_path):
    done = kit_run(tmp_path, "bert", "--device", "one-thread")
    assert done.returncode == 2
    assert "Unknown device 'one-thread'" in done.stderr
