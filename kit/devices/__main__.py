"""`python -m kit.devices NAME`: the quick part of the adapter's contract, as a line of JSON."""

from __future__ import annotations

import json
import sys
from typing import Any

from kit.devices import open_device
from kit.errors import DeviceUnavailableError, KitError
from kit.results import Status


def probe(name: str) -> dict[str, Any]:
    try:
        device = open_device(name)
    except KitError as error:
        absent = type(error) is DeviceUnavailableError
        return {"ok": False, "cause": error.cause, "remedy": error.remedy, "absent": absent}
    from kit.devices import contract  # only now, since it imports torch

    checks = {promise: contract.check(device, promise) for promise in contract.QUICK}
    if failed := [check for check in checks.values() if check.status is not Status.PASSED]:
        cause = " ".join(f"{check.name}: {check.detail}" for check in failed)
        return {"ok": False, "cause": cause, "remedy": f"`kit doctor --device {name}` shows more."}
    step = checks["arithmetic"]
    detail = (
        f"The adapter passes {len(checks)} checks, and a step is {step.measured:.0e} from float64 "
        f"(limit {step.limit:.0e})."
    )
    return {"ok": True, "description": device.describe(), "detail": detail}


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1])))
