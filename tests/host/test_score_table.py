"""The corpus's table, and how `make score` counts."""

import pytest

from benchmarks.score import totals
from benchmarks.score.corpus import HALVES, PROGRAMS, planted_programs


def test_the_corpus_has_its_size_and_every_script():
    assert len({program.name for program in PROGRAMS}) == len(PROGRAMS) >= 200
    assert len({program.family for program in PROGRAMS if program.field == "timm"}) >= 40
    assert {program.path for program in PROGRAMS} == set(PROGRAMS[0].path.parent.glob("*.py"))


def test_each_field_is_in_both_halves():
    for field in {program.field for program in PROGRAMS}:
        assert {program.half for program in PROGRAMS if program.field == field} == set(HALVES)


def test_faults_are_planted_in_twenty_fields():
    assert len({program.field for program in planted_programs()}) == 20


@pytest.mark.parametrize(
    ("labels", "problem", "has_equivalences", "expected"),
    [
        ({"gradients": "passed", "reload": "does not apply"}, "", False, "green"),
        ({"gradients": "passed", "reload": "does not apply"}, "", True, "not whole"),
        ({"gradients": "passed", "updates": "does not apply"}, "", False, "not whole"),
        ({"gradients": "passed", "updates": "error"}, "", False, "not whole"),
        ({"gradients": "passed", "cache": "not judged"}, "", False, "not whole"),
        ({"gradients": "passed"}, "It crashed.", False, "not whole"),
        ({}, "", False, "not whole"),
        ({"gradients": "failed", "updates": "error"}, "It crashed.", False, "red"),
    ],
)
def test_green_needs_a_whole_verdict(labels, problem, has_equivalences, expected):
    checks = [{"name": n, "label": label, "where": "", "detail": ""} for n, label in labels.items()]
    assert totals.verdict(checks, problem, has_equivalences)[0] == expected


def test_absent_runs_are_counted_apart():
    verdicts = ["green", "green", "green", "red", "absent"]
    rows = [{"half": "work", "precision": "bf16", "verdict": v, "seconds": 6} for v in verdicts]
    rows.append({"half": "confirm", "precision": "float32", "verdict": "not whole", "seconds": 0})
    assert [" ".join(line.split()) for line in totals.table(rows).splitlines()] == [
        "green red not whole absent % green",
        "work bf16 3 1 0 1 75.0",
        "confirm float32 0 0 1 0 0.0",
        "all 3 1 1 1 60.0",
        "0.5 minutes of processor time",
    ]
