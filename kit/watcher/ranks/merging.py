"""What each rank found, as one result. Every rank must ask, and all get the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from kit.replay.limits import TensorError
from kit.replay.operators.survey import Survey
from kit.replay.parity import ERRORS, Parity
from kit.replay.team import Team


def merged_parity(own: Parity, team: Team) -> Parity:
    """Keep the worst rank's error for each tensor and step, so that none hides among many."""
    if team.size == 1:
        return own
    # Tensor-parallel peers must draw the same masks, so the first one's stand for all.
    masks = own.masks if team.rank == team.peers[0] else []
    parts: list[Parity] = team.gather(replace(own, output_devices={}, masks=masks), "parity")
    whole = Parity(own.precision)
    for part in parts:
        whole.add(part)
    for kind in ERRORS:
        setattr(whole, kind, _worst([getattr(part, kind) for part in parts]))
    whole.learning_rates, whole.output_devices = own.learning_rates, own.output_devices
    return whole


def _worst(by_rank: list[list[TensorError]]) -> list[TensorError]:
    found: dict[tuple[str, int, int], list[tuple[int, TensorError]]] = {}
    for rank, errors in enumerate(by_rank):
        met: Counter[tuple[str, int]] = Counter()
        for error in errors:
            met[place := (error.where, error.step)] += 1
            found.setdefault((*place, met[place]), []).append((rank, error))
    kept = []
    for errors_of_one in found.values():
        kept.append(error := max((error for _, error in errors_of_one), key=lambda e: e.share))
        wrong = [str(rank) for rank, other in errors_of_one if other.share > 1]
        if 0 < len(wrong) < len(errors_of_one):
            error.remark = "; ".join(filter(None, [error.remark, f"on rank {', '.join(wrong)}"]))
    return kept


def merged_survey(own: Survey, team: Team) -> Survey:
    parts = {f"rank {rank}": part for rank, part in enumerate(team.gather(own, "survey"))}
    return Survey.of_all(parts) if team.size > 1 else own


def merged_sentences(own: Iterable[str], team: Team) -> list[str]:
    return list(dict.fromkeys(s for part in team.gather(list(own), "sentences") for s in part))
