"""The first release's notebooks, which users have copied, on today's kit. Never edit them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

RELEASED = Path(__file__).with_name("released")
soon, later = pytest.mark.e2e, pytest.mark.slow("released")
CASES = [
    ("llama", "cpu", "passed", soon),
    ("bert-trainer", "cpu", "known", soon),
    ("dataloader", "cpu", "passed", later),
    ("bert", "xla-cpu", "passed", later),
    ("resnet", "xla-cpu", "known", later),
    ("sd2", "cpu", "passed", later),
    ("llama-trainer", "xla-cpu", "passed", later),
    ("bert-ray", "cpu", "passed", later),
    ("resnet-ray", "cpu", "passed", later),
    ("llama-ray", "cpu", "passed", later),
    ("bert-multi", "xla-cpu", "passed", later),
    ("llama-fsdp", "xla-cpu", "passed", later),
    ("sd2-spmd", "xla-cpu", "known", later),
    ("accelerate", "cpu", "passed", later),
    ("selftest", "cpu", "passed", later),
]


def code_of(path):
    cells = nbformat.read(path, 4).cells
    return [c.source for c in cells if "injected-parameters" not in c.metadata.get("tags", [])]


def test_every_released_notebook_has_a_case():
    assert {path.stem for path in RELEASED.glob("notebooks/*.ipynb")} == {c[0] for c in CASES}


@pytest.mark.parametrize(
    ("name", "device", "status"), [pytest.param(*case, marks=tier) for *case, tier in CASES]
)
def test_a_released_notebook_keeps_its_verdict(tmp_path, name, device, status):
    # As a user's project, whose catalog takes the place of the shipped rows.
    project = shutil.copytree(RELEASED, tmp_path / "project")
    command = [sys.executable, "-m", "kit", "run", f"{name}/{device}", "--out", "run"]
    assert subprocess.run(command, cwd=project).returncode == 0
    [case] = json.loads((project / "run/results.json").read_text())["cases"]
    assert case["status"] == status
    ran = project / "run" / case["notebook"]
    assert code_of(ran) == code_of(RELEASED / f"notebooks/{name}.ipynb")
