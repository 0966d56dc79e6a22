"""The four files of a run, and the terminal."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from rich.console import Console

from kit.errors import KitError
from kit.host.report import append_step_summary, case_line, print_recap, read_run, write_reports
from kit.host.report.markdown import MOST_BYTES
from kit.results import CaseResult, KnownFault, MovedPackage, Scope, Status
from kit.textfiles import write_atomically
from tests.host.report.runs import (
    FAULT,
    crashed,
    failed,
    known,
    large_run,
    mixed_run,
    passed,
    run_of,
    skipped,
    write_case,
)

MARKUP = "<xmp a=\"b\">'&amp;' ]]> [bold]x[/nope] ![a](b) *c* | ``` {{ 7 * 7 }} $d$"
CONTROLS = "\x00\x07\x1b[31m\x1b\x9b\u202e\udc80\uffff\r\n# e"


def awkward_run():
    text = MARKUP + CONTROLS
    case = failed(where=text)
    case.id = f"{text}/{text}@{text}"
    case.reason = case.rerun = case.checks[1].name = case.checks[1].detail = text
    case.checks[1].findings[0].exception = text
    case.warnings = case.workarounds = [text]
    case.parameters = case.packages = case.device = {text: text}
    case.scope = Scope(text, text, [text])
    case.known = [KnownFault(text, text, text)]
    case.moved = [MovedPackage(text, text, text, text)]
    return run_of(case, CaseResult("a/b@c", Status.SKIPPED, text), command=text)


def junit(run, folder):
    write_reports(run, folder)
    return ElementTree.parse(folder / "junit.xml").getroot()


def outcomes(root):
    return {(t.get("classname"), t.get("name")): t[0].tag for t in root.iter("testcase")}


def recap(run, folder, **options):
    console = Console(file=io.StringIO(), width=40, **options)
    print_recap(run, folder, console)
    return console.file.getvalue()


def test_results_are_strict_json_and_read_back(tmp_path):
    run = mixed_run()
    write_reports(run, tmp_path)
    assert read_run(tmp_path) == run
    run.cases[0].checks[0].measured = float("inf")
    write_reports(run, tmp_path)
    data = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert data["cases"][0]["checks"][0]["measured"] is None


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def parts():
        yield "half"
        raise OSError("No space left on device")

    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", parts())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_threads_leave_four_files_that_agree(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: write_reports(large_run(rows), tmp_path), range(1, 5)))
    assert len(list(tmp_path.iterdir())) == 4
    for name in ("index.html", "summary.md"):
        assert f" of {len(read_run(tmp_path).cases)} cases" in (tmp_path / name).read_text()


def test_importing_loads_nothing_heavy():
    code = "import sys, kit.host.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"nbconvert", "nbformat", "pydantic", "torch", "kit.host.execution"} & set(loaded)


def test_junit_has_a_test_for_each_check(tmp_path):
    root = junit(run_of(failed(), known(), skipped()), tmp_path)
    tests = outcomes(root)
    assert tests["llama/xla-cpu@xla", "gradients"] == "failure"
    assert tests["llama/xla-cpu@xla", "outputs"] == "system-out"
    assert tests["resnet/xla-cpu@xla", "buffers"] == "skipped"
    assert tests["bert/cuda@stock", "case"] == "skipped"
    counts = [root.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["12", "1", "0", "4"]
    assert "measured 0.69, limit 1e-4" in root.find(".//failure").get("message")
    assert FAULT.title in root.find(".//skipped[@type='known']").get("message")


@pytest.mark.parametrize(
    "run",
    [
        run_of(crashed()),
        run_of(passed(status=Status.FAILED)),
        run_of(passed(), interrupted=True),
        run_of(skipped()),
        run_of(),
    ],
)
def test_junit_is_red_whenever_the_exit_code_is(run, tmp_path):
    assert {"failure", "error"} & set(outcomes(junit(run, tmp_path)).values())


def test_the_index_links_each_cell_and_anchors_each_case(tmp_path):
    run = mixed_run()
    write_reports(run, tmp_path)
    page = BeautifulSoup((tmp_path / "index.html").read_text(), "html.parser")
    assert "size tiny with random weights" in page.h1.text
    assert {tile["href"] for tile in page.select(".tile")} == {
        case.report or f"#{case.id}" for case in run.cases
    }
    entries = [entry["id"] for entry in page.select("details.case")]
    assert sorted(entries) == sorted(case.id for case in run.cases)
    assert entries[0] == "llama/xla-cpu@xla"


def test_timings_taken_beside_other_cases_are_marked(tmp_path):
    write_reports(run_of(passed(), passed("sd2/cpu@stock", shared_machine=True)), tmp_path)
    page = BeautifulSoup((tmp_path / "index.html").read_text(), "html.parser")
    assert [row.td.text for row in page.select(".timings tr[data-case]")] == ["55 ms", "55 ms †"]
    assert "† Timed while other cases ran" in page.text


def test_every_format_tells_the_whole_story(tmp_path):
    write_reports(mixed_run(), tmp_path)
    summary = MarkdownIt().render((tmp_path / "summary.md").read_text())
    pages = [(tmp_path / "index.html").read_text(), summary]
    texts = [BeautifulSoup(page, "html.parser").text for page in pages]
    for text in [*texts, recap(mixed_run(), tmp_path)]:
        for fact in (
            "2 of 8 cases failed",
            "size tiny with random weights",
            "bf16 shows only gross faults",
            "6,900× the limit",
            "model.embed_tokens.weight",
            "kit run llama+bf16/xla-cpu@xla",
            "SIGSEGV",
            FAULT.cause,
            "No CUDA device",
            "A known fault did not show",
            "Tied the weights again",
            "5.27.1 → 5.28.0.dev0 (commit 0a1b2c3)",
        ):
            assert fact in text


def test_text_stays_text_in_html(tmp_path):
    run = awkward_run()
    write_reports(run, tmp_path)
    for path in (tmp_path / "index.html", write_case(run.cases[0], tmp_path, log=MARKUP)):
        source = path.read_text()
        page = BeautifulSoup(source, "html.parser")
        assert page.xmp is None
        assert MARKUP + r"\x00\x07\x1b\x9b\u202e\udc80\uffff" in page.select_one(".command").text
        assert not set("\x00\x07\x1b\x9b\u202e") & set(source)


def test_text_stays_text_in_xml_and_json(tmp_path):
    root = junit(awkward_run(), tmp_path)
    assert MARKUP in root.find(".//failure").get("message")
    assert read_run(tmp_path).cases[0].reason == MARKUP + CONTROLS


def test_text_stays_text_in_markdown(tmp_path):
    write_reports(awkward_run(), tmp_path)
    html = MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text())
    page = BeautifulSoup(html, "html.parser")
    assert not page.select("xmp, img, a, em, h1")
    assert all(MARKUP in page.select_one(tag).text for tag in ("h2", "h4", "li", "pre"))
    assert page.td.text == MARKUP.partition("/")[0]
    assert len(page.select("thead th")) == 3


def test_text_stays_text_in_the_terminal(tmp_path):
    run = awkward_run()
    for text in (recap(run, tmp_path, color_system=None), case_line(run.cases[0]).plain):
        assert MARKUP in text
        assert text.replace("\n", "").isprintable()


def test_the_recap_ends_with_an_unbroken_path(tmp_path):
    assert recap(mixed_run(), tmp_path).endswith(f"Report: {tmp_path / 'index.html'}\n")


def test_a_case_line_has_glyph_word_and_reason():
    assert case_line(passed()).plain == "✓ passed  bert/cpu@stock  12.3 s  4 checks"
    assert case_line(skipped()).plain == "– skipped bert/cuda@stock  No CUDA device was found."


def test_the_step_summary_is_appended_only_when_asked_for(tmp_path, monkeypatch):
    target = tmp_path / "step.md"
    target.write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "")
    append_step_summary(run_of(failed()))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(target))
    append_step_summary(run_of(passed()))
    assert target.read_text().startswith("earlier\n## ✓ 1 case passed.")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    with pytest.raises(KitError, match="GITHUB_STEP_SUMMARY"):
        append_step_summary(run_of(passed()))


def test_a_long_summary_is_cut_to_what_github_accepts(tmp_path):
    cases = [failed(f"model-{n}/cpu@stock") for n in range(10)]
    for case in cases:
        case.rerun = "x" * (MOST_BYTES // 5)
    write_reports(run_of(*cases), tmp_path)
    summary = (tmp_path / "summary.md").read_bytes()
    assert len(summary) < 2**20
    assert summary.endswith(b"see `index.html`.\n")
