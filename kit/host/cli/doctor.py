"""`kit doctor`."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Exit, Option

from kit.errors import InputError
from kit.host.cli import console
from kit.host.cli import options as shared
from kit.host.cli.running import run_and_recap

if TYPE_CHECKING:
    from kit.host.execution.doctor import Diagnosis
    from kit.host.planning.options import EnvironmentOptions


@shared.with_environment()
def doctor(
    device: Annotated[
        str | None,
        Option(metavar="NAME", help="Only this device: its whole contract, with a report."),
    ] = None,
    stack: shared.StackName = None,
    out: shared.Out = None,
    *,
    environment: EnvironmentOptions,
    ray_address: shared.RayAddress = None,
) -> None:
    """Test each device's adapter, or say why the device is unavailable."""
    if device and not ray_address:
        raise Exit(_whole_contract(device, stack, environment, out))
    if out:
        raise InputError(
            "Only the test of one device on this machine writes a report.",
            "Give --device and no --ray-address, or drop --out.",
        )
    found = _probe_each(device, stack, environment, ray_address)
    # Few machines have every device, so only one that was named must be there.
    wrong = any(not item.ok and (ray_address or not item.absent) for item in found)
    if wrong or ((found or ray_address) and not any(item.ok for item in found)):
        raise Exit(3)


def _whole_contract(
    device: str, stack: str | None, environment: EnvironmentOptions, out: Path | None
) -> int:
    """As a case, so that the device meets the same kernel and variables as in any other."""
    from kit.host.planning.catalog import load_catalog
    from kit.host.planning.options import Selection, Settings
    from kit.host.planning.plan import plan_run

    selection = Selection(("contract",), device=device, stack=stack)
    plan = plan_run(load_catalog(), selection, Settings({}, environment), against_pinned=False)
    if out is None and not os.access(".", os.W_OK):  # as in many a vendor's image
        out = Path(tempfile.mkdtemp(prefix="kit-doctor-"))
    finished = run_and_recap(plan, out)
    code = finished.result.exit_code
    if code == 130:
        return code
    for case in finished.result.cases:
        facts = ", ".join(f"{k} {v}" for k, v in case.device.items() if k != "name")
        _say(code == 0, f"{device}: {case.reason} {facts and f'({facts})'}")
    console.out.print(console.safe(f"To share this, send the folder {finished.folder}."))
    return 3 if code else 0


def _probe_each(
    device: str | None, stack: str | None, environment: EnvironmentOptions, ray_address: str | None
) -> list[Diagnosis]:
    from kit.host.execution.doctor import diagnose
    from kit.host.planning.catalog import load_catalog
    from kit.host.stacks import cache_entries

    catalog = load_catalog()
    asked = bool(device or environment.replaces_stack or environment.overrides)
    built = set() if asked else {entry.label for entry in cache_entries()}
    diagnoses = []
    for name in [device] if device else ["cpu"] if ray_address else catalog.devices:
        row = catalog.device(name, environment.may_bring_plug_ins)
        request = environment.request(catalog.stack(stack or row.stack), row)
        if not asked and (row.packages or request.stack.name not in built):
            unbuilt = f"`kit build {request.stack.name}` builds its stack; " * (not row.packages)
            console.out.print(
                f"– {name}: not tested. {unbuilt}`kit doctor --device {name}` tests it."
            )
            continue
        for found in diagnose(name, row, request, console.tell, ray_address):
            _say(found.ok, f"{found.subject}: {found.detail} {found.remedy}")
            diagnoses.append(found)
    return diagnoses


def _say(ok: bool, text: str) -> None:
    mark = ("✓ ", "green") if ok else ("✗ ", "red")
    console.out.print(Text.assemble(mark, console.safe(text.strip())))
