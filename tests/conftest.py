"""Puts every test in exactly one tier: `quick`, `e2e`, or a part of `make test-all`."""

import gc
import os
import re
import sys
from pathlib import Path

import pytest

MAKEFILE = Path(__file__).parents[1] / "Makefile"
PARTS = re.search(r"(?m)^PARTS := (.*)", MAKEFILE.read_text())[1].split()

# A script would run in whatever environment with torch is active here.
for _name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
    os.environ.pop(_name, None)
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

# Collecting imports torch and its like, whose million objects are never garbage.
gc.disable()


def pytest_addoption(parser):
    parser.addoption("--tier", help="run only these tiers or parts, with commas between them")
    parser.addoption("--half", type=int, choices=(1, 2), help="run only every other file")


def tier_of(item):
    """The closest mark decides, so one test can leave the tier of its file."""
    marks = [mark for mark in item.iter_markers() if mark.name in ("e2e", "slow")]
    if not marks:
        return "quick"
    if marks[0].name == "e2e":
        return "e2e"
    return marks[0].args[0] if marks[0].args else marks[0].kwargs.get("part", "rest")


def pytest_collection_modifyitems(config, items):
    wanted = config.option.tier.split(",") if config.option.tier else PARTS
    if unknown := {*wanted, *map(tier_of, items)} - set(PARTS):
        raise pytest.UsageError(f"The Makefile's PARTS lack {', '.join(sorted(unknown))}.")
    files = sorted({item.path for item in items})
    if config.option.half:
        files = files[config.option.half - 1 :: 2]
    kept = {item for item in items if tier_of(item) in wanted and item.path in files}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # or each full collection takes half a second
    gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Keep what a file has imported out of later collections, of which a Trainer asks for many."""
    yield
    gc.collect()
    gc.freeze()
