"""The evidence: what a run showed. It is all that a check reads, however the run was started."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kit.errors import AbsentError
from kit.replay.team import Team
from kit.results import Finding, Timing

if TYPE_CHECKING:
    from kit.devices import Device
    from kit.replay.compiling.account import Compilation
    from kit.replay.derivatives.verdict import Verdict
    from kit.replay.layout import Placement
    from kit.replay.operators.survey import Survey
    from kit.replay.parity import Parity
    from kit.replay.twin import Repeatable
    from kit.watcher.probes.driver import Driver
    from kit.watcher.probes.flow import Flows
    from kit.watcher.probes.lapses import Lapse
    from kit.watcher.probes.loaders import Pass
    from kit.watcher.probes.targets import Targets
    from kit.watcher.probes.weights import Weights
    from kit.watcher.ranks.spread import Spread
    from kit.watcher.recipe.evaluation import HeldOut
    from kit.watcher.recipe.saving import Reloaded
    from kit.watcher.resumed import Resumed
    from kit.watcher.shares import Window
    from kit.watcher.timing import TimedSteps
    from kit.watcher.trainer.runs import TrainerRuns

EQUIVALENCES_OFF = AbsentError("It was off. -p equivalences=true turns it on.", off=True)
_ALONE = "One process trains."
_NO_TRAINER = "It needs runs of its own, which bert-trainer and llama-trainer make."
# Why a part is absent, unless the workload gives a reason of its own.
_REASONS = {
    "windows": "The references call the recipe's own step, which scales the loss as it likes.",
    "evaluated": "The kit has no held-out rows for this run.",
    "reloaded": "The kit does not save this run's model.",
    "reported": "This run computes no metric through a library.",
    "compilation": "Nothing calls torch.compile.",
    "upgrade": "No pin was overridden.",
    "spread": _ALONE,
    "single": _ALONE,
    "max_norm": _ALONE,
    "rank_sums": _ALONE,
    "resumed": "The kit does not stop and resume this run.",
    "trainer": _NO_TRAINER,
}


@dataclass(frozen=True)
class Later:
    """A part that takes a pass of its own, which runs when a check first reads it."""

    gather: Callable[[], Any]


@dataclass
class World:
    """The ranks that were asked for, and what those that answered say of themselves."""

    ranks: int
    nodes: int | None  # None where a host's name does not tell the nodes apart
    sizes: list[int] = field(default_factory=list)  # by rank: of its world
    hosts: list[str] = field(default_factory=list)


Epoch = list[list[int]]  # one rank's batches, each as the ids of its rows


@dataclass
class RowIds:
    """Which of the ids from 0 to `rows` - 1 each rank read."""

    rows: int
    epochs: dict[str, list[list[Epoch]]]  # by data set and rank


@dataclass
class RankSums:
    """What the device's own all-reduce made of each rank's number, counted from 1."""

    totals: list[float]  # by rank; none if it never completed
    distinct_runs: int = 0  # in which the ranks then waited, by XLA's log


@dataclass
class Single:
    """Steps that are meant to be those of one process on all ranks' rows."""

    parities: dict[str, Parity]  # by a label for the run's places, as "SGD"
    precision: str  # that was asked for
    windows: list[Window] = field(default_factory=list)  # whose labels should all count alike
    misplaced: list[Finding] = field(default_factory=list)  # those of `placement`
    gaps: list[str] = field(default_factory=list)  # why a step could not be replayed


class Evidence:
    """Hold what a run showed, part by part.

    Each part is given as its value, as `Later`, or as the `AbsentError` that says why there is
    none. Reading an absent part raises that, and the check then reports the reason.

        def slow_steps(evidence):
            slowest = Finding("the slowest step", max(evidence.timed.seconds), limit=0.5)
            return judge("slow-steps", [slowest], "No step takes over half a second.")
    """

    # Of the checked steps.
    parity: Parity  # each tensor's distance from float64
    survey: Survey  # each operator's
    derivatives: list[Verdict]  # each hand-written or compiled backward pass, against its forward
    windows: list[Window]  # how much each micro-batch counted
    step: Repeatable  # one of them, which the CPU can take again
    subject: Any  # its model and batch, once an equivalence has found them
    spread: Spread  # how they were shared among ranks
    rank_sums: RankSums
    targets: Targets  # the token that each position of a language model was taught

    weights: Weights  # which get a gradient, and which an optimizer
    flows: Flows  # where gradients stop
    loss_inputs: list[Lapse]

    # Of the whole run.
    clearing: list[Lapse]
    clipping_order: list[Lapse]
    modes: list[Lapse]
    evaluations: list[Lapse]
    schedules: list[Lapse]
    timed: TimedSteps
    losses: dict[str, float]  # by place, as "loss at step 3"
    origin: str  # of the first loss that is not finite
    non_finite: dict[str, int]  # how many values of each weight and buffer, at the end
    placement: Placement
    compilation: Compilation
    driver: Driver  # the trainer, with the script's options
    epochs: list[Pass]  # over the loaders that it trained on

    # Of a workload that knows what its ranks are meant to do.
    world: World
    row_ids: RowIds
    single: Single
    max_norm: float  # 0: it does not clip

    # Of passes that only some workloads can make.
    evaluated: HeldOut
    reported: dict[str, float]  # the `accuracy` and `rows` that a library finds for them
    reloaded: Reloaded
    resumed: list[Resumed]
    trainer: TrainerRuns
    pieces: dict[str, tuple[float, float]]  # under SPMD: the share that a device holds, and is due
    upgrade: Any  # a kit.checks.upgrade.changes.Upgrade
    rerun: Callable[[str], Any]  # takes the steps with another back end of torch.compile
    trace: Callable[[int, bool], Any]  # takes a step with every module watched

    def __init__(self, device: Device, team: Team | None = None, **parts: Any) -> None:
        self.device, self.team = device, team or Team()
        self.phases: list[int] = []  # the first steps of later phases, which have new weights
        self.blocks: list[str] | None = None  # the modules that were replayed, if not all
        self.seeded_alike = False  # the ranks were given one seed
        self.gaps: dict[str, list[str]] = defaultdict(list)  # what a check cannot see, by its name
        self.timing: Timing | None = None
        self.observed: dict[str, str] = {}  # how it trains, for the report
        self.caveats: list[str] = []
        self.warnings: list[str] = []
        self.crash: Exception | None = None  # of a pass
        self._pending: dict[str, Later | AbsentError] = {}
        self.add(**parts)

    def add(self, **parts: Any) -> None:
        for name, part in parts.items():
            vars(self).pop(name, None)
            (self._pending if isinstance(part, Later | AbsentError) else vars(self))[name] = part

    def has(self, name: str) -> bool:
        """Return whether the part is there, or can be gathered."""
        return self.is_gathered(name) or isinstance(self._pending.get(name), Later)

    def is_gathered(self, name: str) -> bool:
        return name in vars(self)

    def warn(self, sentence: str) -> None:
        """Report something that right programs show too, and so fails no check."""
        if sentence not in self.warnings:
            self.warnings.append(sentence)

    def gather(self, name: str) -> Any:
        """Return the part, after the pass that it takes. Reading the attribute does the same."""
        part = self._pending.get(name)
        if isinstance(part, Later) and not self.is_gathered(name):
            try:
                self.add(**{name: part.gather()})
            except Exception as error:
                self.crash = error
                raise
        if self.is_gathered(name):
            return vars(self)[name]
        if isinstance(part, AbsentError):
            raise copy(part)  # or the one would keep each reader's frames alive
        if name in _REASONS or name in Evidence.__annotations__:
            raise AbsentError(_REASONS.get(name, f"This run shows no {name}."))
        raise AttributeError(f"The evidence has no part {name!r}.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.gather(name)
