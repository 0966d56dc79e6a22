"""Makes one case of all processes' parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kit.allowances import Allowance, matched, without_allowed
from kit.job.agreement import ranks_agree
from kit.job.parts import Part
from kit.results import CaseResult, Check, Curve, Scope, Status, share_of_limit
from kit.wording.labels import verdict_of

_NO_STEP = (
    "No optimizer step was seen. A job's steps are those of a torch.optim.Optimizer, in a Python "
    "that is not started with -I, -E or -S."
)


def merged(
    parts: list[Part],
    name: str,
    allow: Sequence[Allowance],
    is_over: bool,
    crash: str | None = None,
) -> CaseResult:
    """Return the job's verdict. Until it `is_over`, a job may fail but cannot pass."""
    if not (parts := [part for part in parts if part.case.checks]):
        status = Status.ERROR if crash else Status.UNVALIDATED
        reason = crash or (_NO_STEP if is_over else "The job has taken no step so far.")
        return CaseResult(f"{name}/unknown@watch", status, reason, crash=crash)
    first, steps = parts[0].case, max(part.steps for part in parts)
    agreement = ranks_agree(parts)
    checks = [
        without_allowed(agreement if check.name == agreement.name else _worst(parts, n), allow)
        for n, check in enumerate(first.checks)
    ]
    caveats = [c for part in parts for c in (part.case.scope.caveats if part.case.scope else ())]
    if is_over and (cut := [part.steps for part in parts if not part.has_ended]):
        caveats.append(f"A process was ended from outside. Its record stops at step {min(cut):,}.")
    case = replace(
        first,
        id=f"{name}/{first.device.get('name', 'unknown')}@watch",
        checks=checks,
        scope=Scope("own", name, list(dict.fromkeys(caveats)), f"{steps:,} steps of {name}"),
        warnings=list(dict.fromkeys(text for part in parts for text in part.case.warnings)),
        crash=crash or next(filter(None, (part.case.crash for part in parts)), None),
        curves=[_highest(parts, curve) if curve.limit else curve for curve in first.curves],
        allow=matched(allow, checks),
    )
    case.status, case.reason = verdict_of(case)
    if not is_over and case.status is Status.PASSED:
        case.status = Status.UNVALIDATED
        case.reason = f"No check has failed up to step {steps:,}. The job runs on, or was killed."
    return case


def _worst(parts: list[Part], place: int) -> Check:
    def gravity(part: Part) -> tuple[int, bool, float]:
        check = part.case.checks[place]
        share = share_of_limit(check) if check.limit else 0  # type: ignore[arg-type]
        return list(Status).index(check.status), not part.has_origin, -share

    part = min(parts, key=gravity)
    check = part.case.checks[place]
    if part.ranks == 1 or check.status in (Status.PASSED, Status.SKIPPED):
        return check
    where = f"Rank {part.rank} on {part.host}: "
    findings = [replace(finding, detail=where + finding.detail) for finding in check.findings]
    return replace(check, detail=where + check.detail, findings=findings)


def _highest(parts: list[Part], like: Curve) -> Curve:
    """Return the curve of the process that came nearest to the limit."""
    curves = (curve for part in parts for curve in part.case.curves if curve.name == like.name)
    return max(curves, key=lambda c: max((1e9 if v is None else v for v in c.values), default=0))
