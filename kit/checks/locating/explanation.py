"""What a notebook shows when parity fails: the module at fault, a plot and a reproducer."""

from __future__ import annotations

import os
from collections.abc import Callable

from kit.checks import table
from kit.checks.display import NOTHING_DIFFERS, Explanation
from kit.checks.locating.locate import Located, locate
from kit.checks.locating.plots import depth_plot
from kit.checks.locating.reproducer import NoReproducerError, write_reproducer
from kit.checks.replay.parity import first_failing_step
from kit.devices import Device
from kit.records import FILES_VARIABLE, write_record
from kit.replay import state
from kit.results import Location, Status
from kit.watcher.evidence import Evidence
from kit.watcher.operators.keeping import SCRIPT, case_folder

BY_BLOCK = "Each block was replayed from its own inputs, so a failing place names the wrong one."


def explain(evidence: Evidence) -> Explanation:
    """Name the first module whose inputs agree with float64 and whose result does not.

    It costs nothing unless a check fails. Then the model trains again, up to that step.

        checks.explain(experiment)  # The first wrong module is layers.0.mlp (Linear), backward, …
    """
    if first_failing_step(evidence.parity) is None:
        return Explanation(NOTHING_DIFFERS)
    if evidence.blocks is not None:
        return Explanation(BY_BLOCK)
    if (blame := table.run_one("compiler", evidence)).status is Status.FAILED:
        return Explanation(blame.detail)  # no hook sees inside compiled code
    write_record("progress", "Locating the fault")
    return explain_search(lambda: locate(evidence), evidence.device)


def explain_search(search: Callable[[], Located | None], device: Device) -> Explanation:
    try:
        located = search()
        if located is None:
            return Explanation(
                "No module is at fault: look at the code between them, the loss and the step."
            )
        location = _describe(located)
        write_record("location", location)
        if located.step.unrepeatable:
            text = f"{location.detail} No script shows it alone, since {located.step.unrepeatable}."
            return Explanation(text, depth_plot(located))
        folder = case_folder()
        script = folder / "reproducer" / SCRIPT
        location.detail += f" {write_reproducer(device, located, script.parent)}"
    except NoReproducerError as error:
        location.detail += f" {error}"
        write_record("location", location)
        return Explanation(location.detail, depth_plot(located) if located else None)
    # The verdict is already on record. A failed search must not turn it into a crash.
    except Exception as error:
        return Explanation(f"The search for the fault stopped: {type(error).__name__}: {error}")
    location.reproducer = str(script.relative_to(folder))
    write_record("location", location)
    shown = location.reproducer if FILES_VARIABLE in os.environ else script
    text = f"{location.detail} {shown} shows it without the kit."
    return Explanation(text, depth_plot(located))


def _describe(located: Located) -> Location:
    kind = type(state.modules(located.step.twin.initial)[located.module]).__name__
    name, result = located.module or "model", located.culprit.result
    assert result is not None
    detail = (
        f"The first wrong module is {name} ({kind}), {located.direction}, at step "
        f"{located.step.number}: its inputs agree with float64, and its result is off by "
        f"{result.error:.2g} (limit {result.limit:.2g})."
    )
    return Location(name, located.direction, detail)
