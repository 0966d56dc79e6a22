"""Whatever a notebook records, as the host reads and judges it."""

import json
import math
from decimal import Decimal
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.host.execution.verdict import Ending, judge
from kit.host.report import read_run, write_case_page, write_reports
from kit.records import RECORDS_VARIABLE, read_evidence, read_progress, write_record
from kit.results import CaseResult, Check, Finding, RunResult, Status, Timing

FAILED, ERROR, UNVALIDATED, KNOWN, PASSED, SKIPPED = Status
GOOD = Check("good", PASSED)


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv(RECORDS_VARIABLE, str(tmp_path / "records"))
    return tmp_path / "records"


def verdict_after(records, *written):
    for kind, value in [*written, ("check", GOOD), ("closing", None)]:
        write_record(kind, value)
    return judge(read_evidence(records), Ending(), device="cpu")


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"measured": math.nan, "limit": 1}, "it measured nan"),
        ({"measured": math.nan}, "it measured nan"),
        ({"measured": math.inf, "limit": math.inf}, "it measured inf"),
        ({"measured": -math.inf, "limit": 1}, "it measured -inf"),
        ({"measured": numpy.float32("nan"), "limit": 1}, "it measured nan"),
        ({"measured": "nan", "limit": 1}, "it measured nan"),
        ({"measured": 0, "limit": math.nan}, "its limit is nan"),
        ({"limit": -math.inf}, "its limit is -inf"),
        ({"measured": 2, "limit": 1}, "above its limit"),
        ({"measured": "10", "limit": "9"}, "above its limit"),
        ({"findings": [Finding("x", 0, 1), Finding("y", 2, 1)]}, "a finding at 'y'"),
        ({"findings": [Finding("x", math.nan, 1)]}, "a finding at 'x'"),
        ({"findings": [Finding("x", 0, 1, exception="OSError: no")]}, "a finding at 'x'"),
        ({"findings": [Finding("x")]}, "a finding at 'x'"),
    ],
)
def test_no_check_passes_against_its_own_numbers(records, fields, why):
    verdict = verdict_after(records, ("check", Check("a", PASSED, **fields)))
    assert verdict.status is FAILED
    assert why in verdict.checks[0].detail


@pytest.mark.parametrize(
    ("fields", "read"),
    [
        ({}, {}),
        ({"status": "passed"}, {}),
        ({"status": "PASSED"}, {}),
        ({"where": 3}, {"where": "3"}),
        ({"where": Path("a/b")}, {"where": "a/b"}),
        ({"where": None, "detail": None, "findings": None, "applicable": None}, {}),
        ({"measured": numpy.float32(0.5), "limit": numpy.int64(1)}, {"measured": 0.5, "limit": 1}),
        ({"measured": numpy.array([0.5]), "limit": Decimal(1)}, {"measured": 0.5, "limit": 1}),
        ({"measured": 1, "limit": math.inf}, {"measured": 1}),
        ({"applicable": numpy.False_}, {"applicable": False}),
        ({"findings": (Finding("x", 1, 1),)}, {"findings": [Finding("x", 1, 1)]}),
    ],
)
def test_a_check_whose_meaning_is_plain_is_read(records, fields, read):
    verdict = verdict_after(records, ("check", Check(**{"name": "a", "status": PASSED} | fields)))
    assert (verdict.status, verdict.checks[0]) == (PASSED, Check("a", PASSED, **read))


@pytest.mark.parametrize(
    ("kind", "value", "field"),
    [
        ("check", Check("a", "fine"), "check.status must be one of failed,"),
        ("check", Check("a", True), "check.status"),
        ("check", Check("a", PASSED, "small"), "check.measured must be a number, not 'small'"),
        ("check", Check("a", PASSED, numpy.zeros(99)), "check.measured"),
        ("check", Check("a", PASSED, limit=10**400), "check.limit"),
        ("check", Check("a", PASSED, where=("x", 1)), "check.where"),
        ("check", Check("a", PASSED, findings=["x"]), "check.findings.0"),
        ("check", Check("a", SKIPPED, applicable="no"), "check.applicable"),
        ("check", Check(None, PASSED), "check.name"),
        ("check", 3, "check must be"),
        ("declared", 3, "declared must be a list"),
        ("device", "cpu", "device must be a table"),
        ("parameters", [1], "parameters must be a table"),
        ("parameters", {"a": json.loads("[" * 99 + "]" * 99)}, "parameters is nested"),
        ("scope", {"size": "tiny", "weights": "random", "caveats": 3}, "scope.caveats"),
        ("timing", Timing([math.nan], 0), "timing.step_seconds.0"),
        ("timing", Timing([1], 0.5), "timing.warmup_steps must be a whole number"),
        ("location", {"module": [], "direction": "forward", "detail": ""}, "location.module"),
        ("blame", {"sentence": "x"}, "blame.old_device"),
        ("workaround", ["x", "y"], "workaround must be text"),
        ("chekc", GOOD, "Line 1 is not a record"),
    ],
)
def test_any_other_record_is_an_error_that_names_the_field(records, kind, value, field):
    verdict = verdict_after(records, (kind, value))
    assert verdict.status is ERROR
    assert field in verdict.reason
    assert verdict.checks[-1] == GOOD


def test_a_failure_with_a_wrong_field_still_fails(records):
    assert verdict_after(records, ("check", Check("a", FAILED, "big"))).status is FAILED


@pytest.mark.parametrize("line", [b"garbage", b"\xff\xfe\xfd", b"[]", b"3", b"{}", b"[" * 10**5])
def test_a_garbage_line_is_an_error_and_hides_no_failure(records, line):
    write_record("progress", "step 3")
    with records.open("ab") as file:
        file.write(line + b"\n")
    assert read_progress(records) == "step 3"
    assert "Line 2 is not a record" in verdict_after(records).reason
    assert verdict_after(records, ("check", Check("a", FAILED))).status is FAILED


def test_checks_on_another_device_are_no_evidence_for_this_one(records):
    other, own = ("device", {"name": "xla-cpu"}), ("device", {"name": "cpu"})
    verdict = verdict_after(records, other, ("check", Check("a", PASSED)), own)
    assert (verdict.status, "ran on xla-cpu" in verdict.reason) == (ERROR, True)


SOUND = {
    "check": {"name": "a", "status": "failed", "measured": 2, "limit": 1, "where": "", "detail": "",
              "findings": [], "applicable": True, "evidence": {}},
    "timing": {"step_seconds": [1], "warmup_steps": 0, "steady_step_seconds": 1,
               "samples_per_second": 1, "peak_memory_bytes": 1},
    "scope": {"size": "tiny", "weights": "random", "caveats": []},
    "location": {"module": "a", "direction": "forward", "detail": "", "reproducer": None},
    "device": {"name": "cpu", "hardware": ""},
    "parameters": {"precision": "bf16"},
}  # fmt: skip
ANYTHING = st.recursive(
    st.sampled_from([None, True, -1, 0, 0.5, 1e308, 10**30, math.nan, math.inf, "", "\ud800\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("where"), inner),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from([(kind, name) for kind in SOUND for name in SOUND[kind]]), ANYTHING)
def test_whatever_a_field_holds_the_reports_are_written_and_open(tmp_path_factory, place, value):
    folder, (kind, name) = tmp_path_factory.mktemp("run"), place
    record = {"kind": kind, "value": SOUND[kind] | {name: value}}
    (folder / "records").write_text(json.dumps(record) + "\n")
    evidence = read_evidence(folder / "records")
    verdict = judge(evidence, Ending(), device="cpu")
    kept = {n: getattr(evidence, n) for n in SOUND.keys() - {"check"}}
    case = CaseResult("a/cpu@stock", verdict.status, checks=verdict.checks, report="a.html", **kept)
    write_case_page(case, folder)
    write_reports(RunResult(cases=[case]), folder)
    assert read_run(folder).cases == [case]
