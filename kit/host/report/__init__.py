"""A run's results as HTML, JSON, JUnit, Markdown and terminal text."""

from kit.host.report.folder import read_run, write_reports
from kit.host.report.markdown import append_step_summary
from kit.host.report.merge import merge_runs
from kit.host.report.pages import write_case_page
from kit.host.report.terminal import case_line, print_recap

__all__ = [
    "append_step_summary",
    "case_line",
    "merge_runs",
    "print_recap",
    "read_run",
    "write_case_page",
    "write_reports",
]
