"""`kit history` on made-up nightlies."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from urllib.parse import unquote

import pytest
import typer
from typer.testing import CliRunner

from kit.errors import InputError
from kit.host.blame.sides import read_side
from kit.host.cli import app
from kit.host.execution.verdict import INTERRUPTED
from kit.host.history.page import state, subjects
from kit.host.history.plots import case_row, check_rows
from kit.host.history.story import read_story
from kit.host.planning.catalog import load_catalog
from kit.host.report import merge_runs
from kit.results import Architecture, Check, MovedPackage, Status, to_json
from tests.host.report.runs import crashed, failed, known, passed, run_of, skipped

CASE = "bert/cpu@stock"
MAKERS = {".": passed, "F": failed, "E": crashed, "s": skipped, "k": known}


def day(number):
    return str(date(2026, 12, 1) + timedelta(number))


def write_night(folder, number, *cases, **fields):
    run = run_of(*cases, started=f"{day(number)}T03:00:00+00:00", **fields)
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(json.dumps(to_json(run)))
    return folder


def result(letter, release="1", case_id=CASE):
    case = MAKERS[letter](case_id)
    case.packages = case.packages and case.packages | {"transformers": f"5.{release}"}
    return case


def write_nights(root, verdicts, releases=None):
    """A letter and a release of transformers for each night. A space leaves the case out."""
    for number, letter in enumerate(verdicts):
        cases = [result(letter, releases[number] if releases else "1")] if letter != " " else []
        write_night(root / f"run-{99 - number}", number, *cases, passed("steady/cpu@stock"))
    return root


def history(*arguments):
    return CliRunner().invoke(app, ["history", *map(str, arguments)], catch_exceptions=False)


def test_a_failure_has_its_first_night_its_moves_and_a_command_that_bisect_accepts(tmp_path):
    story = read_story([write_nights(tmp_path / "my runs", "..s FF", "122334")])
    [onset] = story.onsets
    assert (onset.good.label, onset.night.label) == (day(1), day(4))
    assert [(m.package, m.old, m.new) for m in onset.moved] == [("transformers", "5.2", "5.3")]
    assert story.verdict == f"1 of 2 cases is failing: {CASE}."
    bisect = typer.main.get_command(app).commands["bisect"]
    given = bisect.make_context("bisect", shlex.split(onset.bisect)[2:]).params
    assert (given["case"], given["check"]) == (CASE, "gradients")
    ends = [read_side(given[end], CASE, load_catalog()).case for end in ("good", "bad")]
    assert [case.packages["transformers"] for case in ends] == ["5.2", "5.3"]


@pytest.mark.parametrize(
    ("verdicts", "releases", "why"),
    [
        ("FF", "12", "No earlier run has it right"),
        ("..FF", "1111", "No package moved"),
        (".F.", "122", f"The same packages passed on {day(2)}"),
    ],
)
def test_where_no_search_can_help_it_says_why(tmp_path, verdicts, releases, why):
    [onset] = read_story([write_nights(tmp_path, verdicts, releases)]).onsets
    assert (onset.bisect, why in onset.remarks[0]) == ("", True)


def test_other_changes_of_that_night_are_named(tmp_path):
    write_night(tmp_path / "a", 0, result("."))
    write_night(tmp_path / "b", 1, replace(result("E", "2"), parameters={"seed": 1}))
    [onset] = read_story([tmp_path]).onsets
    assert onset.remarks == ["Changed besides packages: seed."]
    assert onset.bisect.endswith(f"--bad {tmp_path / 'b'}")


@pytest.mark.parametrize(
    ("verdicts", "releases", "certain", "began"),
    [
        (".F..F.", None, [True], []),
        ("..E..", None, [True], []),
        (".F..FFFF", "11112222", [True], [4]),  # flaky, and then broken
        (".F.F.F.", "1234567", [False], []),
        (".F.", "121", [], [1]),  # a release that was taken back
        (".FF..FF.", "12233445", [], [5, 1]),  # two regressions, each mended
        (".FFFFF..", None, [], [1]),
        ("..FFF.FFF", "112222222", [True], [2]),  # one lucky night
        (".F.F.F.", "1212121", [], [5, 3, 1]),  # a release that fails whenever it is tried
        (".s.k. .", None, [], []),
    ],
)
def test_flakiness_is_told_from_regressions(tmp_path, verdicts, releases, certain, began):
    story = read_story([write_nights(tmp_path, verdicts, releases)])
    assert [flaky.certain for flaky in story.flaky] == certain
    assert [onset.night.number for onset in story.onsets] == began


@pytest.mark.parametrize(("alone", "failing"), [(False, 0), (True, 1)])
def test_operators_that_a_failure_called_for_end_with_it(tmp_path, alone, failing):
    off, wrong = (
        Check("operators", Status.SKIPPED, applicable=False),
        Check("operators", Status.FAILED),
    )
    for night, letter in enumerate(".F."):
        case = result("." if alone else letter, str(night))
        case.checks.append(wrong if letter == "F" else off)
        write_night(tmp_path / str(night), night, case)
    story = read_story([tmp_path])
    assert (len(story.failing), len(story.onsets)) == (failing, 1)
    assert bool(story.onsets[0].moved) != alone


def write_overridden_nights(root, verdicts, releases):
    """Under F an override fails only `matches-pinned`. The other nights have no override."""
    for night, (letter, release) in enumerate(zip(verdicts, releases, strict=True)):
        case = result(".", release)
        case.checks.append(Check("matches-pinned", Status.SKIPPED, applicable=False))
        if letter == "F":
            case.status, case.checks[-1] = Status.FAILED, Check("matches-pinned", Status.FAILED)
            case.moved = [MovedPackage("transformers", "5.1", f"5.{release}", asked=True)]
        write_night(root / str(night), night, case)
    return root


@pytest.mark.parametrize(
    ("verdicts", "releases", "searches", "is_open"),
    [
        ("..F", "112", True, True),
        ("..F.", "1121", True, False),  # the override was withdrawn
        ("..F.", "1122", True, False),  # it became the pin
        ("F", "2", False, True),
        (".F", "22", False, True),
    ],
)
def test_a_change_from_the_pins_names_what_moved(tmp_path, verdicts, releases, searches, is_open):
    story = read_story([write_overridden_nights(tmp_path, verdicts, releases)])
    [onset] = story.onsets
    assert [(m.package, m.old, m.new) for m in onset.moved] == [("transformers", "5.1", "5.2")]
    assert onset.bisect.endswith("--check matches-pinned") == searches
    assert (onset.is_open, story.flaky) == (is_open, [])
    assert "No earlier run" not in " ".join(onset.remarks)


def test_another_chip_is_no_flakiness(tmp_path):
    for night, (letter, chip, tf32) in enumerate(
        [(".", 5, "off"), ("F", 4, "on"), (".", 5, "off")]
    ):
        case = result(letter)
        case.device = case.device | {"chip": f"TPU v{chip}", "TF32": tf32}
        write_night(tmp_path / str(night), night, case)
    story = read_story([tmp_path])
    assert not story.flaky
    assert "the device's TF32 and the hardware" in story.onsets[0].remarks[1]


def test_a_parameter_that_changed_too_is_given_to_the_search(tmp_path):
    write_night(tmp_path / "a", 0, replace(result("."), parameters={"seed": 0}))
    rerun = f"kit run {CASE} -p seed=1"
    write_night(tmp_path / "b", 1, replace(result("F", "2"), parameters={"seed": 1}, rerun=rerun))
    assert read_story([tmp_path]).onsets[0].bisect.endswith("-p seed=1 --check gradients")


@pytest.mark.parametrize("last", "s ")
def test_a_failure_is_not_mended_by_a_night_that_does_not_measure_it(tmp_path, last):
    story = read_story([write_nights(tmp_path, f".F{last}")])
    assert story.status is Status.FAILED
    assert state(story.onsets[0].episodes[0]).startswith("Has failed" if last == " " else "Failed")
    assert CASE in story.caveats[0]


def test_nothing_validated_is_no_pass_and_an_interrupt_no_failure(tmp_path):
    stopped = replace(crashed(CASE), crash=INTERRUPTED, checks=[])
    story = read_story([write_night(tmp_path / "a", 0, stopped, skipped(), interrupted=True)])
    assert (story.status, story.onsets) == (Status.UNVALIDATED, [])


def test_a_second_check_and_a_second_row_have_first_nights_of_their_own(tmp_path):
    for night, wrong in enumerate([[], ["t5"], ["t5", "vit"]]):
        status = {name: Status.FAILED if name in wrong else Status.PASSED for name in ("t5", "vit")}
        case = result("F" if wrong else ".", str(night))
        case.architectures = [
            Architecture(name, checks=[Check("gradients", status[name])]) for name in status
        ]
        case.checks[0].status = status["vit"]
        write_night(tmp_path / str(night), night, case)
    later, earlier = read_story([tmp_path]).onsets
    assert subjects(later.episodes[0].subjects) == "outputs and gradients of vit"
    assert earlier.bisect.endswith("-p types=t5 --check gradients")


def test_two_machines_of_a_merged_run_are_not_one_flaky_case(tmp_path):
    for night in range(3):
        parts = [
            write_night(tmp_path / f"{day(night)}-{name}", night, result(letter))
            for name, letter in [("tpu", "F"), ("gpu", ".")][:: (-1) ** night]
        ]
        merge_runs(parts, tmp_path / "merged" / day(night))
    story = read_story([tmp_path / "merged"])
    assert [(series.machine, len(series.points)) for series in story.series] == [
        ("gpu", 3), ("tpu", 3),
    ]  # fmt: skip
    assert (story.flaky, [series.machine for series in story.failing]) == ([], ["tpu"])


def test_trends_follow_the_measurements_and_break_at_a_missing_night(tmp_path):
    for night, share in enumerate([0.01, 0.1, None, 1]):
        case = passed(checks=[Check("outputs", Status.PASSED, share and share * 2, 2)])
        case.timing.step_seconds = [9, 9, 0.1 * (night + 1)]
        write_night(tmp_path / str(night), night, *[case] * bool(share))
    [series] = read_story([tmp_path]).series
    [check], step = check_rows(series), case_row(series).step
    assert (check.share.path, check.share.limit) == ("M1 100h0L3 50M7 0h0", 0)
    assert (step.path, step.latest) == ("M1 75h0L3 50M7 0h0", "400 ms")
    assert [(stretch.gap, stretch.nights) for stretch in check.stretches] == [(0, 2), (1, 1)]


def test_a_real_folder_has_links_lost_nights_and_last_nights_page(tmp_path):
    root = write_nights(tmp_path / "nights", ".F", "12")
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/run", root / "old #1/run")
    (root / "latest").symlink_to(root / "run-98")
    (root / "loop").symlink_to(root)
    for name, file in [("killed", ".kit-run"), ("cut", "results.json"), ("search", ".kit-bisect")]:
        (root / name).mkdir()
        (root / name / file).write_text("{")
    write_night(root / "search/trials/1", 9, failed())
    for _ in range(2):
        done = history(root, "--out", root / "history")
    assert done.exit_code == 0
    assert all(text in done.output for text in ("3 runs", "2 folders could not", "kit bisect"))
    page = (root / "history/index.html").read_text()
    links = set(re.findall(r'href="(\.\./[^"]*)"', page))
    assert any("cases" in link for link in links)
    assert all((root / "history" / unquote(link)).is_file() for link in links)


def test_wrong_input_is_refused_and_writes_nothing(tmp_path):
    run = write_night(tmp_path / "run", 0, passed())
    (tmp_path / "empty").mkdir()
    for runs, out, cause in [
        ("absent", "out", "There is no folder"),
        ("empty", "out", "No run could be read"),
        ("run", "run", "not an empty folder"),
        ("run", "run/results.json", "Cannot write"),
    ]:
        with pytest.raises(InputError, match=cause):
            history(tmp_path / runs, "--out", tmp_path / out)
    assert not (tmp_path / "out").exists()
    assert [path.name for path in run.iterdir()] == ["results.json"]


def test_the_page_works_on_a_phone_and_keeps_foreign_text_as_text(tmp_path, browser):
    write_nights(tmp_path / "runs", ".F..FF", "111122")
    write_night(tmp_path / "runs/odd", 6, failed("<img src=x>" + "w" * 80 + '"/cpu@stock'))
    history(tmp_path / "runs", "--out", tmp_path / "page")
    browser.open(tmp_path / "page/index.html", width=390)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 390
    assert browser.evaluate("document.images.length") == 0
    assert not browser.visible(".check")
    browser.click('[data-filter="passed"]')
    assert browser.visible(".nightly b") == ["steady/cpu@stock"]
    browser.click(".nightly:not([hidden]) summary")
    assert "gradients" in browser.visible(".check > :first-child")
    assert not browser.seen("Log.entryAdded", "Runtime.exceptionThrown")
