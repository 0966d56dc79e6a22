"""A block's verdict, as the record that every report reads. It is plain data, with no secret."""

from __future__ import annotations

import platform
import re
import sys
from dataclasses import replace

from kit.allowances import matched, without_allowed
from kit.live.concluding import Concluded
from kit.live.options import Options
from kit.records import read_check
from kit.results import CaseResult, Status, to_json
from kit.secrets import Secrets
from kit.wording.labels import verdict_of

_PARAMETER = re.compile(r"-p (\w+)(?:=(\w+))?")  # as the checks name one, for `kit run`


def case_of(found: Concluded, options: Options, seconds: float) -> CaseResult:
    outcome, device, plan = found.outcome, found.outcome.device, options.plan
    # As the runner reads them: a plug-in's check cannot pass against its own numbers.
    read = (read_check(to_json(check, keep_nan=True)) for check in outcome.checks)
    checks = [without_allowed(replace(c, detail=_reworded(c.detail)), options.allow) for c in read]
    case = CaseResult(
        f"{options.name}/{device.name if device else 'unknown'}@watch",
        Status.PASSED,
        parameters={
            key: getattr(plan, key) for key in ("checked_steps", "operators", "equivalences")
        },
        checks=checks,
        timing=outcome.timing,
        scope=outcome.scope,
        device=device.description if device else {},
        python=platform.python_version(),
        interpreter=sys.executable,
        workarounds=device.workarounds if device else [],
        warnings=list(map(_reworded, outcome.warnings)),
        seconds=round(seconds, 3),
        crash=_reworded(str(outcome.error)) if outcome.error else None,
        observed=outcome.observed,
        operators=found.operators,
        allow=matched(options.allow, checks),
    )
    case.status, case.reason = verdict_of(case)
    return Secrets().hide_within(case)


def _reworded(text: str) -> str:
    def argument(found: re.Match[str]) -> str:
        return f"kit.watch({found[1]}={(found[2] or '…').capitalize()})"

    return _PARAMETER.sub(argument, text)
