"""Comparisons of written runs, and of real ones that are measured again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kit.host.blame.compare import compare
from kit.host.blame.search import Verdict
from kit.host.blame.symptoms import new_failure
from kit.host.report import write_reports
from kit.host.stacks import cache
from kit.results import WARMUP_GRAPHS, CaseResult, Check, Finding, RunResult, Status, Timing, worst
from tests.host.blame.shop import kit
from tests.host.stacks.world import project

FAILED, ERROR, UNVALIDATED, KNOWN, PASSED, SKIPPED = Status
ID = "a/cpu@stock"


def check(status=PASSED, name="sum", detail="", **sizes):
    findings = [Finding(where, size, 1) for where, size in sizes.items()]
    return Check(name, status, detail=detail, findings=findings)


def case(*checks, **fields):
    checks = list(checks or [check()])
    return CaseResult(ID, worst(item.status for item in checks), checks=checks, **fields)


def crashed(reason, *checks):
    return CaseResult(ID, ERROR, reason, checks=list(checks))


def timed(seconds, peak=2**30, **fields):
    steps = [seconds * (1 + 0.01 * (step % 3)) for step in range(20)]
    return case(timing=Timing([9, *steps], 1, peak_memory_bytes=peak), **fields)


def variance(status, residue):
    known = "entry" if status is KNOWN else None
    finding = Finding("x", 2, 1, {"residue": residue}, known=known)
    return case(Check("sum", status, findings=[finding]))


def fallbacks(*names):
    return case(Check("fallbacks", PASSED, evidence=dict.fromkeys(names, 3)))


def graphs(count):
    return case(Check("recompiles", PASSED, evidence={WARMUP_GRAPHS: count}))


@pytest.fixture
def compared(tmp_path):
    def compare_cases(old, new):
        for name, cases in (("old", old), ("new", new)):
            write_reports(RunResult(cases=cases), tmp_path / name)
        return compare(tmp_path / "old", tmp_path / "new")

    return compare_cases


OPERATORS_OFF = Check("operators", SKIPPED, applicable=False)
CHANGES = {
    "the same": (case(), case(), []),
    "newly failing": (case(), case(check(FAILED, x=2)), ["worse"]),
    "newly known": (case(), case(check(KNOWN, x=2)), ["worse"]),
    "newly allowed": (
        case(check(FAILED, x=2)),
        case(replace(check(), allowed=[Finding("x", 2, 1)])),
        ["note"],
    ),
    "newly crashing": (case(), crashed("OSError: no"), ["worse"]),
    "newly skipped": (case(), CaseResult(ID, SKIPPED), ["worse"]),
    "newly unvalidated": (case(), CaseResult(ID, UNVALIDATED), ["worse"]),
    "a check skipped": (
        case(check(), check(name="b")),
        case(check(), check(SKIPPED, "b")),
        ["worse"],
    ),
    "a check gone": (case(check(), check(name="b")), case(), ["worse"]),
    "fixed": (case(check(FAILED, x=2)), case(), ["better"]),
    "fixed, and so operators are spared": (
        case(check(FAILED, x=2), check(FAILED, "operators", x=2)),
        case(check(), OPERATORS_OFF),
        ["note", "better"],
    ),
    "fixed, and operators were switched off": (
        case(check(FAILED, x=2), check(FAILED, "operators", x=2)),
        case(check(), OPERATORS_OFF, parameters={"operators": False}),
        ["better", "worse"],
    ),
    "operators that alone failed are off": (
        case(check(), check(FAILED, "operators", x=2)),
        case(check(), OPERATORS_OFF),
        ["worse"],
    ),
    "old": (case(check(FAILED, x=2)), case(check(FAILED, x=2.2)), ["old"]),
    "known and spread": (case(check(KNOWN, x=2)), case(check(KNOWN, x=2, y=2)), ["worse"]),
    "known and larger": (case(check(KNOWN, x=2, y=9)), case(check(KNOWN, x=4, y=9)), ["worse"]),
    "now not finite": (case(check(FAILED, x=2)), case(check(FAILED, x=None)), ["worse"]),
    "no longer excused": (variance(KNOWN, 0.01), variance(FAILED, 0.03), ["old"]),
    "hidden behind a known fault": (variance(KNOWN, 0.01), variance(FAILED, 40), ["worse"]),
    "old, and now a crash too": (
        case(check(FAILED, x=2)),
        case(check(FAILED, x=2), crash="A cell asked for input."),
        ["worse", "old"],
    ),
    "old, and now a warning": (
        case(check(FAILED, x=2)),
        case(check(FAILED, x=2), warnings=["Note: no crash"]),
        ["old"],
    ),
    "the same crash": (crashed("OSError: /a/b.py 3"), crashed("OSError: /c/d.py 14"), ["old"]),
    "another crash": (crashed("OSError: no"), crashed("KeyError: x"), ["worse"]),
    "an earlier crash": (crashed("OSError: no", check()), crashed("OSError: no"), ["worse"]),
    "a new expected fallback": (fallbacks("aten::a"), fallbacks("aten::a", "aten::b"), ["worse"]),
    "another warm-up": (graphs(1), graphs(2), ["note"]),
    "slower": (timed(1), timed(1.3), ["worse"]),
    "a little slower": (timed(1), timed(1.08), []),
    "faster": (timed(1.3), timed(1), ["better"]),
    "other hardware": (timed(1), timed(2, 2**32, device={"hardware": "x"}), ["note"]),
    "other work": (timed(1), timed(2, parameters={"batch_size": 4}), ["note"]),
    "a shared machine": (timed(1, shared_machine=True), timed(2), ["note"]),
    "more memory": (timed(1), timed(1, 2**31), ["worse"]),
}


@pytest.mark.parametrize(("old", "new", "kinds"), CHANGES.values(), ids=list(CHANGES))
def test_what_counts_as_worse(compared, old, new, kinds):
    result = compared([old], [new])
    assert [change.kind for change in result.changes] == kinds
    assert (result.exit_code == 1) == ("worse" in kinds)


def test_cases_are_paired_across_stacks_and_none_goes_missing_silently(compared):
    other = replace(case(), id="b/cpu@stock")
    assert compared([case()], [replace(case(), id="a/cpu@xla")]).exit_code == 0
    assert compared([case(), other], [case()]).verdict == "1 case got worse: b/cpu@stock."
    assert compared([case()], [case(), replace(case(check(FAILED, x=2)), id="b")]).exit_code == 1
    assert compared([], [case()]).exit_code == 5


def test_the_page_names_what_moved_and_keeps_text_as_text(compared, tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    new = replace(crashed("OSError: <b>[red]"), packages={"torch": "2.9.0"})
    compared([case(packages={"torch": "2.8.0"})], [new])
    finished = kit("compare", tmp_path / "old", tmp_path / "new", "--out", tmp_path / "out")
    assert finished.exit_code == 1
    for text in ("torch 2.8.0 → 2.9.0", "<b>[red]", f"kit bisect {ID} --good"):
        assert text in finished.output
    assert "&lt;b&gt;[red]" in (tmp_path / "out/index.html").read_text()


def test_bad_means_the_same_failure_as_the_bad_end():
    symptom = new_failure(case(check(FAILED, x=2)), case(check(FAILED, x=32, y=2)), None)
    for trial, verdict in (
        (case(), Verdict.GOOD),
        (case(check(FAILED, x=3)), Verdict.GOOD),
        (case(check(FAILED, x=20)), Verdict.BAD),
        (case(check(FAILED, y=5)), Verdict.BAD),
        (case(check(FAILED, z=5)), Verdict.OTHER_FAILURE),
        (case(check(SKIPPED)), Verdict.OTHER_FAILURE),
        (crashed("OSError: no"), Verdict.OTHER_FAILURE),
    ):
        assert symptom.judge(trial)[0] is verdict
    crash = new_failure(case(), crashed("ImportError: no 'a' in /x/1/m.py"), None)
    assert crash.judge(crashed("ImportError: no 'a' in /x/2/m.py"))[0] is Verdict.BAD
    assert crash.judge(crashed("ImportError: no 'b' in /x/2/m.py"))[0] is Verdict.OTHER_FAILURE


def speed(folder):
    (item,) = json.loads(Path(folder, "comparison.json").read_text())["performance"]
    return item["detail"]


def test_a_slowdown_is_confirmed_in_turns_though_the_folder_was_edited(shop):
    options = ("work/cpu", "-p", "offset=2", "--with", "./source")
    project(Path("source"), "library", "3.0")
    shop.world.publish("other", "1.0", ["tokens"])
    assert kit("run", *options, "--out", "old").exit_code == 1
    assert kit("run", *options, "--baseline", "old", "--out", "repeat").exit_code == 0
    project(Path("source"), "library", "3.0", "STEP = 1.3")
    assert kit("run", *options, "--baseline", "old", "--out", "new").exit_code == 1
    assert speed("new") == "A step takes 30% more time, over 3 runs of each in turns."


@pytest.mark.e2e
def test_a_busy_machine_during_the_old_run_hides_no_slowdown(shop, monkeypatch):
    options = ("work/cpu", "--with", "./source")
    project(Path("source"), "library", "3.0")
    shop.world.publish("other", "1.0", ["tokens"])
    with monkeypatch.context() as busy:
        busy.setenv("DRAG", "1.3")
        assert kit("run", *options, "--out", "old").exit_code == 0
    project(Path("source"), "library", "3.0", "STEP = 1.3")
    assert kit("run", *options, "--baseline", "old", "--out", "new").exit_code == 1
    assert speed("new") == "A step takes 30% more time, over 3 runs of each in turns."


def test_a_folder_from_elsewhere_starts_nothing_unless_it_is_trusted(shop):
    shop.release("1.1", "STEP = 1.5")
    assert kit("run", "work/cpu", "--out", "old").exit_code == 0
    shutil.copytree("old", "new")
    run = json.loads(Path("new/results.json").read_text())
    run["cases"][0]["packages"]["library"] = "1.1"
    Path("new/results.json").write_text(json.dumps(run))
    built = cache.environments()
    assert kit("compare", "old", "new", "--out", "wary").exit_code == 0
    assert "was not made here" in speed("wary") and cache.environments() == built
    assert kit("compare", "old", "new", "--measure", "--out", "trusting").exit_code == 1


def test_a_slow_run_that_does_not_repeat_is_no_alarm(shop, monkeypatch):
    assert kit("run", "work/cpu", "--out", "old").exit_code == 0
    with monkeypatch.context() as busy:
        busy.setenv("DRAG", "1.5")
        assert kit("run", "work/cpu", "--out", "new").exit_code == 0
    assert kit("compare", "old", "new", "--no-measure").exit_code == 1
    assert kit("compare", "old", "new").exit_code == 0
