"""A block's results for a notebook, a terminal and a failing test."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator
from html import escape
from pathlib import Path

import torch

from kit.job.curves import as_svg
from kit.results import DOES_NOT_APPLY, OFF, CaseResult, Check, Status
from kit.wording.labels import applying, label_counts, reason_lines, tally
from kit.wording.margin import margin, measurement
from kit.wording.text import GLYPHS, one_line, plural

_FINE = (Status.PASSED, Status.SKIPPED)
# Legible on a light and on a dark theme.
_COLOURS = {Status.PASSED: "#1a8a45", Status.FAILED: "#e03e3e", Status.ERROR: "#c27400"}
_CELL = "text-align: left; vertical-align: top"


def is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def show(case: CaseResult, files: Path | None) -> None:
    """Display the table in a notebook. Elsewhere print one line, beside the block's own output."""
    if is_notebook():
        forms = {"text/html": as_html(case, files), "text/plain": as_text(case, files)}
        sys.modules["IPython.display"].display(forms, raw=True)
    else:
        wrong = [] if case.status is Status.PASSED else [case.reason]
        print(one_line(" ".join([_headline(case), *wrong])), file=sys.stderr)


def failure(case: CaseResult, files: Path | None) -> str:
    """Return each wrong check with its place, measurement and limit."""
    lines = [_line(check) for check in applying(case.checks) if check.status not in _FINE]
    lines += [*filter(None, [case.crash]), *_reproducers(case, files)]
    return "\n".join([*(lines or [case.reason]), *_origin(case)])


def as_text(case: CaseResult, files: Path | None) -> str:
    lines = [_headline(case), *filter(None, [case.crash])]
    lines += [f"{GLYPHS[check.label]} {_line(check)}" for check in _judged(case)]
    for label in (OFF, DOES_NOT_APPLY):
        if names := [check.name for check in case.checks if check.label == label]:
            line = f"{GLYPHS[label]} {label}: {', '.join(names)}"
            lines.append(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False))
    return "\n".join([*lines, *_notes(case, files)])


def as_html(case: CaseResult, files: Path | None) -> str:
    parts = [f"<p><b>{_coloured(case.status, _headline(case))}</b></p>"]
    parts += [f"<p>{escape(case.crash)}</p>"] if case.crash else []
    if rows := "".join(map(_row, _judged(case))):
        header = ("Check", "Status", "Measured", "Limit", "Where", "Detail")
        head = "".join(f'<th style="{_CELL}">{name}</th>' for name in header)
        table = f"<thead><tr>{head}</tr></thead><tbody>{rows}</tbody>"
        parts.append(f'<table style="margin-left: 0; table-layout: auto">{table}</table>')
    parts += ["<div>", *map(as_svg, case.curves), "</div>"] if case.curves else []
    parts += [f"<p>{escape(note)}</p>" for note in _notes(case, files)]
    for label in (OFF, DOES_NOT_APPLY):
        if checks := [check for check in case.checks if check.label == label]:
            items = "".join(f"<li>{escape(line)}</li>" for line in reason_lines(checks, label))
            summary = f'<summary style="cursor: pointer">{label_counts(checks)}</summary>'
            parts.append(f"<details>{summary}<ul>{items}</ul></details>")
    return "".join(parts)


def as_page(case: CaseResult) -> str:
    style = "font: 15px/1.5 system-ui, sans-serif; color-scheme: light dark; margin: 20px"
    return (
        f'<!DOCTYPE html><html lang="en" style="{style}"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><style>td, th { padding: 2px 8px }'
        f"</style><title>{escape(_headline(case))}</title><p>{escape(case.reason)}</p>"
        f"{as_html(case, None)}</html>"
    )


def _judged(case: CaseResult) -> list[Check]:
    return [check for check in applying(case.checks) if check.label != OFF]


def _headline(case: CaseResult) -> str:
    verdict = {Status.PASSED: "passed", Status.FAILED: "failed"}.get(case.status, "has no verdict")
    counts = [(tally if case.status is Status.PASSED else label_counts)(_judged(case))]
    counts += [plural(len(case.warnings), "warning")] if case.warnings else []
    if any("unwatched run" in caveat for caveat in (case.scope.caveats if case.scope else ())):
        counts.append("and watching changed the training (see run.caveats)")
    return f"kit.watch {verdict}: {', '.join(counts)}".removesuffix(": ") + "."


def _line(check: Check) -> str:
    said = [] if check else [one_line(check.detail)]
    facts = ". ".join(filter(None, [measurement(check), *said]))
    return f"{check.name}{'' if check.label == Status.PASSED else f' ({check.label})'}: {facts}"


def _row(check: Check) -> str:
    shown = margin(check)
    status = _coloured(check.status, f"{GLYPHS[check.label]} {check.label}")
    short = [escape(check.name), status, shown.measured, shown.limit]
    cells = [f'<td style="{_CELL}; white-space: nowrap">{text}</td>' for text in short]
    cells += [f'<td style="{_CELL}">{escape(text)}</td>' for text in (check.where, check.detail)]
    return f"<tr>{''.join(cells)}</tr>"


def _coloured(status: Status, text: str) -> str:
    return f'<span style="color: {_COLOURS.get(status, "inherit")}">{escape(text)}</span>'


def _notes(case: CaseResult, files: Path | None) -> Iterator[str]:
    yield from _reproducers(case, files)
    yield from (f"Warning: {warning}" for warning in case.warnings)
    yield from (f"Workaround: {sentence}" for sentence in case.workarounds)
    yield from case.scope.caveats if case.scope else ()
    if unused := [text for text, has_matched in case.allow.items() if not has_matched]:
        yield f"Allowed, and not found: {', '.join(unused)}."
    yield from _origin(case)


def _reproducers(case: CaseResult, files: Path | None) -> Iterator[str]:
    for fault in case.operators.wrong if case.operators and files else ():
        if fault.reproducer:
            yield f"{files}/{fault.reproducer} shows the fault of {fault.where} without the kit."


def _origin(case: CaseResult) -> Iterator[str]:
    if case.scope:
        yield (
            f"Checked {case.scope.covers} on {case.device.get('name')}, with torch "
            f"{torch.__version__} in {case.interpreter}."
        )
