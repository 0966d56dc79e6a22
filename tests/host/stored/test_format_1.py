"""A project and its run, as the first release stored them. Never edit or regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kit.host.cli import app
from kit.host.execution.folder import kept_case
from kit.host.planning.catalog import load_catalog
from kit.host.planning.options import RunOptions, Selection
from kit.host.planning.plan import plan_jobs
from kit.host.report import read_run
from kit.results import to_json


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project")


def kit(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def assert_holds(now, then):
    """A later release may add fields, and must lose none."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_the_results_open_whole(stored):
    run = read_run(stored / "run")
    assert_holds(to_json(run), json.loads((stored / "run/results.json").read_text()))
    assert {case.status.value for case in run.cases} == {"passed", "known", "failed", "error"}
    assert kept_case(stored / "run", "my-model/cpu@project", None) == next(
        case for case in run.cases if case.id == "my-model/cpu@project"
    )


def test_the_run_merges_with_all_its_files_and_compares(stored):
    assert kit("report", stored / "run", "--out", stored / "merged").exit_code == 1
    cases = read_run(stored / "merged").cases
    files = [name for case in cases for name in (case.report, case.notebook, case.log)]
    files += [case.location.reproducer for case in cases if case.location]
    assert len(files) == 13 and all((stored / "merged" / name).is_file() for name in files)
    assert kit("compare", stored / "run", stored / "merged", "--no-measure").exit_code == 0


def test_the_catalog_and_the_stack_open(stored):
    selection = Selection(("my-model+short/cpu@project",))
    [job] = plan_jobs(load_catalog(stored), selection, RunOptions())
    assert job.parameters == {"device": "cpu", "steps": 1}
    assert job.request.stack.lock_file == stored / "constraints/project.txt"
    assert "my-biased-variance" in {entry.id for entry in job.known}
