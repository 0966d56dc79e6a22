"""A failing call as a script for the vendor: shrunk, written, and offered only if it fails too."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import metadata

from kit.devices import Device
from kit.records import write_record
from kit.replay.operators.bench import unobserved
from kit.replay.operators.calls import Call, NotComparedError
from kit.replay.operators.examiner import Examiner
from kit.replay.operators.kinds import OpKind, kind_of
from kit.replay.operators.measures import Reading
from kit.replay.operators.reference import true_results
from kit.replay.operators.shrinking import shrunk
from kit.replay.operators.survey import Reproducer
from kit.watcher.operators.confirming import shows_fault
from kit.watcher.operators.keeping import SCRIPT
from kit.watcher.operators.made_up import made_up_call
from kit.watcher.operators.source import ScriptSource, sources

_MOST = 3  # places, since each takes a process
_SMALL = 96  # elements, of all of a call's tensors
_FEWEST_DRAWS = 1 << 18
_LARGEST = 1 << 24
_DRAWS = 3  # of made-up numbers, since a fault may show on few elements


def reproducers(examiner: Examiner) -> dict[str, Reproducer | str]:
    """Return a script for each of the worst places, or why there is none."""
    faults = examiner.survey.faults
    places = sorted(
        faults.keys() & examiner.examples.keys(), key=lambda p: -faults[p].reading.share
    )
    return {place: reproducer(examiner, place) for place in places[:_MOST]}


def reproducer(examiner: Examiner, place: str) -> Reproducer | str:
    fault = examiner.survey.faults[place]
    write_record("progress", f"Shrinking a call of {fault.operator}")
    try:
        return _reproducer(examiner, examiner.examples[place], fault.reading)
    except Exception as error:  # the verdict stands without one
        return f"No script shows it: making one raised {type(error).__name__}."


def versions(modules: Iterable[str]) -> str:
    """Return the versions of torch, and of the packages of those modules that are loaded."""
    owners = metadata.packages_distributions()
    loaded = [module.partition(".")[0] for module in ("torch", *modules) if module in sys.modules]
    packages = dict.fromkeys(package for module in loaded for package in owners.get(module, ()))
    return ", ".join(f"{package} {metadata.version(package)}" for package in packages)


def _reproducer(examiner: Examiner, call: Call, reading: Reading) -> Reproducer | str:
    """Write a script, on made-up numbers if they show the fault: a run's own must stay private."""
    failing = partial(_failing, examiner, reading)
    if not (own := failing(call)):
        if call.whole_shapes:
            return "No script shows it: it needs the whole call, of which only a sample was kept."
        return "No script shows it, since the same call is right when it is made alone."
    for other in _stand_ins(call):
        if whole := failing(other):
            if isinstance(shown := _shown(examiner, reading, other, whole, True), Reproducer):
                return shown
            break
    return _shown(examiner, reading, call, own, False)


def _stand_ins(call: Call) -> Iterator[Call]:
    for seed in range(_DRAWS):
        try:
            with unobserved():
                other = made_up_call(call, seed)
                true_results(other)  # the CPU refuses a wrong index, which may bring a device down
        except (RuntimeError, IndexError, NotComparedError):
            continue
        yield other


def _failing(examiner: Examiner, reading: Reading, call: Call) -> tuple[Call, Reading] | None:
    try:
        made = examiner.bench.once(call)
        with unobserved():
            readings = examiner.judge.alone(made, with_saved=True)
    except (RuntimeError, NotComparedError):
        return None
    # With room to spare, as far as the whole call had it.
    least = min(1.5, (1 + reading.share) / 2)
    same = [r for r in readings if r.result == reading.result and r.share > least]
    return (made, same[0]) if same else None


def _shown(
    examiner: Examiner, reading: Reading, call: Call, whole: tuple[Call, Reading], is_made_up: bool
) -> Reproducer | str:
    device, failing = examiner.bench.device, partial(_failing, examiner, reading)
    down_to = _FEWEST_DRAWS if kind_of(call) is OpKind.RANDOM else _SMALL
    small = shrunk(call, lambda candidate: bool(failing(candidate)), down_to)
    made, found = failing(small) or whole
    if made.elements > _LARGEST:
        return "No script shows it, since it needs tensors that are too large to attach."
    with unobserved():
        scripts = list(sources(made, found, examiner.judge, device))
    for script in scripts:
        files = {SCRIPT: script.text.encode(), **script.data}
        with unobserved():
            output = shows_fault(files, device.serves_one_process)
        if output:
            return Reproducer(files, _issue(found, device, script, output, is_made_up), is_made_up)
    return "No script is offered: one that needs only torch and the back end did not show it."


def _issue(
    reading: Reading, device: Device, script: ScriptSource, output: str, is_made_up: bool
) -> str:
    origin = "made up, in the likeness of" if is_made_up else "from"
    facts = ", ".join(f"{key}: {value}" for key, value in device.describe().items())
    attached = f" It reads {', '.join(script.data)}, which is attached." if script.data else ""
    return (
        f"{script.title}\n\n{reading.text} The inputs are {origin} a real step.{attached}\n\n"
        f"Versions: {versions(device.vendor_modules)}\nDevice: {facts}\n\n"
        f"```python\n{script.text}```\n\nIt prints:\n\n```\n{output}\n```\n"
    )
