"""Asking a device about itself in a short child process.

A TPU belongs to one process at a time, so a notebook that launches others must never open it.
"""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from kit.devices import Device, device_class, open_device
from kit.errors import KitError
from kit.launch.process import run_supervised
from kit.records import RECORDS_VARIABLE
from kit.teardown import describe_status, read_tracebacks

Answer = TypeVar("Answer")


@dataclass
class Facts:
    name: str
    torch_device: Any
    description: dict[str, str]
    own_memory: float | None
    workarounds: list[str]
    variables: dict[str, str]  # what opening the device put in the environment


class SurveyedDevice(Device):
    """Stands for a device in the report. It holds no hardware and computes nothing."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.name = facts.name  # type: ignore[misc]
        self.always_checks_operators = device_class(facts.name).always_checks_operators  # type: ignore[misc]
        super().__init__()
        for sentence in facts.workarounds:
            self.report_workaround(sentence)

    def open(self, count: int) -> Any:
        return self.facts.torch_device

    def describe(self) -> dict[str, str]:
        return self.facts.description

    def own_memory(self) -> float | None:
        return self.facts.own_memory


def survey(
    name: str, count: int, question: Callable[[Device], Answer]
) -> tuple[SurveyedDevice, Answer]:
    """Open the device in a child, and call `question` there."""
    device_class(name)  # a misspelt name needs no child
    variables = {key: value for key, value in os.environ.items() if key != RECORDS_VARIABLE}
    with tempfile.TemporaryDirectory(prefix="kit-survey-") as folder:
        asked, answered = Path(folder, "question"), Path(folder, "answer")
        asked.write_bytes(cloudpickle.dumps((name, count, question)))
        ended = run_supervised(
            [sys.executable, "-m", __name__, asked, answered],
            environment=variables,
            work_is_done=answered.exists,
        )
        if not answered.exists():
            raised = "".join(f" {found.exception}" for found in read_tracebacks(ended.output)[-1:])
            raise RuntimeError(
                f"The process that opened {name} {describe_status(ended.returncode)}."
                f"{raised or ended.output[-2000:]}"
            )
        reply = pickle.loads(answered.read_bytes())
    if isinstance(reply, KitError):
        raise reply
    facts, answer = reply
    return SurveyedDevice(facts), answer


def reply_to(name: str, count: int, question: Callable[[Device], Any]) -> Any:
    before = dict(os.environ)
    try:
        device = open_device(name, count)
        answer = question(device)
    except KitError as error:
        return error
    changed = {key: value for key, value in os.environ.items() if before.get(key) != value}
    description, memory = device.describe(), device.own_memory()
    return Facts(
        name, device.torch_device, description, memory, device.workarounds, changed
    ), answer


if __name__ == "__main__":
    # Imported by name, so that the parent can unpickle the classes.
    from kit.launch import survey as module

    reply = module.reply_to(*pickle.loads(Path(sys.argv[1]).read_bytes()))
    Path(sys.argv[2]).write_bytes(pickle.dumps(reply))
