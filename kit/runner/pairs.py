"""Generates notebooks/pairs/: each workload on each device that any machine has, ready to open."""

from __future__ import annotations

import ast
import json
from pathlib import Path
from typing import Any

import nbformat

from kit.runner.catalog import SHIPPED, Catalog, load_catalog
from kit.runner.kernelspec import kernelspec
from kit.runner.notebook import read_notebook
from kit.runner.options import Selection
from kit.runner.plan import catalog_parameters
from kit.runner.selection import select

PAIRS = SHIPPED / "notebooks" / "pairs"
DEVICES = ("cpu", "xla-cpu")


def pair_notebooks(catalog: Catalog) -> dict[str, str]:
    """The text of each pair, by its file's name."""
    pairs = {}
    cases = select(catalog, Selection(cases=tuple(f"*/{device}" for device in DEVICES)))
    for case in (case for case in cases if case.applies):
        notebook = read_notebook(Path(case.workload.notebook))
        for cell in notebook.node.cells:
            if "parameters" in cell.metadata.tags:
                cell.source = _with_defaults(cell.source, catalog_parameters(case, notebook))
            if not cell.metadata.tags:
                del cell.metadata["tags"]
        notebook.node.metadata.update(
            kernelspec=kernelspec(case.stack), kit={"workload": case.name}
        )
        pairs[f"{case.name}-{case.device}.ipynb"] = nbformat.writes(notebook.node) + "\n"
    return pairs


def _with_defaults(source: str, values: dict[str, Any]) -> str:
    """Only the values change: annotations and comments stay for the reader."""
    lines = [line.encode() for line in source.split("\n")]  # ast counts columns in bytes
    for statement in reversed(ast.parse(source).body):
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=old)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as old)
            ) if name in values:
                value = values[name]
                text = json.dumps(value, ensure_ascii=False) if type(value) is str else repr(value)
                first, last = old.lineno - 1, (old.end_lineno or old.lineno) - 1
                before, after = lines[first][: old.col_offset], lines[last][old.end_col_offset :]
                lines[first : last + 1] = [before + text.encode() + after]
    return b"\n".join(lines).decode()


def main() -> None:
    pairs = pair_notebooks(load_catalog(SHIPPED))
    PAIRS.mkdir(exist_ok=True)
    for path in PAIRS.glob("*.ipynb"):
        if path.name not in pairs:
            path.unlink()
    for name, text in pairs.items():
        (PAIRS / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
