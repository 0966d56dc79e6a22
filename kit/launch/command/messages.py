"""What a kernel asks of a command's processes, and what they tell it. Standard library only."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kit.errors import KitError
from kit.watcher.plan import Plan

if TYPE_CHECKING:
    from kit.checks.outcome import Outcome

REQUEST_FILE = "command.pickle"  # in the channel's folder
OWN_NEED = (
    "The kit needs memory of its own, so that shows nothing against the script. If it runs without "
    "the kit, lower -p budget_gb, or give -p equivalences=false."
)


@dataclass(frozen=True)
class Request(Plan):
    """One start of a `script`, a `module` or a shell's `command`."""

    script: str
    arguments: list[str]
    device: str
    module: str = ""
    command: str = ""
    seed: int = 0
    values: dict[str, Any] = field(default_factory=dict)  # for a notebook's own parameters
    ranks: int | None = None  # under torchrun
    rendezvous: dict[str, Any] = field(default_factory=dict)
    stall_timeout: float = 300

    @property
    def name(self) -> str:
        """The subject of a sentence. A command's text may hold a secret."""
        return os.path.basename(self.script) or self.module or "The command"


@dataclass(frozen=True)
class Startup:
    """What a process must know of the case's interpreter and device before it imports torch."""

    prefix: str  # sys.prefix
    variables: dict[str, str]
    vendor_modules: tuple[str, ...]


# A process sends each of these, a rank's Beat or a rank's KitError, as (its id, the message).


@dataclass
class Joined:
    rank: int
    job: str  # the same for all its ranks
    ranks_here: range  # on this node, as far as this one knows


@dataclass
class TrainingBegan:
    has_shared_weights: bool


@dataclass
class Ended:
    """The process trains no more. With no `outcome` it never did, and `error` may say why."""

    program: str
    outcome: Outcome | None = None
    error: KitError | None = None
    is_stopped: bool = False  # it waits to be killed, or for its id to be broadcast
    outermost: str = ""  # the first Python program on the way from the shell to it
    is_main: bool = True  # or a part of another Python program, as a worker is


@dataclass
class Crashed:
    """A process that does not train has failed, which the command may or may not survive."""

    error: KitError
    parent: int | None  # None, unless a Python process of the command's is above it
