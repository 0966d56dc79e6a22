"""A comparison in the terminal, and as a page, JSON and Markdown."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from rich.text import Text

from kit.errors import KitError
from kit.host.blame.changes import Kind
from kit.host.blame.compare import Move, RunDiff
from kit.host.blame.conclusion import short
from kit.host.blame.performance import Performance
from kit.host.report.markdown import markdown_block, markdown_code, markdown_text
from kit.host.report.pages import write_page
from kit.host.report.tables import LEADING_PACKAGES
from kit.results import Status, to_json
from kit.textfiles import write_atomically
from kit.wording.text import GLYPHS, duration, listing, memory, one_line, printable

_SECTIONS = (
    (Kind.WORSE, "Worse", Status.FAILED, "red"),
    (Kind.BETTER, "Better", Status.PASSED, "green"),
    (Kind.OLD, "Old failures", Status.KNOWN, "yellow"),
    (Kind.NOTE, "Notes", Status.SKIPPED, "dim"),
)
_VERDICTS = {
    0: (Status.PASSED, "green"),
    1: (Status.FAILED, "red"),
    5: (Status.UNVALIDATED, "cyan"),
}


def write_comparison(result: RunDiff, page: Path) -> None:
    """comparison.json and comparison.md go beside the page."""

    def link(run: str) -> str:
        return quote(os.path.relpath(Path(run).resolve(), page.parent.resolve()), errors="replace")

    markdown = "\n\n".join(_markdown(result)) + "\n"
    record = to_json(result) | {"verdict": result.verdict}
    try:
        write_atomically(page.with_name("comparison.json"), [json.dumps(record, indent=1)])
        write_atomically(page.with_name("comparison.md"), [markdown])
        write_page(
            page,
            "compare.html.j2",
            result=result,
            tone=_VERDICTS[result.exit_code][0],
            sections=_SECTIONS,
            moved=_leading_first(result.moved),
            folders={"old": link(result.old), "new": link(result.new)},
        )
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            with open(summary, "a", encoding="utf-8") as file:
                file.write(f"\n{markdown[:100_000]}")
    except OSError as error:
        raise KitError(f"Cannot write {error.filename}: {error.strerror}.") from None


def comparison_lines(result: RunDiff, page: Path) -> Iterator[Text]:
    """What got worse comes last, where the eye lands."""
    if result.moved:
        yield Text("\nPackages that moved", "bold")
        yield Text(f"  {one_line(_moves(result), 2000)}")
    if result.performance:
        yield Text("\nSpeed and memory", "bold")
    for item in result.performance:
        quiet = "" if item.speed else f"  {item.detail}"
        yield Text.assemble(f"  {one_line(item.label)}  {_figures(item)}", (one_line(quiet), "dim"))
    for kind, title, status, colour in reversed(_SECTIONS):
        if found := result.having(kind):
            yield Text(f"\n{title}", "bold")
        for change in found:
            yield Text.assemble(
                (f"  {GLYPHS[status]} {one_line(change.label)}", colour),
                f"  {one_line(f'{change.subject}: {change.text}')}",
            )
    status, colour = _VERDICTS[result.exit_code]
    yield Text(f"\n{GLYPHS[status]} {one_line(result.verdict)}", f"bold {colour}")
    if result.bisect:
        yield Text(f"Find the cause: {printable(result.bisect)}")
    yield Text(f"Comparison: {printable(str(page))}")


def _markdown(result: RunDiff) -> Iterator[str]:
    yield f"## {GLYPHS[_VERDICTS[result.exit_code][0]]} {markdown_text(result.verdict)}"
    for kind, title, _, _ in _SECTIONS:
        if found := result.having(kind):
            yield f"### {title}"
            yield "\n".join(
                f"- {markdown_code(c.label)} {markdown_text(f'{c.subject}: {c.text}')}"
                for c in found
            )
    if result.moved:
        yield f"### Packages that moved\n\n{markdown_text(_moves(result))}"
    if result.bisect:
        yield markdown_block(result.bisect, "sh")


def _leading_first(moves: list[Move]) -> list[Move]:
    return sorted(moves, key=lambda move: (move.package not in LEADING_PACKAGES, move.package))


def _moves(result: RunDiff) -> str:
    moves = _leading_first(result.moved)
    return listing((f"{m.package} {short(m.old)} → {short(m.new)}" for m in moves), 20)


def _figures(item: Performance) -> str:
    step = f"step {duration(item.old_step_seconds)} → {duration(item.new_step_seconds)}"
    if not (item.old_memory_bytes or item.new_memory_bytes):
        return f"{step}. "
    return f"{step}, peak {memory(item.old_memory_bytes)} → {memory(item.new_memory_bytes)}. "
