"""What the tests run, each in a new process. A job is called with the device's name and a seed."""

import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).with_name("scripts")


class Absent(str):
    """Why a job cannot run here."""


def answer(pipe, function, arguments):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            result = function(*arguments), ""
        except BaseException:
            result = None, traceback.format_exc()
    pipe.send(result)


def why_absent(name):
    from kit.devices import open_device
    from kit.errors import DeviceUnavailableError

    try:
        open_device(name)
    except DeviceUnavailableError as error:
        return str(error)
    return ""


def run_file(path, arguments):
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


def watched(path, arguments, **options):
    """Return what `kit.watch` says of a script, as plain data."""
    import kit

    with kit.watch(**options) as run:
        run_file(path, arguments)
    checks = run.checks.values()
    return {
        "is_green": bool(run),
        "text": str(run),
        "failed": [check.name for check in checks if check.status == "failed"],
        "passed": [check.name for check in checks if check],
        "shares": {
            c.name: round(c.measured / c.limit, 2) for c in checks if c.limit and c.measured
        },
    }


@dataclass(frozen=True)
class Script:
    command: str
    needs: str = ""  # a module, or "cuda"
    folder: Path = SCRIPTS

    def __call__(self, device, seed):
        if self.needs and not (device == "cuda" if self.needs == "cuda" else find_spec(self.needs)):
            return Absent(f"It needs {self.needs}.")
        name, *arguments = self.command.split()
        arguments += ["--seed", seed] * (name in ("loop.py", "trainer.py"))
        return watched(self.folder / name, arguments, equivalences=True)


@dataclass(frozen=True)
class OnTwoRanks:
    command: str

    def __call__(self, _device, _seed):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
        words = f"torch.distributed.run {meeting} --nproc-per-node 2 -m {__name__} {self.command}"
        subprocess.run([sys.executable, "-m", *words.split()], check=True)
        return json.loads(Path("0.json").read_text())


def contract(device, _seed):
    from kit.devices import contract, open_device
    from kit.selftest.usual import STEPS, usual_step

    opened = open_device(device)
    promises = contract.PROMISES if device == "cuda" else contract.QUICK  # g++ takes minutes
    return [contract.check(opened, p) for p in promises] + [usual_step(opened, s) for s in STEPS]


@dataclass(frozen=True)
class Selftest:
    figures: str  # methods of the kit's Selftest, each with its argument after a colon

    def __call__(self, device, seed):
        from kit.devices import open_device
        from kit.selftest import trials

        selftest = trials.Selftest(open_device(device), int(seed))
        assert not selftest.own_failures
        asked = (figure.split(":") for figure in self.figures.split())
        return [getattr(selftest, name)(*arguments) for name, *arguments in asked]


@dataclass(frozen=True)
class Large:
    """A Llama of 1.1B weights on a GPU, and one that is just beyond its budget on the CPU."""

    switches: str = ""

    def __call__(self, device, _seed):
        size = "--width 2048 --layers 22 --tokens 1024" if device == "cuda" else "--width 128"
        script, began = ROOT / "benchmarks/sized_script.py", time.perf_counter()
        arguments = f"{size} --device {device} {self.switches}".split()
        options = {} if device == "cuda" else {"budget_gb": 0.1}
        return watched(script, arguments, **options) | {"seconds": time.perf_counter() - began}


if __name__ == "__main__":
    found = watched(SCRIPTS / sys.argv[1], sys.argv[2:])
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(found))
