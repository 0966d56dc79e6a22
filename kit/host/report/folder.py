"""A run's folder: writing its four reports, and reading its results back."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import Any

from kit.errors import InputError
from kit.host.report.digest import Digest
from kit.host.report.junit import junit_xml
from kit.host.report.markdown import summary_markdown
from kit.host.report.migration import migrate
from kit.host.report.pages import write_page
from kit.host.report.sweep import sweeps
from kit.results import FORMAT, RunResult, to_json
from kit.textfiles import write_atomically

RESULTS = "results.json"

_REMEDY = "Name a folder that `kit run` wrote."
_writing = threading.Lock()  # so that the four files tell of the same moment


def write_reports(run: RunResult, run_folder: Path) -> None:
    """Write results.json, junit.xml, summary.md and index.html, each atomically."""
    folder = Path(run_folder)
    with _writing:
        encoder = json.JSONEncoder(indent=1, allow_nan=False, default=str)
        write_atomically(folder / RESULTS, encoder.iterencode(to_json(run)))
        digest = Digest(run)
        write_atomically(folder / "junit.xml", [junit_xml(digest)])
        write_atomically(folder / "summary.md", [summary_markdown(digest)])
        swept = sweeps(run.cases)
        for sweep in swept:
            if not sweep.case.report:
                write_page(folder / sweep.page, "sweep.html.j2", sweep=sweep)
        write_page(folder / "index.html", "index.html.j2", digest=digest, run=run, sweeps=swept)


def results_file(folder: Path) -> Path:
    """Return the path of a run's results.json, given its folder or the file itself."""
    path = Path(folder)
    return path if path.is_file() and path.suffix.lower() == ".json" else path / RESULTS


def read_run(folder: Path) -> RunResult:
    """Return the results in a run's folder."""
    path = results_file(folder)
    data = _read_json(path)
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is int and found > FORMAT:
        raise InputError(
            f"{path} is in format {found}, and this kit reads format {FORMAT}.",
            "Upgrade the kit to the release that wrote it.",
        )
    if type(found) is not int or found != FORMAT or "cases" not in data:
        raise InputError(
            f'{path} is not a run\'s results: it needs "format": 1 and "cases".', _REMEDY
        )
    run = _validate(data, path)
    run.cases = list(map(migrate, run.cases, data["cases"]))
    return run


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # given bytes, it sees through a BOM and UTF-16
    except (FileNotFoundError, NotADirectoryError):
        raise _no_results(path.parent) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", _REMEDY) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.", "Copy the run again.") from error


def _no_results(folder: Path) -> InputError:
    if not folder.is_dir():
        return InputError(f"There is no folder {folder}.", _REMEDY)
    inside = sorted(folder.glob(f"*/{RESULTS}"))
    hint = f"Did you mean a run inside it, such as {inside[-1].parent}?" if inside else _REMEDY
    return InputError(f"{folder} holds no {RESULTS}.", hint)


def _validate(data: dict[str, Any], path: Path) -> RunResult:
    from pydantic import TypeAdapter, ValidationError  # slow to import, and most runs read none

    try:
        return TypeAdapter(RunResult).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(
            f"{path} is damaged at {place}: {first['msg']}.", "Copy the run again, or rerun it."
        ) from error
