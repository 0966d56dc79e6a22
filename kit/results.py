"""What a run found: the records behind results.json, the reports and the exit code."""

from __future__ import annotations

import dataclasses
import enum
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

FORMAT = 1


class Status(str, enum.Enum):
    """Declared worst first."""

    FAILED = "failed"
    ERROR = "error"
    UNVALIDATED = "unvalidated"
    KNOWN = "known"
    PASSED = "passed"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=list(Status).index, default=Status.UNVALIDATED)


MEASURED = (Status.FAILED, Status.KNOWN, Status.PASSED)
MATCHES_PINNED = "matches-pinned"
WARMUP_GRAPHS = "warm-up graphs"
COMPILE_CHECKS = ("compiled", "compiler")  # only of a case that uses torch.compile
UNCOMPILED = "uncompiled"  # in place of a back end of torch.compile
# The table of checks, by group. Each has the part of the evidence that it cannot do without.
CHECK_GROUPS = {
    "replay": {
        "outputs": "parity", "gradients": "parity", "updates": "parity", "buffers": "parity",
        "dropout": "parity", "operators": "survey",
    },
    "logic": {
        "derivative": "derivatives", "trained": "weights", "loop": "clearing", "objective": "flows",
        "labels": "targets", "data": "epochs",
    },
    "training": {
        "accumulation": "windows", "placement": "placement", "finite": "losses",
        "recompiles": "timed", "fallbacks": "timed", "learns": "evaluated",
        "accuracy": "evaluated", "checkpoint": "reloaded", "metric": "reported",
        "resume": "resumed",
    },
    "compiling": {"compiled": "compilation", "compiler": "compilation"},
    "ranks": {
        "ranks-agree": "spread", "shards": "spread", "sharded": "", "matches-single": "single",
        "clipping": "max_norm", "all-reduce": "rank_sums",
    },
    "trainer": dict.fromkeys(
        ["trainer-update", "short-window", "logged-loss", "samples-seen", "precision", "schedule",
         "evaluation", "weight-decay"], "trainer",
    ),
    "upgrade": {MATCHES_PINNED: "upgrade"},
    "equivalences": dict.fromkeys(
        ["causal", "padding", "attention", "checkpointing", "cache", "packing", "loss", "reload",
         "merge"], "step",
    ),
}  # fmt: skip
# Those of the runner, and of the workloads that judge no training step.
_OTHER_CHECKS = """
    clean-exit built runs forward backward in-place layouts large
    same-batches not-forked workers-exit
    initialization process-execution split-list split-tuple split-dict split-tensor split-evenly
    split-dataset rng-sync data-loader training breakpoint-trigger reinstantiated-state
    description model loader arithmetic functions seed autocast saving counters memory libraries
    process-group compile
"""
# So that a misspelt --allow is refused before a run.
CHECK_NAMES = frozenset(_OTHER_CHECKS.split()).union(*CHECK_GROUPS.values())
ALLOWED, OFF, NOT_JUDGED, DOES_NOT_APPLY = "allowed", "off", "not judged", "does not apply"


@dataclass
class Finding:
    """One place at which a check went wrong. A known fault must explain every finding."""

    where: str
    measured: float | None = None
    limit: float | None = None
    # Further measurements that tell one fault from another, such as the scale of an update.
    evidence: dict[str, float | None] = field(default_factory=dict)
    exception: str | None = None  # "TypeName: message"
    detail: str = ""
    known: str | None = None  # the id of the entry that explains it; set by the runner
    unjudged: bool = False  # the kit could not judge this place, so it accuses nobody


def share_of_limit(finding: Finding) -> float:
    """Return the measurement as a share of its limit. Above 1 fails."""
    measured, limit = finding.measured, finding.limit
    if measured is None or limit is None or not (math.isfinite(measured) and math.isfinite(limit)):
        return math.inf
    if limit > 0:
        return measured / limit
    return math.inf if measured > limit else 0.0


@dataclass
class Check:
    """One named measurement. It passes, and is true, while `measured` is at most `limit`."""

    name: str
    status: Status
    measured: float | None = None
    limit: float | None = None
    where: str = ""
    detail: str = ""
    findings: list[Finding] = field(default_factory=list)
    # False for a skip that leaves nothing unmeasured, such as recompiles where nothing compiles.
    applicable: bool = True
    # What a passing check let through, for a comparison of runs. `fallbacks`: the calls of each
    # expected operator. `recompiles`: WARMUP_GRAPHS.
    evidence: dict[str, float | None] = field(default_factory=dict)
    off: bool = False  # a skip that a parameter chose
    # Findings that the user declared as intended, which the runner took out of `findings`.
    allowed: list[Finding] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.status == Status.PASSED

    @property
    def label(self) -> str:
        """The status as reports word it, which tells the kinds of a skip and of a pass apart."""
        if self.status == Status.SKIPPED:
            return OFF if self.off else NOT_JUDGED if self.applicable else DOES_NOT_APPLY
        return ALLOWED if self.allowed and self.status == Status.PASSED else str(self.status)


@dataclass
class Timing:
    """Speed and memory of the unobserved training pass."""

    step_seconds: list[float]  # every step, warm-up included
    warmup_steps: int
    compile_seconds: float | None = None
    steady_step_seconds: float | None = None  # median after warm-up
    step_spread_seconds: float | None = None  # interquartile range after warm-up
    samples_per_second: float | None = None
    peak_memory_bytes: int | None = None
    tokens_per_second: float | None = None  # that `generate` decodes, over all rows
    # Under torch.compile: the steady step without it, and that divided by the one with it.
    eager_step_seconds: float | None = None
    speedup: float | None = None


@dataclass
class Curve:
    """A measurement of a whole run. Each point stands for the steps since the one before."""

    name: str
    steps: list[int]
    values: list[float | None]  # None is not finite
    limit: float | None = None


@dataclass
class Scope:
    """What a case's verdict covers."""

    size: str
    weights: str  # "random", or the name of the pretrained model
    caveats: list[str] = field(default_factory=list)
    covers: str = ""  # completes "Covers ...", in place of the size and the weights
    data: str = ""  # how the user's own was read


@dataclass
class Location:
    """The first module whose inputs agree with the reference and whose result does not."""

    module: str
    direction: str  # "forward" or "backward"
    detail: str
    reproducer: str | None = None  # the script's path; in a result, relative to the run's folder


@dataclass
class WrongOperator:
    where: str  # as its finding has it
    detail: str
    reproducer: str | None = None  # as a Location's; only one that was seen to show the fault
    issue: str = ""  # text for the vendor's tracker


@dataclass
class Operators:
    """What the check `operators` says of where a fault lies."""

    wrong: list[WrongOperator] = field(default_factory=list)
    conclusion: str = ""  # where a step is wrong and no operator is


COMPARED = "comparisons"  # in an equivalence's evidence: how many were made
NOT_COMPARED = "not compared"  # and how many apply, but could not be made


@dataclass
class Architecture:
    """One row of a sweep. Its findings are also the case's, each with "TYPE: " before its place."""

    model_type: str
    kind: str = ""  # of its main head, as "causal language model"
    classes: list[str] = field(default_factory=list)  # that were checked
    unbuilt: str = ""  # why the kit could not make it, or run it on the CPU; then it has no checks
    checks: list[Check] = field(default_factory=list)
    fallbacks: dict[str, int] = field(default_factory=dict)  # calls that ran on the CPU instead
    blocked_by: list[str] = field(default_factory=list)  # operators that raise or are wrong
    # By check: a script that was seen to show its fault, as a Location's.
    reproducers: dict[str, str] = field(default_factory=dict)
    seconds: float | None = None
    tokens_per_second: float | None = None


@dataclass
class Blame:
    """The stack before the overrides and after them, crossed with the CPU and the device.

    The fourth corner, the old stack on the CPU, is the reference.
    """

    sentence: str
    old_device: Status
    new_cpu: Status
    new_device: Status


@dataclass
class Sides:
    """The other checks of a case that failed under overrides, run in the stack before them too."""

    sentence: str
    broken: list[str] = field(default_factory=list)
    mended: list[str] = field(default_factory=list)
    wrong_in_both: list[str] = field(default_factory=list)


@dataclass
class Frame:
    """Of a traceback."""

    file: str
    line: int
    function: str
    code: str = ""
    package: str = ""  # with its version, or "your code"; set by the runner


@dataclass
class KnownFault:
    """A documented fault of a released package, as a report shows it."""

    id: str
    title: str
    cause: str
    workaround: str = ""


@dataclass
class MovedPackage:
    """A package that an override took off its pin. None stands for absent."""

    name: str
    pinned: str | None
    installed: str | None
    source: str | None = None  # the URL, hash or commit of what no index gave
    asked: bool = False  # an override names it, where others only had to follow


@dataclass
class CaseResult:
    id: str
    status: Status
    reason: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    report: str | None = None  # this and the next two are relative to the run's folder
    notebook: str | None = None
    log: str | None = None
    checks: list[Check] = field(default_factory=list)
    timing: Timing | None = None
    scope: Scope | None = None
    device: dict[str, str] = field(default_factory=dict)  # the adapter's description
    python: str | None = None  # its version
    interpreter: str = ""  # its path
    moved: list[MovedPackage] = field(default_factory=list)
    known: list[KnownFault] = field(default_factory=list)
    workarounds: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    location: Location | None = None
    blame: Blame | None = None
    rerun: str = ""
    seconds: float | None = None
    shared_machine: bool = False  # other cases ran beside it, so its timings are no baseline
    # Why its notebook gave no complete evidence, whatever the checks said that it did record.
    crash: str | None = None
    observed: dict[str, str] = field(default_factory=dict)  # how a script trains; graph breaks
    operators: Operators | None = None
    architectures: list[Architecture] = field(default_factory=list)
    sides: Sides | None = None
    frames: list[Frame] = field(default_factory=list)  # the last of a crash, innermost last
    traps: list[str] = field(default_factory=list)  # known ones that it met, each with its cure
    bisect: str = ""  # the command
    allow: dict[str, bool] = field(default_factory=dict)  # each allowance, and whether it matched
    curves: list[Curve] = field(default_factory=list)

    def reproduced(self) -> list[Location | WrongOperator]:
        """Return the faults that may have a reproducer."""
        return [*filter(None, [self.location]), *(self.operators.wrong if self.operators else ())]


@dataclass
class RunResult:
    format: int = FORMAT
    kit_version: str = ""
    started: str = ""  # ISO 8601, UTC
    seconds: float | None = None
    command: str = ""
    machine: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False
    # Selected cases that this run left to another shard: its "I/N", by the case's id.
    other_shards: dict[str, str] = field(default_factory=dict)
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        statuses = {case.status for case in self.cases}
        if self.interrupted:
            return 130
        if Status.FAILED in statuses:
            return 1
        if Status.ERROR in statuses:
            return 3
        if Status.UNVALIDATED in statuses:
            return 5
        return 0 if statuses & {Status.PASSED, Status.KNOWN} else 5


def to_json(value: Any, keep_nan: bool = False) -> Any:
    """Return plain data for `json.dumps`. Strict JSON has no NaN or infinity: those become null."""
    if isinstance(value, enum.Enum):
        return to_json(value.value, keep_nan)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, type):
        return str(value)
    if dataclasses.is_dataclass(value):
        value = {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json(item, keep_nan) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [to_json(item, keep_nan) for item in value]
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if keep_nan or math.isfinite(value) else None
    # NumPy's and torch's arrays and scalars.
    return to_json(value.tolist(), keep_nan) if hasattr(value, "tolist") else str(value)
