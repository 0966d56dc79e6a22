"""A reproducer fails where the kernel is wrong, passes where it is right, and is short."""

import os
import runpy
from pathlib import Path

import pytest

from kit.checks.replay.operators import judge_survey
from kit.records import FILES_VARIABLE, RECORDS_VARIABLE, read_evidence
from kit.watcher.operators.confirming import sharing_imports, shows_fault
from kit.watcher.operators.keeping import SCRIPT
from kit.watcher.operators.source import IS_WRONG
from tests.stack.operator_support import FAULT_VARIABLE, KERNELS, surveyed


def reproducer_of(name, device, folder, monkeypatch):
    monkeypatch.setenv(FILES_VARIABLE, str(folder))
    monkeypatch.setenv(RECORDS_VARIABLE, str(folder / "records"))
    work, change, place = KERNELS[name]
    judge_survey(surveyed(device, work, change, reproduce=True))
    return next(w for w in read_evidence(folder / "records").operators.wrong if w.where == place)


@pytest.mark.slow("selftest")
@pytest.mark.parametrize("name", KERNELS)
def test_each_kind_of_fault_gets_one(cpu, name, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "vendor_modules", ("tests.stack.operator_support",))
    monkeypatch.setenv(FAULT_VARIABLE, name)

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    wrong = reproducer_of(name, cpu, tmp_path, monkeypatch)
    assert wrong.reproducer, wrong.detail
    text = (tmp_path / wrong.reproducer).read_text()
    assert len(text.splitlines()) <= 25
    assert "kit" not in text
    assert text in wrong.issue
    assert "made up" in wrong.issue
    assert "WRONG" in wrong.issue.removeprefix(text)
    with pytest.raises(SystemExit, match="0"):  # here the kernel is right
        runpy.run_path(str(tmp_path / wrong.reproducer))


def test_one_that_does_not_reproduce_is_not_offered(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "serves_one_process", True)
    wrong = reproducer_of("scale", cpu, tmp_path, monkeypatch)
    assert (wrong.reproducer, wrong.issue) == (None, "")
    assert "did not show it" in wrong.detail
    assert not list(tmp_path.rglob("*.py"))


def test_forked_scripts_leave_nothing_behind_and_a_crash_shows_nothing():
    def shown(ending):
        text = f"import os\nprint({IS_WRONG!r}, os.environ.get('LEFT'))\nos.environ['LEFT'] = '1'"
        return shows_fault({SCRIPT: f"{text}\n{ending}".encode()}, in_this_process=False)

    with sharing_imports():
        assert not shown("os.kill(os.getpid(), 9)")
        assert not shown("raise SystemExit(0)")
        assert shown("raise SystemExit(1)") == shown("raise SystemExit(1)") == f"{IS_WRONG} None"
    assert "LEFT" not in os.environ
