"""The pages in a real browser's narrow window."""

import shutil
from pathlib import Path

import pytest

from kit.host.blame.compare import compare
from kit.host.blame.compare_report import write_comparison
from kit.host.blame.performance import Measuring
from kit.host.report import read_run, write_case_page, write_reports
from tests.host.report.runs import (
    html_output,
    mixed_run,
    notebook_with,
    passed,
    run_of,
    write_case,
)
from tests.host.report.swept import mixed_rows, sweep_of

STORED = Path(__file__).parents[1] / "stored/format-1/run"
UNFOLD = "document.querySelectorAll('details').forEach(fold => fold.open = true)"
# Text with a digit that reaches beyond the window, or beyond a box that scrolls or clips it.
CUT = """[...document.querySelectorAll("td, th")].filter(cell => {
  if (!cell.checkVisibility() || !/\\d/.test(cell.innerText) || cell.closest(".matrix")) return;
  const range = document.createRange();
  range.selectNodeContents(cell);
  const right = range.getBoundingClientRect().right - 1;
  for (let box = cell; box; box = box.parentElement)
    if (getComputedStyle(box).overflowX !== "visible" && right > box.getBoundingClientRect().right)
      return true;
  return right > innerWidth;
}).map(cell => cell.innerText)"""
LABELLED = """[...document.querySelectorAll("%s [data-label]")].map(
  cell => getComputedStyle(cell, "::before").content.replaceAll('"', "").trim()
    + ": " + cell.innerText
)"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    real = Path(shutil.copytree(STORED, folder / "real"))
    case = read_run(real).cases[-1]
    write_case_page(case, real)
    run = mixed_run()
    write_reports(run, folder / "old")
    for item in run.cases:
        item.packages = {"torch": "2.13.0.dev20261201+cpu"}
    write_reports(run, folder / "new")
    result = compare(folder / "old", folder / "new", Measuring("never"))
    write_comparison(result, folder / "comparison.html")
    return {
        "index": folder / "old/index.html",
        "case": real / case.report,
        "comparison": folder / "comparison.html",
        "sweep": write_case(sweep_of(*mixed_rows()), folder),
    }


@pytest.mark.parametrize("name", ["index", "case", "comparison", "sweep"])
def test_no_number_is_cut_at_any_width(browser, pages, name):
    browser.open(pages[name], width=390)
    browser.evaluate(UNFOLD)
    for width in (390, 768, 1200):
        browser.resize(width)
        browser.settle()
        assert browser.evaluate(CUT) == [], width
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert not browser.visible(".stacked")


def test_no_number_is_cut_without_javascript(browser, pages):
    browser.open(pages["case"], width=390, scripts=False)
    browser.evaluate(UNFOLD)
    assert browser.evaluate(CUT) == []


def test_a_stacked_value_has_the_label_of_its_own_column(browser, tmp_path):
    wide = "long&nbsp;name&nbsp;of&nbsp;a&nbsp;column"
    table = (
        f'<table><thead><tr><th></th><th colspan="2">loss</th></tr>'
        f"<tr><th></th><th>{wide}&nbsp;a</th><th>{wide}&nbsp;b</th></tr></thead>"
        '<tr><th rowspan="2">x</th><td>0.854</td><td>2</td></tr>'
        "<tr><td>3</td><td>4</td></tr></table>"
    )
    browser.open(write_case(passed(), tmp_path, notebook_with(html_output(table))), width=390)
    labelled = browser.evaluate(LABELLED % ".notebook")
    assert all(text.startswith("loss long") for text in labelled)
    assert [text.split("\xa0")[-1] for text in labelled] == ["a: 0.854", "b: 2", "a: 3", "b: 4"]
    assert browser.evaluate(LABELLED % ".checks")[1:3] == ["Measured: 2.1e-7", "Limit: 1.02e-4"]


def test_rows_that_the_filter_hid_get_their_labels(browser, tmp_path):
    write_reports(run_of(passed(), passed("sd2/cpu@stock")), tmp_path)
    browser.open(tmp_path / "index.html")
    browser.filter("sd2")
    browser.resize(390)
    browser.settle()
    browser.filter("cpu")
    assert browser.evaluate(LABELLED % ".timings").count("Step: 55 ms") == 2


def test_plots_keep_their_size_and_say_that_they_scroll(browser, pages):
    scales = "[...document.images].map(image => image.width / image.naturalWidth)"
    for width, hints in ((390, 3), (1200, 0)):
        browser.open(pages["case"], width=width)
        assert [round(scale, 1) for scale in browser.evaluate(scales)] == [1, 1, 1]
        assert len(browser.visible(".wider")) == hints
