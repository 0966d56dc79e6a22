"""Searches through real releases, from the package index."""

import json
import subprocess
import sys

import pytest

from tests.host.runner.project import write_notebook

pytestmark = pytest.mark.slow


def bisect(folder, *arguments):
    command = [sys.executable, "-m", "kit", "bisect", *arguments, "--out", "search"]
    assert subprocess.run(command, cwd=folder).returncode == 0
    result = json.loads((folder / "search/bisect.json").read_text())
    return result, [(item["package"], item["good"], item["bad"]) for item in result["culprits"]]


def test_the_release_that_broke_accumulation(tmp_path):
    (tmp_path / "good.txt").write_text(
        "transformers==4.45.2\n"
        "jinja2==3.1.4\npygments==2.18.0\npyparsing==3.1.4\npyyaml==6.0.1\ntqdm==4.66.5\n"
    )
    (tmp_path / "bad.txt").write_text(
        "transformers==4.46.3\n"
        "jinja2==3.1.6\npygments==2.19.1\npyparsing==3.2.0\npyyaml==6.0.2\ntqdm==4.67.1\n"
    )
    sides = ("--good", "good.txt", "--bad", "bad.txt")
    result, culprits = bisect(tmp_path, "bert-trainer/cpu", *sides, "--check", "accumulation")
    ((package, good, bad),) = culprits
    assert package == "transformers"
    assert "4.45.2" <= good < bad <= "4.46.3"
    assert "4.00 times" in result["failure"]["detail"]
    assert len(result["trials"]) <= 16


def test_the_release_of_accelerate_that_crashes_on_new_torch_xla(tmp_path):
    write_notebook(
        tmp_path / "start.ipynb",
        "from kit.devices import open_device\n\nopen_device(device)",
        "from accelerate import Accelerator\n\nAccelerator()",
        parameters='device = "xla-cpu"',
    )
    (tmp_path / "old.txt").write_text("accelerate==1.6.0\n")
    result, culprits = bisect(tmp_path, "start.ipynb", "--good", "xla", "--bad", "old.txt")
    assert culprits == [("accelerate", "1.7.0", "1.6.0")]
    assert "xrt_world_size" in result["symptom"]
