"""What one process has found so far, as a file that is replaced whole."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from kit.fields import read_as
from kit.results import CaseResult, to_json
from kit.textfiles import write_atomically

FOLDER_VARIABLE = "KIT_JOB"  # the run's folder, for each Python process under `kit watch`
_PARTS = "processes"


@dataclass
class Part:
    case: CaseResult
    started: float  # since the epoch
    host: str = ""
    process: int = 0
    rank: int = 0
    ranks: int = 1
    steps: int = 0
    has_ended: bool = False
    # Of the weights that ranks share, by the number of the step. Under DDP they must be equal.
    digests: dict[str, str] = field(default_factory=dict)
    must_agree: bool = False
    has_origin: bool = False  # it has found the operator that made a NaN


def write_part(part: Part, folder: Path) -> None:
    path = folder / _PARTS / f"{part.started:.6f}-{part.process}.json"
    write_atomically(path, [json.dumps(to_json(part, keep_nan=True))])


def read_parts(folder: Path) -> list[Part]:
    """Return them by rank, and then in the order in which they began."""
    paths = (folder / _PARTS).glob("*.json")
    parts = [read_as(Part, json.loads(path.read_bytes()), path.name) for path in paths]
    return sorted(parts, key=lambda part: (part.rank, part.started))
