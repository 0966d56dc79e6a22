"""Reading runs back, and merging them."""

import json
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup

from kit.errors import InputError
from kit.host.report import merge_runs, read_run, write_reports
from kit.results import Operators, Status, WrongOperator
from tests.host.report.runs import failed, known, passed, run_of, skipped, write_run

CASE = "llama/xla-cpu@xla"


def read(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2, "cases": "changed"}', "is in format 2, and this kit reads format 1"),
        ('{"format": 1, "cases": [', "not valid JSON.*line 1"),
        pytest.param("[" * 100_000, "not valid JSON", id="nested"),
        ("[]", "not a run's results"),
        ('{"format": true, "cases": []}', "not a run's results"),
        ('{"format": 1}', "not a run's results"),
        ('{"format": 1, "cases": null}', "damaged at cases"),
        ('{"format": 1, "cases": [{"id": "a", "status": "fine"}]}', r"cases\.0\.status"),
        ('{"format": 1, "cases": [{"status": "passed"}]}', r"cases\.0\.id"),
    ],
)
def test_bad_results_are_refused_by_name(content, message, tmp_path):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(InputError, match=message) as refusal:
        read_run(tmp_path)
    assert str(tmp_path) in str(refusal.value)


def test_a_wrong_folder_is_named_with_a_hint(tmp_path):
    with pytest.raises(InputError, match="There is no folder"):
        read_run(tmp_path / "absent")
    write_reports(run_of(passed()), tmp_path / "monday")
    with pytest.raises(InputError, match=r"Did you mean .*monday"):
        read_run(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_by_other_tools_and_releases_are_read(encoding, tmp_path):
    data = {"format": 1, "added": 1, "cases": [{"id": CASE, "status": "known", "added": 1}]}
    (tmp_path / "results.json").write_text(json.dumps(data), encoding=encoding)
    assert read_run(tmp_path / "results.json").cases[0].status is Status.KNOWN


def test_a_merged_folder_stands_alone(tmp_path):
    first = write_run(run_of(passed(), skipped()), tmp_path / "runs" / "shard 1 {é}")
    second = write_run(run_of(known(), machine={"platform": "Other"}), tmp_path / "runs" / "2")
    merged = merge_runs([first, second, first], tmp_path / "out")
    shutil.rmtree(tmp_path / "runs")
    assert len(merged.cases) == 3
    assert read_run(tmp_path / "out") == merged
    assert sorted(merged.machine.values()) == ["Linux x86_64", "Other"]
    pages = list((tmp_path / "out").rglob("*.html"))
    assert len(pages) == 3
    for page in pages:
        for link in read(page).select("a[href]"):
            path, _, anchor = map(unquote, link["href"].partition("#"))
            target = page.parent / path if path else page
            assert target.is_file()
            assert not anchor or read(target).find(id=anchor)


@pytest.mark.parametrize("order", [1, -1])
def test_a_pass_on_one_machine_does_not_hide_a_failure_on_another(order, tmp_path):
    good = write_run(run_of(passed(CASE)), tmp_path / "good" / "run")
    bad = write_run(run_of(failed(CASE)), tmp_path / "bad" / "run")
    out = tmp_path / "out"
    merged = merge_runs([good, bad][::order], out)
    assert merged.exit_code == 1
    assert [case.id for case in merged.cases] == [CASE, CASE]
    for case in merged.cases:
        assert case.status in read(out / case.report).title.text
    index = read(out / "index.html")
    assert index.find(id=CASE)["data-status"] == "failed"
    assert [tile.em.text for tile in index.select("td .tile")] == ["bad-run", "good-run"]
    names = [test.get("name") for test in ElementTree.parse(out / "junit.xml").iter("testcase")]
    assert len(set(names)) == 10


def test_a_merged_run_merges_again(tmp_path):
    runs = [write_run(run_of(passed()), tmp_path / name) for name in "abc"]
    merge_runs(runs[:2], tmp_path / "ab")
    merged = merge_runs([tmp_path / "ab", runs[2]], tmp_path / "out")
    assert [case.device["run"] for case in merged.cases] == ["ab/a", "ab/b", "c"]
    assert len(list((tmp_path / "out").rglob("report.html"))) == 3


def test_one_unfinished_shard_makes_the_whole_unfinished(tmp_path):
    write_reports(run_of(skipped()), tmp_path / "a")
    write_reports(run_of(interrupted=True), tmp_path / "b")
    assert merge_runs([tmp_path / "a", tmp_path / "b"], tmp_path / "out").exit_code == 130


def test_files_outside_a_run_are_not_copied(tmp_path):
    private = tmp_path / "private.txt"
    private.write_text("not for the report")
    case = passed(log="../private.txt", notebook=str(private), report="link.html")
    write_reports(run_of(case), tmp_path / "run")
    (tmp_path / "run" / "link.html").symlink_to(private)
    (merged,) = merge_runs([tmp_path / "run"], tmp_path / "out").cases
    assert (merged.log, merged.notebook, merged.report) == (None, None, None)
    assert len(merged.warnings) == 3
    assert not (tmp_path / "out" / "cases").exists()


def test_nothing_is_overwritten_but_a_runs_own_reports(tmp_path):
    first, second = (write_run(run_of(passed()), tmp_path / name) for name in "ab")
    with pytest.raises(InputError, match="not an empty folder"):
        merge_runs([first, second], first)
    (first / "index.html").unlink()
    assert merge_runs([first], first) == run_of(passed())
    assert (first / "index.html").exists()


def test_a_wrong_operators_files_move_with_its_case_and_its_issue_stays_text(tmp_path):
    case, script = failed(), "cases/llama--xla-cpu@xla/operators/mm/reproduce.py"
    issue = "```python\nprint('<b>')\n```"
    case.operators = Operators([WrongOperator("aten.mm", "aten.mm is wrong.", script, issue)])
    write_run(run_of(case), tmp_path / "a")
    (tmp_path / "a" / script).parent.mkdir(parents=True)
    for name in ("reproduce.py", "tensors.pt"):
        (tmp_path / "a" / script).with_name(name).write_text(name)
    merged = tmp_path / "merged"
    run = merge_runs([tmp_path / "a"], merged)
    shutil.rmtree(tmp_path / "a")
    for page in (merged / "index.html", merged / run.cases[0].report):
        link = page.parent / unquote(read(page).find("a", string="reproduce.py")["href"])
        assert link.with_name("tensors.pt").read_text() == "tensors.pt"
        assert issue in read(page).text
    assert "aten.mm is wrong" in (merged / "summary.md").read_text().replace("\\", "")
