"""Finding one's way through the pages, in a real browser: links, the filter, Back and terms."""

from dataclasses import replace

import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from kit.host.blame.compare import compare
from kit.host.blame.compare_report import write_comparison
from kit.host.blame.performance import Measuring
from kit.host.report import merge_runs, write_reports
from kit.results import Status
from tests.host.report.runs import (
    crashed,
    failed,
    html_output,
    large_run,
    mixed_run,
    notebook_with,
    passed,
    run_of,
    write_case,
    write_run,
)
from tests.host.report.swept import mixed_rows, row, sweep_of, wrong

CASE = "llama/xla-cpu@xla"
SHOWN = ".case > summary b"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_run(mixed_run(), tmp_path_factory.mktemp("run")) / "index.html"


def follow(browser, selector):
    with browser.loading():
        browser.click(selector)


def comparison(old, new, out):
    write_comparison(compare(old, new, Measuring("never")), out / "index.html")
    return out / "index.html"


def test_a_large_runs_headline_has_the_size_and_a_link_that_works_every_time(browser, tmp_path):
    run = large_run(6)
    run.cases[7].checks[1].measured = 0.854
    write_reports(run, tmp_path)
    browser.open(tmp_path / "index.html")
    assert browser.visible(".causes .size") == ["up to 0.854 against 1e-4: 8,540× the limit"]
    assert browser.in_view(".causes .size")
    for spoil in ("", "document.querySelector(':target').open = false", "filter"):
        browser.filter("SIGSEGV") if spoil == "filter" else browser.evaluate(spoil)
        browser.evaluate("scrollTo(0, 0)")
        browser.click(".causes a")
        browser.settle()
        assert browser.evaluate("scrollY") > 0
        assert browser.in_view(":target .checks")


def test_a_cases_page_leads_to_its_failing_cell_its_traceback_and_its_log(browser, tmp_path):
    status = '<span class="kit-status kit-{0}">{0}</span>'.format
    table = '<table class="kit-check"><tr><td>{}</td><td>{}</td></tr></table>'.format
    notebook = notebook_with(html_output(table("outputs", status("passed"))))
    outputs = {
        "gradients()": html_output(table("gradients", status("failed"))),
        "step()\n" * 80: new_output("error", ename="OSError", evalue="", traceback=["No room"]),
    }
    filler = "Some words.\n\n" * 40
    for source, output in outputs.items():
        cell = new_code_cell(source, execution_count=2, outputs=[output])
        notebook.cells += [new_markdown_cell(filler), cell, new_markdown_cell(filler)]
    browser.open(write_case(replace(failed(), crash="OSError"), tmp_path, notebook))
    expected = {
        ".jumps a:nth-of-type(1)": "gradients()",
        ".checks th a": "gradients()",
        ".jumps a:nth-of-type(2)": "Stopped in this cell",
        ".jumps a:nth-of-type(3)": "No room",
        ".jumps a:nth-of-type(4)": "the last line",
    }
    for link, text in expected.items():
        browser.evaluate("scrollTo(0, 0)")
        assert browser.in_view(link)
        browser.click(link)
        browser.settle()
        assert browser.in_view(":target")
        assert text in browser.visible(":target")[0]


def test_only_what_exists_is_linked(browser, index, tmp_path):
    browser.open(index.parent / passed().report)
    assert not browser.visible(".jumps")
    browser.open(index.parent / crashed().report)
    assert browser.visible(".jumps a") == ["the end of the log ↓"]
    verdict = new_output("error", ename="ValidationFailedError", evalue="It failed.", traceback=[])
    browser.open(write_case(failed(), tmp_path, notebook_with(verdict)))
    browser.click(".jumps a")
    assert browser.visible(":target .closing") == ["It failed."]


@pytest.mark.parametrize("by_anchor", [False, True])
def test_back_and_reload_keep_the_filter(browser, index, by_anchor):
    browser.open(index)
    browser.click("[data-filter=failed]")
    browser.filter("bf16")
    if by_anchor:
        browser.click(".timings tbody tr:not([hidden]) a")
        browser.settle()
    follow(browser, ".tile:not([hidden])")
    assert browser.visible(".back")
    browser.back()
    for _ in range(2):
        assert browser.evaluate("document.querySelector('input').value") == "bf16"
        assert len(browser.visible("[data-filter=failed][aria-pressed=true]")) == 1
        assert browser.visible(SHOWN) == ["llama+bf16/xla-cpu@xla"]
        with browser.loading():
            browser.call("Page.reload")


def test_the_filter_finds_what_was_recorded_and_none_of_the_pages_labels(browser, index):
    browser.open(index)
    found = {
        "tied weights": ["llama+bf16/cpu@stock"],  # a workaround
        "did not show": ["bert/xla-cpu@xla"],  # a warning
        "divides": ["resnet/xla-cpu@xla"],  # a known fault's cause
        "0a1b2c3": ["bert/xla-cpu@xla"],  # a package's source
        "gross": ["llama+bf16/cpu@stock"],  # a caveat
        **{label: [] for label in ("copy", "notebook", "margin", "status", "rerun")},
    }
    for text, cases in found.items():
        browser.filter(text)
        assert browser.visible(SHOWN) == cases, text
    browser.filter("tied")
    assert [text.split("\n")[0] for text in browser.visible(".notes li")] == [
        "Tied the weights again."
    ]


def test_a_sweeps_filter_finds_kernels_and_faults_but_no_hidden_text(browser, tmp_path):
    browser.open(write_case(sweep_of(*mixed_rows()), tmp_path))
    found = {"topk": ["llama"], "buffers": ["resnet"], "position_ids": [], "copy": []}
    for text, rows in found.items():
        browser.filter(text)
        assert [name.split()[0] for name in browser.visible(".matrix tbody th")] == rows


def test_a_merged_case_shows_its_run_and_is_compared_with_itself(browser, tmp_path):
    good = write_run(run_of(passed(CASE), passed()), tmp_path / "monday")
    bad = write_run(run_of(failed(CASE)), tmp_path / "tuesday")
    merge_runs([good, bad], tmp_path / "week")
    browser.open(tmp_path / "week/index.html")
    assert browser.visible(".case > summary .run") == ["tuesday", "monday", "monday"]
    browser.filter("monday")
    assert browser.visible(SHOWN) == ["bert/cpu@stock", CASE]
    browser.open(comparison(bad, tmp_path / "week", tmp_path / "out"))
    assert browser.visible("h2")[:2] == ["Old failures", "Notes"]
    assert browser.visible(".known b") == [f"{CASE} [tuesday]"]
    follow(browser, ".known b a")
    assert browser.visible(".origin") == ["From the run tuesday"]
    again = merge_runs([tmp_path / "week"], tmp_path / "month")
    browser.open(tmp_path / "month" / again.cases[-1].report)
    assert browser.visible(".origin") == ["From the run week/tuesday"]
    assert browser.evaluate("document.title") == f"✗ {CASE}: failed [week/tuesday]"


def test_each_row_of_a_comparison_leads_to_its_case(browser, tmp_path):
    parts = [
        sweep_of(item, case_id=f"architectures~{number}of2/cpu@stock")
        for number, item in enumerate([row("a", wrong("a")), row("b")], 1)
    ]
    old = run_of(passed(CASE), passed("gone #1/cpu@stock"), passed(), sweep_of(row("a"), row("b")))
    new = run_of(failed(CASE), replace(passed(), status=Status.SKIPPED, report=None), *parts)
    folders = write_run(old, tmp_path / "old é"), write_run(new, tmp_path / "new")
    browser.open(comparison(*folders, tmp_path / "out"))
    assert "Missing from the new run. In the old one it passed." in browser.visible("main")[0]
    expected = {
        ".failed li:nth-child(1) b a": f"{CASE} ✗ failed",
        ".failed li:nth-child(1) .before": f"{CASE} ✓ passed",
        ".failed li:nth-child(2) b a": "skipped\nbert/cpu@stock",
        ".failed li:nth-child(3) b a": "Its parts together",
        ".failed li:nth-child(4) b a": "gone #1/cpu@stock ✓ passed",
        ".timings th a": f"{CASE} ✗ failed",
    }
    for link, text in expected.items():
        follow(browser, link)
        assert text in "".join(browser.visible("h1, :target > summary"))
        browser.back()


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (passed(CASE), "Not compared: the runs share no case."),
        (passed(packages={}), "Not compared: no case has its packages on record in both runs."),
        (passed(), "None."),
    ],
)
def test_no_package_moved_only_where_packages_were_compared(browser, tmp_path, new, words):
    write_reports(run_of(passed()), tmp_path / "old")
    write_reports(run_of(new), tmp_path / "new")
    browser.open(comparison(tmp_path / "old", tmp_path / "new", tmp_path / "out"))
    assert browser.visible("section:last-child p")[0].startswith(words)


def test_the_pages_explain_their_terms_on_the_first_screen(browser, index):
    for page in (index, index.parent / "cases/resnet--xla-cpu@xla/report.html"):
        browser.open(page, scripts=False)
        assert browser.in_view(".terms")
        assert browser.visible(".terms b") == ["case", "stack", "known"]
        assert browser.visible(".legend b") == ["check", "noise"]
        assert not browser.visible(".terms dt")
        browser.click(".terms summary")
        explained = {term.split()[-1] for term in browser.visible(".terms dt")}
        assert {"workload", "margin", "finding", "workaround", *Status} <= explained
