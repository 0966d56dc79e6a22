"""The report's look and its escaping, for pages and summaries that are not a run's own."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kit.host.report.files import write_atomically
from kit.host.report.markdown import fence_for, markdown_code, markdown_text
from kit.host.report.pages import templates
from kit.host.report.text import printable

__all__ = ["markdown_block", "markdown_code", "markdown_table", "markdown_text", "write_page"]


def write_page(path: Path, template: str, **values: Any) -> None:
    write_atomically(path, templates().get_template(template).generate(**values))


def markdown_block(text: str, language: str = "") -> str:
    fence = fence_for(text, 3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def markdown_table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *([markdown_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
