"""What the kernel asks of the sweep's process, and how rows are kept. It needs no torch."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from kit.devices.info import DeviceInfo
from kit.fields import read_as
from kit.results import Architecture, to_json

BUILT, RUNS = "built", "runs"
PLACE = "place.txt"  # in a row's folder
STEP_CHECKS = (RUNS, "outputs", "gradients", "updates", "buffers", "operators")


@dataclass(frozen=True)
class SweepRequest:
    device: str
    types: str | None
    part: tuple[int, int]
    precision: str
    seed: int
    operators: bool | None
    row_seconds: float
    row_gigabytes: float
    folder: Path  # has a folder for each row
    switches: bool | None = None
    samples: int | None = None


@dataclass
class ChosenRows:
    """What the sweep's process is about to run, and on what."""

    device: DeviceInfo
    types: list[str]
    named: list[str]  # by the user, who so expects a verdict


@dataclass
class SavedRow:
    """A row so far. Its process may be killed at any moment."""

    row: Architecture
    doing: str = BUILT  # the check that is under way; nothing once it has ended
    was_cut: bool = False  # by a crash or a limit, so a resumed sweep tries it again
    workarounds: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        path = _file(folder, self.row.model_type)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(to_json(self)), encoding="utf-8")
        path.with_suffix(".part").replace(path)

    @staticmethod
    def read(folder: Path, model_type: str) -> SavedRow:
        if not (path := _file(folder, model_type)).exists():
            return SavedRow(Architecture(model_type))
        saved: SavedRow = read_as(SavedRow, json.loads(path.read_bytes()), "row")
        return saved


def _file(folder: Path, model_type: str) -> Path:
    return folder / model_type / "row.json"
