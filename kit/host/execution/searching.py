"""The `kit bisect` command that goes on from a case that went wrong."""

from __future__ import annotations

import shlex
from contextlib import suppress
from pathlib import Path

from kit.errors import InputError, KitError
from kit.host.execution.chance import is_unsteady
from kit.host.execution.environments import Built
from kit.host.execution.folder import case_folder
from kit.host.execution.tracebacks import NOTEBOOK, OWN
from kit.host.planning.plan import Job
from kit.host.stacks import Environment
from kit.host.stacks.direct import recorded_url
from kit.results import MATCHES_PINNED, CaseResult, Status
from kit.textfiles import write_atomically

UNKNOWN_GOOD = "GOOD_RUN_OR_PINS"


def bisect_command(job: Job, result: CaseResult, before: Built | None, run: Path) -> str:
    """Return the search from the stack before the overrides, if that was good, to this run."""
    failed = [c.name for c in result.checks if c.status is Status.FAILED and not is_unsteady(c)]
    is_own = bool(result.frames) and result.frames[-1].package in (OWN, NOTEBOOK)
    crashed = bool(result.frames) and (bool(result.moved) or not is_own)
    if not (failed or crashed):
        return ""
    old_faults = result.sides.wrong_in_both if result.sides else []
    new_faults = [name for name in failed if name not in old_faults]
    good = UNKNOWN_GOOD
    if result.moved and (new_faults or not failed) and not isinstance(before, KitError):
        good = str(run / case_folder(result.id) / "before.txt")
        write_atomically(Path(good), [f"{line}\n" for line in _pins(result, before)])
    # A check that shows a fault says more than one that shows a change.
    check = min(new_faults or failed, key=lambda name: name == MATCHES_PINNED, default=None)
    words = shlex.split(job.rerun_as_pinned)[2:]
    place = 2 if words[0].startswith("-") else 1  # after the case, -m MODULE or --command TEXT
    sides = ["--good", good, "--bad", str(run), *(["--check", check] if check else [])]
    return shlex.join(["kit", "bisect", *words[:place], *sides, *words[place:]])


def _pins(result: CaseResult, before: Environment | None) -> list[str]:
    """Return the pins that undo the overrides. A script keeps what --with only adds."""
    pins = []
    for package in result.moved:
        name = package.name
        version = before.packages.get(name) if before else package.pinned
        if before and name in before.direct:
            with suppress(InputError):
                pins.append(f"{name} @ {recorded_url(before.direct[name])}")
        elif version:
            pins.append(f"{name}=={version}")
    return pins
