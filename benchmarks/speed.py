"""The kit's speed, each figure beside what it replaces. `make bench` runs it on an idle machine.

    .venv/bin/python benchmarks/speed.py [NAME ...]

The names are smoke, trivial, step, script, watch, operators, architectures, ranks, memory,
arithmetic, stack, report, history and stop. Exits 1 if a ratio misses its target.
docs/figures.md has the figures.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import nbformat

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
KIT = BIN / "kit"
SIZED = ROOT / "benchmarks/sized_script.py"
RELEASE = "b8f90e5"
MODELS = "bert", "resnet", "llama", "sd2"
OVERRIDE = "tqdm==4.66.5"
DEEPSPEED = "deepspeed==0.20.3"
MOST_MEGABYTES = 500
MOST_SECONDS_TO_STOP = 5


class Ratio(NamedTuple):
    work: str
    ours: float
    theirs: float
    target: float


def seconds(*command: object, allowed: tuple[int, ...] = (0,)) -> float:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode not in allowed:
        sys.exit(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def processor_seconds(*command: object) -> float:
    before = os.times()
    seconds(*command)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])  # the children's user and system time


def in_turns(ours: tuple[object, ...], theirs: tuple[object, ...], turns: int) -> list[float]:
    """The median seconds of each command, which take turns so that drift cancels."""
    taken = [(seconds(*ours), seconds(*theirs)) for _ in range(turns)]
    return [statistics.median(side) for side in zip(*taken, strict=True)]


def peak_megabytes(*command: object, cwd: Path | None = None) -> float:
    """The resident size of the command's largest process."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, cwd=cwd)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def build(*arguments: object) -> str:
    return subprocess.check_output([KIT, "build", *map(str, arguments)], text=True).strip()


def papermill_and_nbconvert(notebook: Path, *options: str) -> float:
    running = seconds(BIN / "papermill", notebook, "out.ipynb", *options)
    return running + seconds(BIN / "jupyter", "nbconvert", "--to", "html", "out.ipynb")


def smoke() -> Iterator[Ratio]:
    """Against the release's own code and notebooks, which have fewer checks."""
    seconds("git", "-C", ROOT, "archive", "--output", Path("release.tar").absolute(), RELEASE)
    shutil.unpack_archive("release.tar", "release")
    released = "env", "-C", "release", sys.executable, "-m", "kit"
    for name in ("stock", "xla"):
        seconds(*released, "build", name)
    theirs = processor_seconds(*released, "run")
    yield Ratio(
        f"smoke, in processor time, over {RELEASE}'s", processor_seconds(KIT, "run"), theirs, 0.6
    )


def trivial() -> Iterator[Ratio]:
    notebook = Path("trivial.ipynb")
    cells = [nbformat.v4.new_code_cell("print(1 + 1)")]
    language = {"language_info": {"name": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=language), notebook)
    turns = [
        (
            seconds(KIT, "run", notebook, allowed=(5,)),
            papermill_and_nbconvert(notebook, "--kernel", "kit-stock"),
        )
        for _ in range(7)
    ]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    yield Ratio("a trivial notebook", ours, theirs, 1.0)


def step() -> Iterator[Ratio]:
    for device, stack in [("cpu", "stock"), ("xla-cpu", "xla")]:
        command = [build(stack), "-m", "benchmarks.steps", device]
        ours, theirs = map(float, subprocess.check_output(command, cwd=ROOT, text=True).split())
        yield Ratio(f"a steady step on {device}", ours, theirs, 1.03)


def script() -> Iterator[Ratio]:
    for device, stack in [("cpu", "stock"), ("xla-cpu", "xla")]:
        command = [build(stack), "-m", "benchmarks.script_steps", device]
        ours, theirs = map(float, subprocess.check_output(command, cwd=ROOT, text=True).split())
        yield Ratio(f"a script's unchecked step on {device}", ours, theirs, 1.03)
    plain = build("stock"), ROOT / "benchmarks/smol_script.py"
    seconds(*plain)  # downloads the weights
    yield Ratio("a check of SmolLM2-135M", *in_turns((KIT, "run", plain[1]), plain, 3), 2)
    plain = build("stock"), ROOT / "examples/tutorial/train.py"
    yield Ratio("a check of a tiny script", *in_turns((KIT, "run", plain[1]), plain, 7), 2)
    lora = ROOT / "tests/scripts/trainer_lora.py"
    options = "--no-checkpointing", "--optim", "adamw_torch"
    plain = "env", "PJRT_DEVICE=CPU", "TPU_SKIP_MDS_QUERY=1", build("xla"), lora, *options
    checked = KIT, "run", lora, "--device", "xla-cpu", "--", *options
    yield Ratio("a check of a LoRA Trainer on xla-cpu", *in_turns(checked, plain, 1), 3)


def watch() -> Iterator[Ratio]:
    """The job's own mean step, in runs that take turns."""
    plain = build("stock"), SIZED, "--width", 256, "--layers", 8, "--steps", 300

    def step_of(*command: object) -> float:
        printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
        return float(printed.splitlines()[-1].split()[0])

    turns = [(step_of(KIT, "watch", "--", *plain), step_of(*plain)) for _ in range(5)]
    yield Ratio("a step under kit watch", *map(statistics.median, zip(*turns, strict=True)), 1.02)


def operators() -> Iterator[Ratio]:
    """Each case of smoke, in turns, so that drift cancels."""
    for device, turns, target in [("cpu", 3, 1.3), ("xla-cpu", 1, 2)]:
        for case in (f"{model}/{device}" for model in MODELS):
            on, off = ((KIT, "run", case, "-p", f"operators={on}") for on in ("true", "false"))
            ours, theirs = in_turns(on, off, turns)
            yield Ratio(f"{case} with operators", ours, theirs, target)


def architectures() -> Iterator[Ratio]:
    """The popular ones. A row's seconds are those of its own process."""
    seconds(KIT, "run", "architectures+popular/cpu", "--out", "sweep")
    rows = json.loads(Path("sweep/results.json").read_text())["cases"][0]["architectures"]
    command = [build("stock"), "-m", "benchmarks.bare_architectures"]
    bare = float(subprocess.check_output([*command, *(r["model_type"] for r in rows)], cwd=ROOT))
    checks = sum(check["status"] != "skipped" for row in rows for check in row["checks"])
    ours = sum(row["seconds"] for row in rows)
    yield Ratio("a check of an architecture", ours / checks, bare / len(rows), 3)


def ranks() -> Iterator[Ratio]:
    """The notebook's own functions for the same steps under plain torchrun, in turns."""
    for name in ("llama-ddp", "llama-fsdp2", "qwen2-deepspeed"):
        python = build("stock", *("--with", DEEPSPEED) * name.endswith("deepspeed"))
        plain = python, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr"
        plain += "127.0.0.1", "-m", "benchmarks.plain_ranks", name
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME="lo"):
            seconds(*plain)  # in which DeepSpeed compiles its collectives
            theirs = processor_seconds(*plain)
        ours = processor_seconds(KIT, "run", f"{name}/cpu")
        yield Ratio(f"{name}/cpu, in processor time", ours, theirs, 2)


def memory() -> Iterator[Ratio]:
    """A check may take 1.3 times the plain job's, and 1 GB."""
    jobs = {
        "50M weights": ("--width", 512, "--layers", 13),
        "500M weights": ("--width", 1280, "--layers", 23, "--steps", 5),
        "4 micro-batches": ("--width", 64, "--layers", 2, "--tokens", 256, "--micro-batches", 4),
        "400 micro-batches": (
            "--width", 64, "--layers", 2, "--tokens", 256, "--micro-batches", 400, "--steps", 5,
        ),
    }  # fmt: skip
    for name, options in jobs.items():
        ours = peak_megabytes(KIT, "run", SIZED, "--", *options)
        theirs = peak_megabytes(build("stock"), SIZED, *options)
        yield Ratio(f"peak MB at {name}", ours, theirs, round(1.3 + 1024 / theirs, 2))
    ours = peak_megabytes(KIT, "run", "llama+small/cpu")
    theirs = peak_megabytes(build("stock"), "-m", "benchmarks.plain_loop", cwd=ROOT)
    yield Ratio("peak MB of llama+small/cpu", ours, theirs, 2.5)


def arithmetic() -> Iterator[Ratio]:
    command = [build("stock"), "-m", "benchmarks.arithmetic"]
    ours, theirs = map(float, subprocess.check_output(command, cwd=ROOT).splitlines()[-1].split())
    yield Ratio("float64 TFLOP of a check at Llama 2 7B's shapes, over a step's", ours, theirs, 0.1)


def stack() -> Iterator[Ratio]:
    """pip gets every wheel from disk. The kit has `stock` built, and the override in uv's cache."""
    with mock.patch.dict(os.environ, KIT_CACHE_DIR=str(Path("cache").absolute())):
        build("stock")
        shutil.rmtree(Path(build("stock", "--with", OVERRIDE, "--save", "wheels")).parents[1])
        shutil.rmtree("cache/resolutions")
        ours = seconds(KIT, "build", "stock", "--with", OVERRIDE)
    theirs = seconds(sys.executable, "-m", "venv", "env")
    theirs += seconds("env/bin/pip", "install", "--no-index", *Path("wheels").glob("*.whl"))
    yield Ratio("a stack with one override", ours, theirs, 0.1)


def report() -> Iterator[Ratio]:
    """Two shards, each holding copies of one real case, with its page and notebook."""
    seconds(KIT, "run", "bert/cpu", "--out", "one")
    taken, megabytes = {}, 0.0
    for count in (200, 2000):
        shards = [_shard(Path("one"), Path(f"{count}-{part}"), count // 2) for part in "ab"]
        started = time.perf_counter()
        megabytes = peak_megabytes(KIT, "report", *shards, "--out", f"merged-{count}")
        taken[count] = time.perf_counter() - started
    yield Ratio("merging 2,000 cases, against 200", taken[2000], taken[200], 12)
    yield Ratio("its memory in MB, against the limit", megabytes, MOST_MEGABYTES, 1)


def _shard(source: Path, folder: Path, count: int) -> Path:
    run = json.loads((source / "results.json").read_text())
    template, run["cases"] = json.dumps(run["cases"][0]), []
    for name in (f"model-{folder.name}-{number}" for number in range(count)):
        run["cases"].append(
            json.loads(template.replace("bert/", f"{name}/").replace("bert@", f"{name}@"))
        )
        copy = folder / f"cases/{name}@cpu@stock"
        shutil.copytree(source / "cases/bert@cpu@stock", copy, copy_function=os.link)
    (folder / "results.json").write_text(json.dumps(run))
    return folder


def history() -> Iterator[Ratio]:
    """Nights of 50 copies of one real case."""
    seconds(KIT, "run", "bert/cpu", "--out", "one")
    nights = write_nights(Path("one"), Path("nights"), 365)
    few, year = (seconds(KIT, "history", *nights[:n], "--out", f"history-{n}") for n in (36, 365))
    yield Ratio("the history of 365 runs of 50 cases, against 36", year, few, 12)


def write_nights(source: Path, folder: Path, count: int) -> list[Path]:
    """A package moves each night, and each week another case fails for three."""
    run = json.loads((source / "results.json").read_text())
    real = run["cases"][0]
    wrong = [real["checks"][0] | {"status": "failed", "measured": 1}, *real["checks"][1:]]
    nights = [folder / str(date(2026, 1, 1) + timedelta(night)) for night in range(count)]
    for night, path in enumerate(nights):
        packages = real["packages"] | {"nightly-build": f"1.{night}"}
        cases = [real | {"id": f"model-{n}/cpu@stock", "packages": packages} for n in range(50)]
        if night % 7 > 3:
            cases[night // 7 % 50] |= {"status": "failed", "checks": wrong}
        path.mkdir(parents=True)
        changed = {"started": f"{path.name}T03:00:00+00:00", "cases": cases}
        (path / "results.json").write_text(json.dumps(run | changed))
    return nights


def stop() -> Iterator[Ratio]:
    """The suite smoke, while its kernels import, and while they compile."""
    taken = []
    for number, after in [(signal.SIGINT, 4), (signal.SIGTERM, 20)]:
        run = subprocess.Popen([KIT, "run"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        time.sleep(after)
        started = time.perf_counter()
        run.send_signal(number)
        if run.wait() != 130:
            sys.exit(f"After {number.name} the run exited with {run.returncode}.")
        taken.append(time.perf_counter() - started)
    yield Ratio("stopping, against the limit", max(taken), MOST_SECONDS_TO_STOP, 1)


def main() -> int:
    all_of_them = (
        smoke,
        trivial,
        step,
        script,
        watch,
        operators,
        architectures,
        ranks,
        memory,
        arithmetic,
        stack,
        report,
        history,
        stop,
    )
    benchmarks = {w.__name__: w for w in all_of_them}
    if unknown := set(sys.argv[1:]) - set(benchmarks):
        sys.exit(f"Unknown: {', '.join(unknown)}. Valid: {', '.join(benchmarks)}.")
    build("stock")
    build("xla")
    missed = False
    for name in sys.argv[1:] or benchmarks:
        # Beside the checkout, since uv can link files only within one disk.
        with tempfile.TemporaryDirectory(dir=ROOT / "outputs") as folder:
            os.chdir(folder)
            for work, ours, theirs, target in benchmarks[name]():
                met = ours / theirs <= target
                verdict = f"{'meets' if met else 'MISSES'} {target}x"
                print(f"{work}: {ours:.4g} / {theirs:.4g} = {ours / theirs:.3f}x, {verdict}")
                missed |= not met
            os.chdir(ROOT)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
