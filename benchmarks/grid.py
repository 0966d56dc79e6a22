"""A sweep's grid as Markdown, for docs/grids/. A later run's rows replace an earlier one's.

.venv/bin/python benchmarks/grid.py RUN... > docs/grids/cpu.md

A sweep over operators gets a column for each precision.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from kit.host.report import read_run
from kit.host.report.sweep import WRONG, SweepReport, SweepRow
from kit.results import NOT_COMPARED, CaseResult, Check, Status
from kit.wording.text import GLYPHS


def sign(check: Check | None) -> str:
    if check is None or not check.applicable:
        return ""
    is_partial = check.status is Status.PASSED and check.evidence.get(NOT_COMPARED)
    return "(✓)" if is_partial else GLYPHS[check.status]


def together(cases: list[CaseResult]) -> SweepReport:
    rows = {row.model_type: row for case in cases for row in case.architectures}
    return SweepReport(replace(cases[0], architectures=[*rows.values()]))


def architectures(sweep: SweepReport) -> None:
    legend = ", ".join(f"{GLYPHS[s]} {s}" for s in (Status.PASSED, Status.KNOWN, Status.FAILED))
    print(
        f"{legend}, (✓) passed where compared, {GLYPHS[Status.SKIPPED]} not compared. An empty cell"
    )
    print("does not apply. [Architectures](../architectures.md) describes the checks.\n")
    names = sweep.columns()
    print(f"| Type | {' | '.join(names)} | CPU fallbacks |\n|---{'|:-:' * len(names)}|---|")
    for row in sorted(sweep.rows, key=lambda row: row.name):
        fallbacks = ", ".join(name.removeprefix("aten::") for name in sorted(row.record.fallbacks))
        print(f"| {row.name} | {' | '.join(sign(row.cells.get(n)) for n in names)} | {fallbacks} |")
    if sweep.unbuilt:
        print(f"\nNot built by the kit: {', '.join(row.model_type for row in sweep.unbuilt)}.")


def outcome(row: SweepRow) -> str:
    faults = {
        f.known or "unexplained"
        for c in row.cells.values()
        if c.status in WRONG
        for f in c.findings
    }
    word = {"right": "✓", "not in this precision": ""}.get(row.outcome, row.outcome)
    return f"**{word}**: {', '.join(sorted(faults))}" if faults else word


def operators(sweeps: dict[str, SweepReport]) -> None:
    print("✓ is right, and an empty cell has no samples in that precision. A fault is named by its")
    print("entry in `constraints/`. [Every operator](../opinfo.md) describes the checks.\n")
    for precision, sweep in sweeps.items():
        print(f"- In {precision}, {sweep.summary}")
    print(f"\n| Operator | {' | '.join(sweeps)} |\n|---{'|---' * len(sweeps)}|")
    columns = [{row.name: outcome(row) for row in sweep.rows} for sweep in sweeps.values()]
    for name in sorted(columns[0]):
        print(f"| `{name}` | {' | '.join(column.get(name, '') for column in columns)} |")


def main() -> None:
    cases = [case for folder in sys.argv[1:] for case in read_run(Path(folder)).cases]
    sweep, packages = together(cases), cases[0].packages
    libraries = ["torch", "torch-xla"] + ["transformers", "diffusers", "peft"] * (
        not sweep.of_operators
    )
    versions = ", ".join(f"{name} {packages[name]}" for name in libraries if name in packages)
    print(f"# {sweep.noun.capitalize()}s on {cases[0].device['name']}\n")
    print(f"Made by `benchmarks/grid.py`, with {versions}.\n")
    if not sweep.of_operators:
        architectures(sweep)
        return
    precisions = dict.fromkeys(case.parameters["precision"] for case in cases)
    operators(
        {p: together([c for c in cases if c.parameters["precision"] == p]) for p in precisions}
    )


if __name__ == "__main__":
    main()
