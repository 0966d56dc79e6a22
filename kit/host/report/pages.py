"""The HTML pages. Each is one file that loads nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup, escape

from kit.host.report import cases, coverage, digest, keywords, rows, sweep, tables, terms
from kit.host.report.files import file_inside, read_tail
from kit.host.report.links import fragment, link
from kit.job.curves import as_svg
from kit.results import CaseResult, Status
from kit.textfiles import write_atomically
from kit.wording import labels, text
from kit.wording.margin import margin, measurement

if TYPE_CHECKING:
    from kit.host.report.notebook import Cells

TEMPLATES = Path(__file__).with_name("templates")

_BACK_LINK = re.compile(r'(?<=<a class="back" href=")[^"]*')
# Each with what an earlier merge put there.
_TITLE = re.compile(r"<title>([^<]*?)(?: \[[^<\[]*\])?</title>")
_ORIGIN = re.compile(r'(?:<p class="muted origin">.*?</p>)?(?=<h1>)')


def write_page(path: Path, template: str, **values: Any) -> None:
    write_atomically(path, _templates().get_template(template).generate(**values))


def write_case_page(case: CaseResult, run_folder: Path) -> None:
    """Write the page at `case.report`: the verdict, then as much of the notebook as there is."""
    if not case.report:
        return
    folder = Path(run_folder)
    notebook, log = file_inside(folder, case.notebook), file_inside(folder, case.log)
    cells, trouble = _cells(notebook, case)
    write_page(
        folder / case.report,
        "case.html.j2",
        case=case,
        sweep=sweep.SweepReport(case) if case.architectures else None,
        cells=cells,
        trouble=trouble,
        log_tail=_log_tail(log),
        back=_back_link(case.report, case.id),
        notebook_link=notebook and link(case.report, case.notebook),
        log_link=log and link(case.report, case.log),
    )


def copy_case_page(source: Path, run_folder: Path, target: str, anchor: str, run: str) -> None:
    """Copy a case's page into a merged run.

    Only its way back and its run's name change, so merging renders no notebook again.
    """
    page = source.read_text(encoding="utf-8", errors="replace")
    name = escape(text.printable(run))
    page = _BACK_LINK.sub(lambda _: _back_link(target, anchor), page, count=1)
    page = _TITLE.sub(lambda found: f"<title>{found[1]} [{name}]</title>", page, count=1)
    origin = f'<p class="muted origin">From the run <b>{name}</b></p>'
    write_atomically(run_folder / target, [_ORIGIN.sub(lambda _: origin, page, count=1)])


def _cells(notebook: Path | None, case: CaseResult) -> tuple[Cells | None, str]:
    """Return the notebook as HTML, or why there is none."""
    if notebook is None:
        return None, "" if case.status is Status.SKIPPED else "There is no notebook to show."
    from kit.host.report.notebook import render_notebook  # nbconvert is slow to import

    try:
        return render_notebook(notebook, case), ""
    except Exception as error:  # a killed kernel can leave anything; the verdict must still show
        return None, text.one_line(f"The notebook cannot be shown. {type(error).__name__}: {error}")


def _log_tail(log: Path | None) -> str:
    try:
        return text.screen_text(read_tail(log)) if log else ""
    except OSError as error:
        return f"The log cannot be read: {error.strerror}."


def _back_link(page: str, anchor: str) -> str:
    return link(page, "index.html") + fragment(anchor)


def _shown(value: Any) -> Any:
    return text.printable(value) if type(value) is str else value


def _parameter(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    script = "".join((TEMPLATES / name).read_text("utf-8") for name in ("fit.js", "report.js"))
    environment.globals.update(
        Status=Status,
        GLYPHS=text.GLYPHS,
        PROBLEMS=cases.PROBLEMS,
        WRONG=sweep.WRONG,
        TERMS=terms.TERMS,
        STATUSES=terms.STATUSES,
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
    helpers = (
        margin, measurement, text.number, text.duration, text.memory, text.plural, text.one_line,
        cases.brief, cases.case_verdict, coverage.case_coverage, cases.known_checks, cases.moves,
        cases.distinct_faults, cases.allowed_findings, cases.diagnosis, cases.frame_lines,
        rows.is_partial, sweep.reason, text.listing,
        labels.applying, labels.label_counts, labels.names_by_reason,
        cases.ran_in, coverage.caveats, tables.grid, tables.versions, tables.step_bars,
        cases.origin, digest.failure_size, keywords.case_words, keywords.row_words,
    )  # fmt: skip
    environment.filters.update({helper.__name__: helper for helper in helpers})
    environment.filters.update(
        fragment=fragment,
        plot=lambda curve: Markup(as_svg(curve)),
        parameter=_parameter,
        link=lambda path, page="index.html": link(page, path),
    )
    return environment
