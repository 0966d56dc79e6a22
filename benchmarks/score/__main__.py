"""Runs right and wrong programs under the kit, and prints each verdict and the totals.

Exits with 1 if a right program is red, or if the set `cases` is not all caught with green twins.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.score import forking, judging, totals
from benchmarks.score.corpus import HALVES, PRECISIONS, PROGRAMS, Run, planted_programs
from benchmarks.score.wrong_corpus import SIDES

_HERE = Path(__file__).resolve().parent


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.score", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="programs, families, fields, faults or sets; * matches all")
    add("--corpus", choices=("right", "wrong"), help="by default both")
    add("--half", choices=HALVES)
    add("--precision", choices=PRECISIONS)
    add("--device", default="cpu")
    add("--jobs", type=int, default=1)
    add("--shard", default="1/1", metavar="I/N")
    add("--timeout", type=float, default=600, help="seconds for each run")
    add("--out", type=Path, default=Path("outputs/score.jsonl"), help="resumed, if it exists")
    add("--again", action="store_true", help="also repeat the runs that --out has")
    add("--kit", type=Path, default=_HERE.parents[1], help="another checkout of the kit")
    add("--builder", default=_HERE.parents[1] / ".venv/bin/kit", help="the kit that builds pins")
    add("--cold", action="store_true", help="start each script as kit run does, with no fork")
    add("--download", action="store_true", help="first fetch the real weights")
    add("--list", action="store_true", help="print each run's command, and run nothing")
    add("-v", "--verbose", action="store_true", help="print findings and output too")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--plain", dest="mode", action="store_const", const="plain", help="without the kit")
    mode("--plant", dest="mode", action="store_const", const="plant", help="with a wrong kernel")
    mode("--watch", dest="mode", action="store_const", const="watch", help="as kit watch does")
    parser.set_defaults(mode="check")
    options = parser.parse_args()
    options.kit = options.kit.resolve()
    if not (options.kit / judging.NOTEBOOK).is_file():
        parser.error(f"{options.kit} is no checkout of the kit: it lacks {judging.NOTEBOOK}.")
    index, _, parts = options.shard.partition("/")
    if not (index.isdigit() and parts.isdigit() and 1 <= int(index) <= int(parts)):
        parser.error("--shard takes a part and the number of parts, as 1/4.")
    if options.cold and options.mode == "plant":
        parser.error("A fault is planted in a fork, so --plant cannot be --cold.")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    if not (runs := select(options)):
        parser.error("No program matches. --list shows them all.")
    options.runs = runs[int(index) - 1 :: int(parts)]
    return options


def select(options: argparse.Namespace) -> list[Run]:
    right = planted_programs() if options.mode == "plant" else PROGRAMS
    runs = [Run(program, precision) for program in right for precision in PRECISIONS]
    runs *= options.corpus != "wrong"
    if options.corpus != "right" and options.mode in ("check", "plain") and options.device == "cpu":
        runs += [Run(side, "float32") for side in SIDES]
    return [
        run
        for run in runs
        if options.half in (None, run.program.half) and options.precision in (None, run.precision)
        if any(
            fnmatchcase(word, pattern)
            for word in (run.program.name.split()[0], run.program.family, run.program.field)
            for pattern in options.names or ["*"]
        )
    ]


def keys(options: argparse.Namespace) -> dict[Run, str]:
    """Return what each result depends on: the kit, this runner, the environment and the script."""
    files = [*sorted((options.kit / "kit").rglob("*.py")), options.kit / judging.NOTEBOOK]
    files += [_HERE / "judging.py", *[_HERE / "planting.py"] * (options.mode == "plant")]
    code = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    shared = (options.mode != "plain" and code, options.mode, options.device, options.cold)
    return {
        run: hashlib.sha256(
            repr((shared, sys.prefix, run, run.program.path.read_text())).encode()
        ).hexdigest()[:16]
        for run in options.runs
    }


def main() -> int:
    options = parse()
    if options.list:
        for run in options.runs:
            print(f"{run.program.half:8}{run.program.name:40}{run.command}")
        return 0
    sys.path.insert(0, str(options.kit))
    if options.download:
        forking.call(lambda: judging.download(options.runs), seconds=3600)
    os.environ.update(judging.environment(options.device))
    key_of = keys(options)
    earlier = {} if options.again else {row["key"]: row for row in totals.read(options.out)}
    rows = [earlier[key] for key in key_of.values() if totals.is_final(earlier.get(key))]
    waiting = [run for run, key in key_of.items() if not totals.is_final(earlier.get(key))]
    for row in rows:
        print(totals.describe(row, options.verbose))
    if waiting:
        options.pythons = judging.build(waiting, options.builder)
        judging.prepare(waiting, options)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for run, ended in forking.each(
        lambda run: judging.judge(run, options), waiting, options.jobs, options.timeout
    ):
        row = judging.row(run, ended, options) | {"key": key_of[run]}
        with options.out.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(totals.describe(row, options.verbose), flush=True)
        rows.append(row)
    print(f"\n{totals.table(rows)}\n\nThe details are in {options.out}.")
    return int(any(map(totals.fails, rows)))


if __name__ == "__main__":
    sys.exit(main())
