"""The channel from a notebook to the runner: JSON lines, flushed one by one.

A crash keeps the evidence so far. Outside the runner there is no channel, and nothing is written.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kit.results import Blame, Check, Location, Scope, Timing, from_json, to_json

RECORDS_VARIABLE = "KIT_RECORDS"
FILES_VARIABLE = "KIT_FILES"  # a folder for the files that a case's report links to
PINNED_VARIABLE = "KIT_PINNED"  # what the stack before the overrides computed

Kind = Literal[
    "declared", "device", "scope", "parameters", "check", "timing", "workaround", "progress",
    "location", "blame", "closing",
]  # fmt: skip


def write_record(kind: Kind, value: Any = None) -> None:
    if path := os.environ.get(RECORDS_VARIABLE):
        line = json.dumps({"kind": kind, "value": to_json(value)})
        with open(path, "a", encoding="utf-8") as file:
            file.write(line + "\n")


@dataclass
class Evidence:
    """All that a notebook has recorded so far."""

    declared: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)  # in order; a name may come twice
    device: dict[str, str] = field(default_factory=dict)  # "name" is the adapter that was opened
    scope: Scope | None = None
    parameters: dict[str, Any] = field(default_factory=dict)  # values that the size filled in
    timing: Timing | None = None
    workarounds: list[str] = field(default_factory=list)
    location: Location | None = None
    blame: Blame | None = None
    progress: str = ""
    closed: bool = False


def read_evidence(path: Path) -> Evidence:
    evidence = Evidence()
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    # A line with no end is still being written, or was cut off by a crash.
    for line in text.split("\n")[:-1]:
        record = json.loads(line)
        _add(evidence, record["kind"], record["value"])
    return evidence


def _add(evidence: Evidence, kind: Kind, value: Any) -> None:
    match kind:
        case "declared":
            evidence.declared += [name for name in value if name not in evidence.declared]
            evidence.closed = False
        case "check":
            evidence.checks.append(from_json(Check, value))
        case "device":
            evidence.device = value
        case "scope":
            evidence.scope = from_json(Scope, value)
        case "parameters":
            evidence.parameters.update(value)
        case "timing":
            evidence.timing = from_json(Timing, value)
        case "workaround" if value not in evidence.workarounds:
            evidence.workarounds.append(value)
        case "location":
            evidence.location = from_json(Location, value)
        case "blame":
            evidence.blame = from_json(Blame, value)
        case "progress":
            evidence.progress = value
        case "closing":
            evidence.closed = True
