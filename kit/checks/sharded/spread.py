"""How a loop's checked steps were spread over its ranks: `ranks-agree`, `shards` and `sharded`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from kit.checks.judge import count_problems, judge, not_applicable, unjudged
from kit.checks.ranks.agreement import weight_finding
from kit.checks.sharded.rows import Batch, batch_of, shared_rows
from kit.checks.sharded.zero import ZeroSharding
from kit.replay import limits
from kit.replay.loop.step import LoopStep
from kit.results import Check, Finding, Status, share_of_limit

DDP, FSDP2, DEEPSPEED = "DDP", "FSDP2", "DeepSpeed"
# Two ranks hold half each, and padding or a few small tensors that stay whole add little.
_MOST_OF_A_SHARD = 0.75
_ASKED_BY = {"ACCELERATE_USE_FSDP": FSDP2, "ACCELERATE_USE_DEEPSPEED": DEEPSPEED}


@dataclass(frozen=True)
class Strategy:
    kind: str  # empty if nothing is seen to share the gradients
    stage: int | None = None  # ZeRO's

    def __str__(self) -> str:
        stage = "" if self.stage is None else f" with ZeRO stage {self.stage}"
        return f"{self.kind or 'no strategy'}{stage}"

    @property
    def shards(self) -> list[str]:
        stage = 3 if self.kind == FSDP2 else self.stage or 0
        return ["optimizer's state", "gradients", "weights"][:stage]


def asked_of_accelerate() -> Strategy | None:
    """It notes a request in the environment, also one that it then drops."""
    asked = (kind for name, kind in _ASKED_BY.items() if os.environ.get(name, "").lower() == "true")
    return next(map(Strategy, asked), None)


@dataclass
class Spread:
    """`note` is called on every rank, and all come to the same verdicts."""

    size: int = 1
    strategy: Strategy = Strategy("")
    worlds: set[int] = field(default_factory=set)  # as each rank's default group has it
    held: dict[str, float] = field(default_factory=dict)  # a rank's mean share of the values
    distances: dict[str, Finding] = field(default_factory=dict)
    batches: list[Sequence[Batch]] = field(default_factory=list)  # by step and rank
    seeded_alike: bool = False
    problem: str = ""
    _moved: Counter[str] = field(default_factory=Counter)

    def note(self, step: LoopStep, sharding: ZeroSharding) -> None:
        team = sharding.team
        self.size, self.strategy = team.size, _strategy(step, sharding)
        world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        batch = batch_of(step.writer.events)
        own = world, step.writer.problem, batch, torch.initial_seed(), _held(step, sharding)
        worlds, problems, rows, seeds, held = zip(*team.gather(own, "spread"), strict=True)
        self.worlds |= set(worlds)
        self.problem = self.problem or next(filter(None, problems), "")
        self.seeded_alike = len(set(seeds)) < team.size
        self.held = {key: sum(part.get(key, 1) for part in held) / team.size for key in held[0]}
        self.batches.append(rows)
        if not self.problem:
            self._compare_weights(step, sharding)

    def _compare_weights(self, step: LoopStep, sharding: ZeroSharding) -> None:
        team, live, findings = sharding.team, step.stage.live.weights, []
        forms = team.gather({(n, sharding.shape(w), w.dtype) for n, w in live.items()}, "weights")
        for name in sorted(name for name, *_ in set.intersection(*forms)):
            weight = sharding.whole(live[name])
            self._moved[name] += limits.distance(weight, step.stage.before.weights[name])  # type: ignore[assignment]
            apart = team.rank, name, weight, team.first(weight)
            findings.append(weight_finding(*apart, step.number, self._moved[name]))
        for finding in (f for part in team.gather(findings, "distances") for f in part):
            earlier = self.distances.get(finding.where, finding)
            self.distances[finding.where] = max(earlier, finding, key=share_of_limit)

    def ranks_agree(self) -> Check:
        if self.problem and not self.distances:
            return unjudged("ranks-agree", self.problem)
        detail = f"{self.size} rank(s) have equal weights after each checked step."
        return judge("ranks-agree", self.distances.values(), detail)

    def shards(self) -> Check:
        """Of a script, whose rows have no ids."""
        if self.problem:
            return unjudged("shards", self.problem)
        if not any(batch.rows for step in self.batches for batch in step):
            return not_applicable("shards", "The checked steps train on no data.")
        problems = []
        if shared := shared_rows(self.batches):
            remedy = "Give the loader a DistributedSampler, or each rank a share of its own."
            problems.append(Finding("rows", 1, 0, detail=f"{shared} {remedy}"))
        detail = "In the checked steps, the ranks share no more rows than chance allows."
        return count_problems("shards", problems, detail)

    def sharded(self, asked: Strategy | None) -> Check:
        """With nothing `asked`, whatever the loop set up must be in force."""
        found, problems = self.strategy, {}
        if self.worlds != {self.size}:
            problems["world"] = (
                f"{self.size} ranks were started, and a rank trains in a world of "
                f"{min(self.worlds)}: nothing starts a process group of them all. On the CPU, "
                "accelerate starts one only for DeepSpeed, or with ACCELERATE_USE_CPU=true."
            )
        elif self.problem:
            return unjudged("sharded", self.problem)
        elif asked and (asked.kind != found.kind or asked.stage not in (None, found.stage)):
            problems["strategy"] = f"{asked} was asked for, and {found} is in force."
        elif not found.kind and self.size > 1 and not self._shares_by_hand():
            problems["strategy"] = "Each rank trains alone: no DDP, FSDP2 or DeepSpeed is in force."
        for what in found.shards if self.size > 1 else ():
            if self.held.get(what, 1) > _MOST_OF_A_SHARD:
                share = self.held.get(what, 1)
                problems[what] = f"Under {found}, a rank holds {share:.0%} of the {what}."
        shares = ", ".join(f"{self.held.get(what, 1):.0%} of the {what}" for what in found.shards)
        how = found if found.kind else "The loop's own sharing of gradients"
        detail = f"{how} is in force on {self.size} rank(s)" + f"; each holds {shares}" * bool(
            shares
        )
        findings = [Finding(where, 1, 0, detail=why) for where, why in problems.items()]
        return count_problems("sharded", findings, f"{detail}.")

    def _shares_by_hand(self) -> bool:
        return self.ranks_agree().status is Status.PASSED and not shared_rows(self.batches)


def _strategy(step: LoopStep, sharding: ZeroSharding) -> Strategy:
    if sharding.stage is not None:
        return Strategy(DEEPSPEED, int(sharding.stage))
    return Strategy(FSDP2 if step.stage.swaps_weights else DDP if sharding.called else "")


def _held(step: LoopStep, sharding: ZeroSharding) -> dict[str, float]:
    trained = [u.weights[name] for u in step.updates for name in u.gradients]
    whole = sum(sharding.shape(weight).numel() for weight in trained) or 1
    weights = sum(sharding.local(weight).numel() for weight in trained) / whole
    state = weights if sharding.stage is None else sharding.updated_values / whole
    gradients = 1 if sharding.keeps_gradients else state
    return {"optimizer's state": state, "gradients": gradients, "weights": weights}
