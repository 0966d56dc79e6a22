"""Running code on the Gaudi stand-in, and reading what it recorded."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GAUDI = Path(__file__).with_name("gaudi")


def in_fresh_process(function, *arguments, path=(), **variables):
    """Call a test module's function in a new interpreter, since a device opens once in each."""
    call = "import gc; gc.set_threshold(100_000)\n"  # takes a fifth off importing torch
    call += f"from {function.__module__} import {function.__name__} as f; f(*{arguments!r})"
    inherited = [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*path, ROOT, *inherited]))
    done = subprocess.run(
        [sys.executable, "-c", call],
        env=without_gaudi_settings() | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def without_gaudi_settings():
    return {name: value for name, value in os.environ.items() if not name.startswith("PT_HPU_")}


def declare_entry_point(folder, group, line, package="example"):
    """What an installer leaves behind. Put `folder` on the path."""
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{line}\n")
    return folder


def recorded_events(folder):
    """For each process that imported the stand-in, by its id: what it did, in order."""
    return {int(path.stem): path.read_text().splitlines() for path in folder.glob("*.events")}


def unmarked_steps(events):
    """The updates that lack a step mark between the backward pass and them, or right after them."""
    problems, last_backward = [], None
    for place, event in enumerate(events):
        if event == "backward":
            last_backward = place
        elif event == "update":
            if last_backward is None or "mark_step" not in events[last_backward:place]:
                problems.append(f"event {place}: no mark after the backward pass")
            if events[place + 1 : place + 2] != ["mark_step"]:
                problems.append(f"event {place}: no mark after the update")
    return problems
