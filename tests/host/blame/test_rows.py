"""`compare` and `bisect` on a sweep, row by row."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from kit.host.blame.compare import compare
from kit.host.blame.search import Verdict
from kit.host.blame.symptoms import new_failure
from kit.host.report import write_reports
from kit.results import Check, Status
from tests.host.blame.shop import culprits, kit
from tests.host.report.runs import run_of
from tests.host.report.swept import crashed_row, partly, row, sweep_of, unbuilt, wrong
from tests.host.runner.project import CLOSE, OPEN, PASS, write_notebook
from tests.host.runner.sweep import PARAMETERS, ROWS

GOOD, BAD, OTHER = Verdict.GOOD, Verdict.BAD, Verdict.OTHER_FAILURE
RIGHT, WRONG = row("a"), row("a", wrong("a"))
SKIPPED = row("a", Check("cache", Status.SKIPPED, detail="It raises."))
UNSURVEYED = row("a", Check("operators", Status.SKIPPED, applicable=False))
FALLS_BACK = row("a", fallbacks={"aten.erf": 1})


@pytest.fixture
def compared(tmp_path):
    def compared(old, new):
        moved = [replace(case, packages={"transformers": "6.0"}) for case in new]
        write_reports(run_of(*old), tmp_path / "old")
        write_reports(run_of(*moved), tmp_path / "new")
        return compare(tmp_path / "old", tmp_path / "new")

    return compared


def news(result):
    return [(c.kind.value, c.subject, *c.architectures) for c in result.changes]


@pytest.mark.parametrize(
    ("old", "new", "expected", "searchable"),
    [
        (RIGHT, RIGHT, [], False),
        (RIGHT, WRONG, [("worse", "cache")], True),
        (WRONG, RIGHT, [("better", "cache")], False),
        (row("a", wrong("a", "outputs")), UNSURVEYED, [("better", "outputs")], False),
        (WRONG, WRONG, [("old", "cache")], False),
        (WRONG, row("a", wrong("a", size=50)), [("worse", "cache")], True),
        (RIGHT, SKIPPED, [("worse", "cache")], False),
        (row("a", partly(4, 0)), row("a", partly(3, 1)), [("worse", "cache")], False),
        (row("a", partly(4, 0)), row("a", partly(3, 0)), [], False),
        (RIGHT, unbuilt("a"), [("worse", "built")], True),
        (unbuilt("a"), RIGHT, [("better", "built")], False),
        (unbuilt("a"), unbuilt("a"), [], False),
        (FALLS_BACK, crashed_row("a"), [("worse", "runs")], True),
        (crashed_row("a"), FALLS_BACK, [("better", "runs")], False),
        (RIGHT, FALLS_BACK, [("worse", "fallbacks")], True),
        (None, RIGHT, [("note", "built")], False),
        (None, WRONG, [("worse", "cache"), ("note", "built")], False),
        (RIGHT, None, [("worse", "built")], False),
    ],
)
def test_each_change_is_told_once_for_its_row(compared, old, new, expected, searchable):
    result = compared(*([sweep_of(row("b"), *filter(None, [side]))] for side in (old, new)))
    assert news(result) == [(*change, "a") for change in expected]
    assert bool(result.bisect) == searchable
    if searchable:
        assert shlex.split(result.bisect)[-4:] == ["-p", "types=a", "--check", expected[0][1]]


def test_a_fault_that_is_no_longer_compared_is_not_fixed(compared):
    before = replace(wrong("a"), evidence=partly(4, 0).evidence)
    result = compared([sweep_of(row("a", before))], [sweep_of(row("a", partly(3, 1)))])
    assert news(result) == [("worse", "cache", "a")]


def test_rows_that_were_not_selected_are_one_note(compared):
    chosen = sweep_of(RIGHT, parameters={"types": "a"})
    result = compared([sweep_of(RIGHT, row("b"), row("c"))], [chosen])
    assert result.changes[0].text == "b and c: Not selected in the new run."
    assert result.exit_code == 0


def test_a_divided_sweep_pairs_with_a_whole_one(compared):
    whole = [sweep_of(RIGHT, row("b"))]
    parts = [
        sweep_of(item, case_id=f"architectures~{index}of2/cpu@stock", rerun=whole[0].rerun)
        for index, item in enumerate([WRONG, row("b")], 1)
    ]
    assert news(compared(whole, parts)) == [("worse", "cache", "a")]
    assert news(compared(parts, whole)) == [("better", "cache", "a")]
    assert compared(whole, parts[1:]).exit_code == 0
    lost = replace(parts[0], status=Status.ERROR, reason="Missing.", checks=[], architectures=[])
    assert news(compared(whole, [lost, parts[1]]))[0] == ("worse", "case")


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [
        ([WRONG], BAD),
        ([row("a", partly(4, 0)), row("b", wrong("b")), crashed_row("c")], GOOD),
        ([row("a", partly(3, 1))], OTHER),
        ([SKIPPED], OTHER),
        ([unbuilt("a"), row("b")], OTHER),
        ([crashed_row("a")], OTHER),
        ([row("b")], OTHER),
    ],
)
def test_a_trial_is_judged_by_the_offending_cell_alone(rows, verdict):
    # The new type fails too, but no search could start from it.
    good, bad = sweep_of(row("a", partly(4, 0))), sweep_of(row("new", wrong("new")), WRONG)
    symptom = new_failure(good, bad, None)
    assert (symptom.row, symptom.name) == ("a", "cache")
    assert symptom.judge(sweep_of(*rows))[0] is verdict


def test_a_search_names_an_operator_by_its_own_parameter(compared):
    old, new = (
        sweep_of(one, case_id="opinfo/cpu@stock", parameters={"names": None, "part": None})
        for one in (
            row("erf", Check("forward", Status.PASSED)),
            row("erf", wrong("erf", "forward")),
        )
    )
    assert "-p names=erf --check forward" in str(compared([old], [new]))


@pytest.mark.slow("bisect")
def test_a_search_runs_the_whole_sweep_only_once_at_each_end(shop):
    errors = "import library\nERRORS = {'a': 0, 'b': 0, 'c': 5} | getattr(library, 'ERRORS', {})"
    notebook, parameters = Path("notebooks/work.ipynb"), f'device = "cpu"\n{PARAMETERS}'
    write_notebook(notebook, OPEN, errors, ROWS, PASS, CLOSE, parameters=parameters)
    shop.release("1.1", "ERRORS = {'b': None}")
    shop.release("1.2", "ERRORS = {'a': 5}")
    shop.release("1.3", "ERRORS = {'b': 5}")
    shop.release("1.4", "ERRORS = {'b': 5}")
    result = shop.bisect("--good", "stock", "--bad", shop.pins("bad.txt", "library==1.4"))
    assert culprits(result) == [("library", "1.2", "1.3")]
    assert (result["architecture"], result["failure"]["where"]) == ("b", "b: logits")
    runs = [json.loads(path.read_text()) for path in Path().glob("search/trials/*/results.json")]
    sizes = sorted(len(run["cases"][0]["architectures"]) for run in runs)
    assert sizes == [1] * (len(runs) - 2) + [3, 3]
    assert [kit(*shlex.split(line)[1:]).exit_code for line in result["reproduce"]] == [0, 1]
