"""The report's look and its escaping, for pages and summaries that are not a run's own."""

from kit.host.report.markdown import markdown_block, markdown_code, markdown_table, markdown_text
from kit.host.report.pages import write_page

__all__ = ["markdown_block", "markdown_code", "markdown_table", "markdown_text", "write_page"]
