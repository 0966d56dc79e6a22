"""What the operator replay found in a step. Plain data, which can leave its process."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from kit.replay.operators.calls import Call, Caller
from kit.replay.operators.measures import Reading

UNREPEATABLE = "unrepeatable"  # in a fault's evidence: the same call was right when it was repeated


@dataclass
class Worst:
    """Of several calls, the one with least room."""

    operator: str
    dtype: str
    shapes: str
    caller: Caller
    layout: str
    reading: Reading
    calls: int = 0
    evidence: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(call: Call, reading: Reading) -> Worst:
        dtype = str(call.dtype).removeprefix("torch.")
        return Worst(call.operator, dtype, call.shapes, call.caller, call.layout, reading)


@dataclass
class Reproducer:
    """A script that was seen to show a fault."""

    files: dict[str, bytes]
    issue: str  # for the vendor's tracker
    is_made_up: bool  # or else it holds the run's own numbers


@dataclass
class Survey:
    steps: list[int] = field(default_factory=list)
    rows: dict[tuple[str, str, str], Worst] = field(default_factory=dict)  # by type and direction
    faults: dict[str, Worst] = field(default_factory=dict)  # by place
    not_compared: Counter[tuple[str, str]] = field(default_factory=Counter)  # with the reason
    unjudged: Counter[tuple[str, str]] = field(default_factory=Counter)  # with what the kit raised
    unsteady: Counter[str] = field(default_factory=Counter)  # wrong in the step, and right alone
    compared: int = 0
    sampled: int = 0  # of those, in a part of their values
    passed_over: int = 0  # beyond the budget: repeats of a sampled call, and large views
    repeats: int = 0  # in other layouts
    refused: Counter[str] = field(default_factory=Counter)  # such repeats, by operator
    notes: set[str] = field(default_factory=set)
    reproducers: dict[str, Reproducer | str] = field(default_factory=dict)  # by place; or why none

    @staticmethod
    def of_all(surveys: dict[str, Survey]) -> Survey:
        """Merge surveys, with each one's key before its modules."""
        whole = Survey()
        for owner, part in surveys.items():
            whole.absorb(part, f"{owner}: ")
            whole.steps = list(part.steps)
        return whole

    def absorb(self, part: Survey, prefix: str = "") -> None:
        for kept, found in ((self.rows, part.rows), (self.faults, part.faults)):
            for key, worst in found.items():
                caller = replace(worst.caller, module=prefix + worst.caller.module)
                _keep(kept, key, replace(worst, caller=caller, calls=0)).calls += worst.calls
        self.steps += part.steps
        self.not_compared += part.not_compared
        self.unjudged += part.unjudged
        self.unsteady += part.unsteady
        self.compared += part.compared
        self.sampled += part.sampled
        self.passed_over += part.passed_over
        self.repeats += part.repeats
        self.refused += part.refused
        self.notes |= part.notes
        self.reproducers = part.reproducers | self.reproducers

    @property
    def calls(self) -> int:
        left_out = self.not_compared, self.unjudged, self.unsteady
        return self.compared + sum(counts.total() for counts in left_out)

    def add(self, call: Call, reading: Reading, is_new: bool = True) -> None:
        found = Worst.of(call, reading)
        counts = is_new and not (call.layout or call.is_further)
        _keep(
            self.rows, (found.operator, found.dtype, call.caller.direction), found
        ).calls += counts
        self.compared += counts
        self.sampled += counts and bool(call.whole_shapes)
        self.repeats += bool(call.layout)

    def add_fault(self, call: Call, reading: Reading, evidence: dict[str, float]) -> str:
        """Keep a failing call, and return its place."""
        found = Worst.of(call, reading)
        parts = [found.dtype, reading.result.partition("[")[0], call.layout and "other layouts"]
        parts += ["unrepeatable"] * (UNREPEATABLE in evidence)
        place = f"{found.operator} ({', '.join(p for p in parts if p and p != 'result')})"
        found.evidence = evidence
        _keep(self.faults, place, found).calls += 1
        return place


def _keep(kept: dict[Any, Worst], key: Any, found: Worst) -> Worst:
    """Keep the worse call of a place, with only the evidence that holds for both.

    Otherwise a known fault could hide another.
    """
    earlier = kept.setdefault(key, found)
    shared = found.evidence.keys() & earlier.evidence.keys()
    evidence = {name: max(found.evidence[name], earlier.evidence[name]) for name in shared}
    earlier.evidence = found.evidence = evidence
    if found.reading.share > earlier.reading.share:
        found.calls, kept[key] = earlier.calls, found
    return kept[key]
