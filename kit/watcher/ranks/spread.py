"""How a loop's checked steps were spread over its ranks."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kit.replay import limits, update_limits
from kit.replay.loop import tape
from kit.replay.loop.step import LoopStep
from kit.results import Finding, share_of_limit
from kit.tensors import thinned
from kit.watcher.evidence import RankSums
from kit.watcher.ranks import splitting
from kit.watcher.ranks.rows import Batch, batch_of
from kit.watcher.ranks.zero import ZeroSharding

DDP, FSDP2, DEEPSPEED = "DDP", "FSDP2", "DeepSpeed"
_ASKED_BY = {"ACCELERATE_USE_FSDP": FSDP2, "ACCELERATE_USE_DEEPSPEED": DEEPSPEED}
_OTHER_PARTS = (
    "The ranks hold different parts of the model, as under pipeline or expert parallelism, or "
    "tensor parallelism without DTensor. The kit cannot put those together."
)


@dataclass(frozen=True)
class Strategy:
    """Name how ranks share a model, as `Strategy("FSDP2")` or `Strategy("DeepSpeed", 2)`."""

    kind: str  # empty if nothing is seen to share the gradients
    stage: int | None = None  # ZeRO's
    peers: int = 1  # the ranks that tensor parallelism splits one model over

    def __str__(self) -> str:
        stage = "" if self.stage is None else f"ZeRO stage {self.stage}"
        split = f"tensor parallelism over {self.peers} ranks" * (self.peers > 1)
        return " with ".join(filter(None, [self.kind, stage, split])) or "no strategy"

    @property
    def shards(self) -> list[str]:
        stage = 3 if self.kind == FSDP2 else self.stage or 0
        return ["optimizer's state", "gradients", "weights"][:stage]


def asked_of_accelerate() -> Strategy | None:
    """Return the request that it notes in the environment, also one that it then drops."""
    asked = (kind for name, kind in _ASKED_BY.items() if os.environ.get(name, "").lower() == "true")
    return next(map(Strategy, asked), None)


@dataclass
class Spread:
    """What the ranks' checked steps showed. Call `note` on every rank: all then hold the same."""

    size: int = 1
    strategy: Strategy = Strategy("")
    asked: Strategy | None = None  # with none, whatever the loop set up must be in force
    worlds: set[int] = field(default_factory=set)  # as each rank's default group has it
    held: dict[str, float] = field(default_factory=dict)  # a rank's mean share of the values
    distances: dict[str, Finding] = field(default_factory=dict)
    batches: list[Sequence[Batch]] = field(default_factory=list)  # by step and rank
    feeding: list[int] = field(default_factory=list)  # the ranks that need rows of their own
    strays: list[str] = field(default_factory=list)  # on peers that got different inputs
    seeded_alike: bool = False
    covers_the_end: bool = False  # `distances` has the final weights too
    rank_sums: RankSums | None = None
    problem: str = ""
    _moved: Counter[str] = field(default_factory=Counter)

    def note(self, step: LoopStep, sharding: ZeroSharding) -> None:
        team = sharding.team
        team.peers = sharding.peers(step.stage.live) or team.peers  # also if no call was heard
        groups = team.gather(team.peers, "peers")
        if len(set(map(len, groups))) > 1 or team.any(sharding.splits_experts):
            self.problem = step.writer.problem = _OTHER_PARTS
            team.peers, groups = (team.rank,), [(rank,) for rank in range(team.size)]
        self.size, self.strategy = team.size, _strategy(step, sharding)
        firsts = sorted({peers[0] for peers in groups})
        self.feeding = [*range(team.size)] if team.any(sharding.takes_parts) else firsts
        if len(team.peers) > 1:
            self._note_peers(step, sharding, groups)
        world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        batch = batch_of(step.writer.events)
        world = sharding.replicas or world
        own = world, step.writer.problem, batch, torch.initial_seed(), _held(step, sharding)
        worlds, problems, rows, seeds, held = zip(*team.gather(own, "spread"), strict=True)
        self.worlds |= set(worlds)
        self.problem = self.problem or next(filter(None, problems), "")
        self.seeded_alike = len({seeds[rank] for rank in firsts}) < len(firsts)
        self.held = {key: sum(part.get(key, 1) for part in held) / team.size for key in held[0]}
        self.batches.append(rows)
        distances = {} if self.problem else self._compare_weights(step, sharding, step.number)
        differ = any(share_of_limit(finding) > 1 for finding in distances.values())
        are_unlike = len(set(team.gather(_forms(step, sharding), "weights"))) > 1
        if team.any(sharding.exchanges) and (differ or are_unlike or self.problem):
            self.problem = step.writer.problem = _OTHER_PARTS
        else:
            self.distances |= distances

    def note_end(self, last: LoopStep, sharding: ZeroSharding, steps: int) -> None:
        """Compare the weights after all `steps`, of ranks that must each have the whole model."""
        if self.problem:
            return
        self.distances |= self._compare_weights(last, sharding, steps)
        forms = sharding.team.gather(_forms(last, sharding), "weights")
        for rank, own in enumerate(forms):
            for where in (f"rank {rank}: {name}" for name, *_ in own ^ forms[0]):
                detail = f"Ranks 0 and {rank} do not both have it, in one shape and type."
                self.distances[where] = Finding(where, 1, 0, detail=detail)
        self.covers_the_end = True

    def _note_peers(self, step: LoopStep, sharding: ZeroSharding, groups: list[Any]) -> None:
        team, calls, sharding.split_calls = sharding.team, sharding.split_calls, []
        splitting.without_dtensors(step, team)
        if step.taping.tracer:
            step.writer.problem = "Under tensor parallelism no one rank has a module's result."
        inputs = team.gather(batch_of(op for op in calls if op.func is tape.call_module), "inputs")
        self.strays += [
            f"Ranks {peers[0]} and {rank} compute one model together by tensor parallelism, and "
            f"give it different rows at step {step.number}."
            for rank, peers in enumerate(groups)
            if inputs[rank].rows != inputs[peers[0]].rows
        ]

    def _compare_weights(
        self, step: LoopStep, sharding: ZeroSharding, steps: int
    ) -> dict[str, Finding]:
        """Return each weight's worst distance so far."""
        team, live, findings, worst = sharding.team, step.stage.live.weights, [], {}
        forms = team.gather(_forms(step, sharding), "weights")
        for name in sorted(name for name, *_ in frozenset.intersection(*forms)):
            weight = sharding.whole(live[name])
            before = step.stage.before.weights[name]
            now = thinned(weight) if step.stage.is_outline else weight
            moved = limits.distance(now, before) * (weight.numel() / max(now.numel(), 1)) ** 0.5
            self._moved[name] += moved
            apart = team.rank, name, weight, team.first(weight)
            findings.append(weight_finding(*apart, steps, self._moved[name]))
        for finding in (f for part in team.gather(findings, "distances") for f in part):
            earlier = self.distances.get(finding.where, finding)
            worst[finding.where] = max(earlier, finding, key=share_of_limit)
        return worst


def weight_finding(
    rank: int, name: str, weight: Tensor | None, first: Tensor, steps: int, moved: float
) -> Finding:
    """Hold a weight against the `first` rank's, which has `moved` so far in as many `steps`."""
    size = limits.norm(first) or 1.0
    # Hosts with different processors may round each update differently.
    limit = steps * update_limits.WEIGHT_ROUNDING + update_limits.UPDATE * moved / size
    error = limits.distance(weight, first) / size
    detail = f"Rank {rank} ends {error:.2g} from rank 0."
    return Finding(f"rank {rank}: {name}", error, limit, detail=detail)


def _forms(step: LoopStep, sharding: ZeroSharding) -> frozenset[tuple[Any, ...]]:
    return frozenset((n, sharding.shape(w), w.dtype) for n, w in step.stage.live.weights.items())


def _strategy(step: LoopStep, sharding: ZeroSharding) -> Strategy:
    if sharding.stage is not None:
        return Strategy(DEEPSPEED, int(sharding.stage))
    is_fsdp = sharding.is_under_fsdp(step.stage.live.weights.values())
    kind = FSDP2 if is_fsdp else DDP if sharding.called else ""
    kind = kind or ("torch_xla's all-reduce" if sharding.is_reduced else "")
    return Strategy(kind, peers=len(sharding.team.peers))


def _held(step: LoopStep, sharding: ZeroSharding) -> dict[str, float]:
    trained = [u.weights[name] for u in step.updates for name in u.gradients]
    whole = sum(sharding.shape(weight).numel() for weight in trained) or 1
    weights = sum(sharding.local(weight).numel() for weight in trained) / whole
    state = weights if sharding.stage is None else sharding.updated_values / whole
    gradients = 1 if sharding.keeps_gradients else state
    return {"optimizer's state": state, "gradients": gradients, "weights": weights}
