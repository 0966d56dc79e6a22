"""A search's result as JSON, as a page, and as Markdown for an upstream issue."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from kit.host.blame.conclusion import Bisection, Culprit, changes_text, short
from kit.host.report.markdown import markdown_block, markdown_table, markdown_text
from kit.host.report.pages import write_page
from kit.results import to_json
from kit.textfiles import write_atomically
from kit.wording.text import listing, one_line, plural

REPORTS = ("bisect.json", "index.html", "issue.md")


def write_bisection(result: Bisection, folder: Path) -> None:
    if result.names_a_package:
        write_atomically(folder / "issue.md", ["\n\n".join(_markdown(result)), "\n"])
    write_page(
        folder / "index.html",
        "bisect.html.j2",
        result=result,
        notes=list(notes(result)),
        short=short,
        changes_text=changes_text,
    )
    # Last, since it marks the search as finished.
    write_atomically(folder / "bisect.json", [json.dumps(to_json(result), indent=1)])


def notes(result: Bisection) -> Iterator[str]:
    """What a reader must know beside the verdict."""
    for culprit in result.culprits + result.suspects:
        yield from _notes_on(culprit)
    if result.held:
        yield f"Held in the last two environments: {changes_text(result.held, 10)}."
    if result.failure is not None and result.failure.detail:
        yield result.failure.detail
    if result.location:
        yield result.location.detail
        if result.location.reproducer:
            yield f"The script {result.location.reproducer} shows it without the kit."


def _notes_on(culprit: Culprit) -> Iterator[str]:
    if culprit.source:
        yield f"{short(culprit.bad)} is {culprit.source}."
    if culprit.untested:
        versions = listing(map(short, culprit.untested), 8)
        yield f"The fault may have come with {culprit.package} {versions}: stepped over, unjudged."
    if culprit.dragged:
        moves = (f"{n} {short(old)} → {short(new)}" for n, (old, new) in culprit.dragged.items())
        yield f"{culprit.package} drags along {listing(moves, 8)}."


def _markdown(result: Bisection) -> Iterator[str]:
    yield f"## {markdown_text(result.sentence)}"
    named = result.culprits + result.suspects
    rows = [[item.package, item.good or "absent", item.bad or "absent"] for item in named]
    yield markdown_table(["Package", "Good", "Bad"], rows)
    if result.symptom:
        yield markdown_block(result.symptom)
    if lines := list(notes(result)):
        yield "\n".join(f"- {markdown_text(line)}" for line in lines)
    if result.reproduce:
        good, bad = result.reproduce
        yield "### To reproduce"
        yield "With accelerator-validation-kit. `good.txt` and `bad.txt` pin every package."
        yield markdown_block(f"{good}  # good\n{bad}  # bad", "sh")
        facts = [[name, value] for name, value in result.environment.items() if value]
        yield markdown_table(["Environment", ""], facts)
    rows = [
        [str(number), changes_text(trial.changes), trial.verdict.value, one_line(trial.detail, 200)]
        for number, trial in enumerate(result.trials, 1)
    ]
    yield f"<details><summary>{plural(len(rows), 'trial')}</summary>"
    yield markdown_table(["", "Changed from the good end", "Verdict", "Result"], rows)
    yield "</details>"
