import json

import pytest
from typer.testing import CliRunner

from kit import __version__
from kit.errors import InputError
from kit.host.cli import app
from kit.host.report import read_run, write_reports
from kit.results import CaseResult, RunResult, Status


def kit(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_version_and_help():
    assert kit("--version").output == f"kit {__version__}\n"
    assert "kit run my.ipynb --device xla-cpu" in kit("run", "--help").output


def test_list():
    assert "xla-cpu" in kit("list").output
    assert {"id": "bert+bf16/xla-cpu@xla"} in json.loads(kit("list", "--json").output)["cases"]


def test_doctor_builds_nothing_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_CACHE_DIR", str(tmp_path))
    assert "`kit build xla` builds its stack" in kit("doctor").output
    assert not any(tmp_path.iterdir())


def test_doctor_gives_the_cause_when_a_device_fails(kernel_python, tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    result = kit("doctor", "--device", "cpu", "--python", kernel_python)
    assert result.exit_code == 3
    assert "No module named 'torch'" in result.output
    (report,) = tmp_path.glob("outputs/*/index.html")
    assert report.parent.name in result.output
    assert kit("doctor", "--python", kernel_python).exit_code == 3


def test_lock_rewrites_no_shipped_pins_from_inside_a_project(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/catalog.toml").write_text("")
    monkeypatch.chdir(tmp_path)
    assert "has no stack of its own" in str(kit("lock", "--offline").exception)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--device", "cdua"], "Did you mean 'cuda'"), (["--out", "x"], "Give --device")],
)
def test_doctor_refuses_wrong_input(arguments, cause):
    error = kit("doctor", *arguments).exception
    assert isinstance(error, InputError) and cause in str(error)


def test_report_merges_and_exits_as_the_whole_would(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    for name, status in (("a", Status.PASSED), ("b", Status.FAILED)):
        write_reports(RunResult(cases=[CaseResult(f"{name}/cpu@stock", status)]), tmp_path / name)
    assert kit("report", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "all").exit_code == 1
    assert len(read_run(tmp_path / "all").cases) == 2
