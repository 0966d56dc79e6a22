"""One run's verdict, from the notebook that `kit run SCRIPT.py` executes.

The kit is imported late, since --kit chooses which copy.
"""

from __future__ import annotations

import gc
import importlib
import json
import math
import os
import re
import runpy
import subprocess
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.score import forking, totals
from benchmarks.score.corpus import Program, Run
from benchmarks.score.wrong_corpus import Side

NOTEBOOK = "notebooks/script.ipynb"
# These cells only draw, or look for the module after a failure. Neither changes a verdict.
_LEFT_OUT = ("experiment.plot_errors()", "experiment.explain()")
_ALWAYS_IMPORTED = (
    "torch._dynamo", "kit.launch.command.session", "kit.checks.validation", "kit.checks.display",
    "kit.checks.replay.operators", "kit.checks.equivalences.verdict",
)  # fmt: skip
_KEPT_CHARACTERS, _KEPT_FINDINGS = 4000, 12


def environment(device: str) -> dict[str, str]:
    """Return the variables that must be set before torch is imported."""
    return {
        "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # nor does CUDA, which is_available() would start
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **({"CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0"} if device == "cpu" else {}),
    }


def download(runs: Sequence[Run]) -> None:
    from huggingface_hub import snapshot_download

    for name in sorted({run.program.weights for run in runs} - {""}):
        snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])


def build(runs: Sequence[Run], builder: str) -> dict[tuple[str, ...], str]:
    """Return the interpreter for each set of pins. Those that do not build are left out."""
    pythons = {(): sys.executable}
    for pins in sorted({run.program.pins for run in runs} - {()}):
        command = [builder, "build", "stock", *(f"--with={pin}" for pin in pins)]
        try:
            pythons[pins] = subprocess.check_output(command, text=True).splitlines()[-1]
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"No environment has {' '.join(pins)}: {error}", file=sys.stderr)
    return pythons


def prepare(runs: Sequence[Run], options: Namespace) -> None:
    """Import what the runs need, once, and see that a fork can still open the device."""
    wanted = [name for run in runs if not lacking(run.program) for name in run.program.imports]
    for name in () if options.cold else dict.fromkeys([*_ALWAYS_IMPORTED, *wanted]):
        module, _, attribute = name.partition(":")
        with suppress(Exception):  # it raises again in the runs that need it, and costs only those
            getattr(importlib.import_module(module), attribute or "__name__")
    gc.freeze()
    ended = forking.call(partial(_open, options.device), options.timeout)
    if ended.returncode:
        sys.exit(f"{ended.output}\n{options.device} does not open. If it is there, try --cold.")


def _open(device: str) -> None:
    from kit.devices import open_device

    opened = open_device(device)
    importlib.import_module("torch").zeros(1, device=opened.torch_device)


def lacking(program: Program) -> list[str]:
    packages = dict.fromkeys(re.split("[.:]", name)[0] for name in program.imports)
    if (missing := [name for name in packages if not find_spec(name)]) or not program.weights:
        return missing
    from huggingface_hub import try_to_load_from_cache

    is_here = isinstance(try_to_load_from_cache(program.weights, "model.safetensors"), str)
    return [] if is_here else [f"{program.weights} (--download)"]


def judge(run: Run, options: Namespace) -> dict[str, Any]:
    """Call it in a fork: it changes the kit."""
    unbuilt = () if run.program.pins in options.pythons else run.program.pins
    if missing := unbuilt or lacking(run.program) or _lacking_cards(run.program, options.device):
        return {"verdict": totals.ABSENT, "reason": f"It needs {', '.join(missing)}."}
    if options.mode == "plain":
        return _run_plainly(run, options)
    if options.mode == "plant":
        from benchmarks.score import planting

        train = partial(run_file, [run.program.path, *run.arguments])
        return planting.judge(run, train, partial(_check, run, options), options.timeout)
    if options.mode == "watch":
        from benchmarks.score import watching

        if run.program.ranks or run.program.pins:
            return {"verdict": totals.ABSENT, "reason": "It needs processes of its own."}
        return watching.judge(
            partial(run_file, [run.program.path, *run.arguments]), options.timeout
        )
    result = _check(run, options)
    if isinstance(run.program, Side) and run.program.is_bad:
        result |= totals.catch(result, run.program.fault.check)
    return result


def _lacking_cards(program: Program, device: str) -> list[str]:
    if not program.ranks or device != "cuda":
        return []
    import torch

    return [f"{program.ranks} GPUs"] * (torch.cuda.device_count() < program.ranks)


def row(run: Run, ended: forking.Ended, options: Namespace) -> dict[str, Any]:
    program = run.program
    ending = "timed out" if ended.timed_out else f"ended with status {ended.returncode}"
    verdict = totals.BROKEN if options.mode == "plain" else totals.NOT_WHOLE
    # Otherwise faulthandler's list of modules is all that is kept of a crash.
    output = re.sub(r"(?m)^Extension modules: .*", "", ended.output)
    return {
        "name": program.name, "precision": run.precision, "half": program.half,
        "field": program.field, "family": program.family, "command": run.command,
        "device": options.device,
        **(asdict(program.fault) | {"name": program.name, "is_bad": program.is_bad}
           if isinstance(program, Side) else {}),
        **(ended.value or {"verdict": verdict, "reason": f"Its process {ending}.", "cut": True}),
        "seconds": round(ended.processor_seconds, 1), "output": output[-_KEPT_CHARACTERS:],
    }  # fmt: skip


def _run_plainly(run: Run, options: Namespace) -> dict[str, Any]:
    command = [str(run.program.path), *run.arguments]
    if ranks := run.program.ranks:
        torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node {ranks}"
        command[:0] = torchrun.split()
    if ranks or run.program.pins:
        start = partial(subprocess.run, [options.pythons[run.program.pins], *command], check=True)
    else:
        start = partial(run_file, command)
    ended = forking.call(start, options.timeout)
    print(ended.output)
    losses = re.findall(r"loss (-?(?:nan|inf|\d+(?:\.\d+)?(?:e[-+]\d+)?))", ended.output)
    if ended.returncode:
        return {"verdict": totals.BROKEN, "reason": ended.output.strip().rpartition("\n")[2]}
    if isinstance(run.program, Side):
        if not (result := re.search(r"RESULT (.*)", ended.output)):
            return {"verdict": totals.BROKEN, "reason": "It prints no RESULT."}
        return {"verdict": totals.RUNS, "reason": result[1]}
    if not losses or not all(math.isfinite(float(loss)) for loss in losses):
        return {"verdict": totals.BROKEN, "reason": f"Its losses are {losses}."}
    return {"verdict": totals.RUNS, "reason": f"Its loss goes from {losses[0]} to {losses[-1]}."}


def run_file(argv: Sequence[object]) -> None:
    """Run a script as Python would."""
    sys.argv = list(map(str, argv))
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


Context = Callable[[], AbstractContextManager[Any]]


def _check(run: Run, options: Namespace, around: Context = nullcontext) -> dict[str, Any]:
    """`around` is entered in each process of the script."""
    from kit.launch import child
    from kit.records import PYTHON_VARIABLE, RECORDS_VARIABLE, read_evidence
    from kit.results import to_json

    os.environ[PYTHON_VARIABLE] = options.pythons[run.program.pins]
    if not (options.cold or run.program.ranks or run.program.pins):
        child.start_supervised = partial(_start_by_fork, around)
    records = Path("records.jsonl").resolve()
    records.unlink(missing_ok=True)
    os.environ[RECORDS_VARIABLE] = str(records)
    values = {"script": str(run.program.path), "arguments": run.arguments}
    values |= {"device": options.device, "ranks": run.program.ranks}
    problem = _run_notebook(options.kit / NOTEBOOK, values)
    evidence = read_evidence(records)
    checks = [to_json(check) | {"label": check.label} for check in evidence.checks]
    problem = problem or "".join(evidence.unreadable[:1])
    verdict, reason = totals.verdict(checks, problem, run.program.has_equivalences)
    return {
        "verdict": verdict,
        "reason": reason,
        "checks": {check["name"]: check["label"] for check in checks},
        "problems": [
            check | {"findings": check["findings"][:_KEPT_FINDINGS]}
            for check in checks
            if check["label"] not in totals.WHOLE
        ],
        "wrong_operators": [w.where for w in getattr(evidence.operators, "wrong", [])],
        "warnings": evidence.warnings,
    }


def _run_notebook(path: Path, values: dict[str, Any]) -> str:
    """Return what ended it, unless that was its own verdict."""
    from kit.errors import KitError, ValidationFailedError

    names: dict[str, Any] = {"__name__": "__main__"}
    try:
        for cell in json.loads(path.read_text())["cells"]:
            source = "".join(cell["source"])
            if cell["cell_type"] == "code" and source.strip() not in _LEFT_OUT:
                exec(source, names)
            if "parameters" in cell["metadata"].get("tags", []):
                names |= values
    except ValidationFailedError as error:
        return str(error) if "never ran" in str(error) else ""
    except Exception as error:
        if not isinstance(error, KitError):
            traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return ""


@contextmanager
def _start_by_fork(
    around: Context, _command: object, variables: dict[str, str], seconds: float, *_: Any
) -> Iterator[_Forked]:
    """Stand in for the kit's start of a new interpreter. The corpus needs no isolation."""
    from kit.launch import child
    from kit.launch.command import entering

    def run_here(_program: str, words: list[str]) -> None:
        sys.argv = sys.orig_argv = words[1:]
        entering.enter()
        with around():
            entering.here.endings.run_to_end(partial(run_file, words[1:]))

    def start() -> None:
        os.environ.update(variables)
        os.execvp = run_here
        child.main()

    forked = _Forked(forking.Fork(start, seconds))
    try:
        yield forked
    finally:
        forked.stop()


class _Forked:
    """A fork, as the kit's launchers expect a supervised command."""

    def __init__(self, fork: forking.Fork) -> None:
        self._fork, self._ended = fork, None

    def wait(self, seconds: float) -> bool:
        give_up = time.monotonic() + seconds
        self._ended = self._ended or self._fork.poll()
        while not self._ended and time.monotonic() < give_up:
            time.sleep(0.02)
            self._ended = self._fork.poll()
        return bool(self._ended)

    def stop(self) -> Any:
        from kit.supervision import Exit

        if not self.wait(0):
            self._fork.kill()
            self.wait(math.inf)
        return Exit(self._ended.returncode, self._ended.timed_out, output=self._ended.output)
