"""The check `ranks-agree` of a whole run. It reads files, so no rank ever waits for another."""

from __future__ import annotations

from collections import Counter, defaultdict

from kit.job.parts import Part
from kit.results import Check, Finding, Status

NAME = "ranks-agree"


def ranks_agree(parts: list[Part]) -> Check:
    """Fail if ranks that share their weights have different ones after the same step."""
    launches: dict[tuple[int, int], list[Part]] = defaultdict(list)
    earlier = Counter[tuple[int, int]]()  # a command may start its ranks several times
    for part in (part for part in parts if part.ranks > 1):
        launches[part.ranks, earlier[part.ranks, part.rank]].append(part)
        earlier[part.ranks, part.rank] += 1
    if not launches:
        return Check(NAME, Status.SKIPPED, detail="One process trains.", applicable=False)
    checks = list(map(_of_launch, launches.values()))
    return min(checks, key=lambda check: list(Status).index(check.status))


def _of_launch(parts: list[Part]) -> Check:
    first = parts[0]
    steps = sorted(map(int, set(first.digests).intersection(*(p.digests for p in parts))))
    if len(parts) < 2 or not steps:
        why = "Their weights are sharded, or the other ranks write to no folder that is seen here."
        return Check(NAME, Status.SKIPPED, detail=f"No two ranks could be compared. {why}")
    agreed = 0
    for step in steps:
        usual = Counter(part.digests[str(step)] for part in parts).most_common(1)[0][0]
        if not (odd := [part for part in parts if part.digests[str(step)] != usual]):
            agreed = step
        elif not (agreed or first.must_agree):
            return Check(
                NAME,
                Status.SKIPPED,
                detail="The ranks hold different weights from the start, with no DDP. That is "
                "right if each has a part of the model. `kit run` tells which it is.",
            )
        else:
            others = [part for part in parts if part not in odd]
            since = f" They were equal after step {agreed}." * bool(agreed)
            detail = (
                f"After step {step}, the weights of {_named(odd)} differ from those of "
                f"{_named(others)}.{since} The ranks now train different models. Look for a "
                "gradient that is changed after its all-reduce, or for faulty hardware."
            )
            finding = Finding(f"rank {odd[0].rank}", len(odd), 0, detail=detail)
            return Check(NAME, Status.FAILED, len(odd), 0, finding.where, detail, [finding])
    detail = (
        f"{len(parts)} of {first.ranks} ranks were compared, and had the same weights bit for bit, "
        f"last after step {agreed}."
    )
    return Check(NAME, Status.PASSED, 0, 0, detail=detail)


def _named(parts: list[Part]) -> str:
    more = f" and {len(parts) - 2} more" if len(parts) > 2 else ""
    return ", ".join(f"rank {part.rank} on {part.host}" for part in parts[:2]) + more
