"""What the tests on Ray share: the notebooks' own code, with a fault planted in its text."""

import importlib.util
import json
from pathlib import Path

import pytest

from kit.checks import ranks
from kit.results import Status

ROOT = Path(__file__).parents[2]

needs_ray = pytest.mark.skipif(
    not importlib.util.find_spec("ray") or bool(importlib.util.find_spec("torch_xla")),
    reason="Ray is tested in a stack that has it, and not again beside torch_xla",
)


def notebook(name, edit=None, stop="run_ranks", **parameters):
    """The notebook's names, after the cells before the one that contains `stop`."""
    cells = json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    if edit:
        assert sum(source.count(edit[0]) for source in sources) == 1
        sources = [source.replace(*edit) for source in sources]
    names = {"__name__": "__main__"}
    exec(sources[0], names)
    names.update(parameters)
    for source in sources[1:]:
        if stop and stop in source:
            break
        exec(source, names)
    return names


def failures(names, reports):
    parity = ranks.against_single(reports, names["recipe"])
    checks = [
        ranks.ranks_agree(reports, names["ranks"], names["nodes"]),
        ranks.matches_single(reports, names["recipe"], parity),
        ranks.dropout(parity),
        ranks.finite(reports),
        ranks.shards(reports, len(names["rows"]), ["rows", "stream"]),
    ]
    return {
        check.name: check
        for check in checks
        if check.applicable and check.status is not Status.PASSED
    }
