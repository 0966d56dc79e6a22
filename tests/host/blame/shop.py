"""A project whose stack is made of tiny wheels, and yet starts a real kernel."""

import json
from pathlib import Path

from typer.testing import CliRunner

from kit.host.cli import app
from tests.host.runner.project import CLOSE, OPEN, write_notebook
from tests.host.stacks.world import PYTHON

# The tiny ipykernel hands over to the real one, so that an environment takes a moment to build.
HAND_OVER = """\
import importlib, sys
sys.path.insert(0, {site!r})
del sys.modules["ipykernel"]
sys.modules["ipykernel"] = importlib.import_module("ipykernel")
"""
WORK = """\
import library, tokens
error = getattr(library, "ERROR", 0) + getattr(tokens, "ERROR", 0) + offset
status = "failed" if error > 1 else "passed"
write_record("check", {"name": "sum", "status": status, "measured": error, "limit": 1})
step = getattr(library, "STEP", 1.0) * float(os.environ.get("DRAG", 1))
write_record("timing", {"step_seconds": [step / 1000] * 12, "warmup_steps": 2})"""


def kit(*arguments):
    return CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)


class Shop:
    def __init__(self, world, kernel_python):
        self.world = world
        (site,) = kernel_python.parents[1].glob("lib/*/site-packages")
        world.publish("ipykernel", "1.0", code=HAND_OVER.format(site=str(site)))
        write_notebook(
            Path("notebooks/work.ipynb"), OPEN, WORK, CLOSE, parameters='device = "cpu"\noffset = 0'
        )
        Path("notebooks/catalog.toml").write_text('[workloads.work]\nnotebook = "work.ipynb"\n')
        Path("constraints").mkdir()
        Path("constraints/stacks.toml").write_text(f'[stacks.stock]\npython = "{PYTHON}"\n')
        Path("constraints/stock.in").write_text("torch\ntorch-xla\nlibrary\nother\n")
        Path("constraints/stock.txt").write_text(world.stack.lock_file.read_text())

    def release(self, version, code="", requires=("tokens",)):
        self.world.publish("library", version, requires, code=code)

    def pins(self, name, *lines):
        Path(name).write_text("\n".join(lines))
        return name

    def bisect(self, *arguments, out="search"):
        finished = kit("bisect", "work/cpu", *arguments, "--out", out)
        print(finished.output)
        result = json.loads(Path(out, "bisect.json").read_text())
        assert finished.exit_code == (0 if result["outcome"] == "found" else 3)
        return result


def culprits(result):
    return [(item["package"], item["good"], item["bad"]) for item in result["culprits"]]
