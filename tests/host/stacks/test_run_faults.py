"""Stacks that cannot be had, under the real `kit run`: each is one case's error."""

import json
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
from typer import Exit
from typer.testing import CliRunner

from kit.host.cli import app, running
from kit.host.execution.environments import resolve_all, rounds
from kit.host.report import read_run
from tests.host.runner.project import CLOSE, OPEN, PASS, write_notebook
from tests.host.stacks.world import project, wheel


def run(folder, *arguments):
    command = [sys.executable, "-m", "kit", "run", *map(str, arguments), "--out", "run"]
    code = subprocess.run(command, cwd=folder).returncode
    cases = json.loads((folder / "run/results.json").read_text())["cases"]
    return code, cases


def test_an_unreachable_index_spoils_only_the_stack_that_is_not_built(tmp_path):
    subprocess.run([sys.executable, "-m", "kit", "build", "stock"], check=True)
    subprocess.run([sys.executable, "-m", "kit", "init", tmp_path], check=True)
    write_notebook(tmp_path / "notebooks/my-model.ipynb", OPEN, PASS, CLOSE)
    for name in ("project.in", "project.txt"):
        with open(tmp_path / "constraints" / name, "a") as pins:
            pins.write("kit-test-never-published==1.0\n")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{closed.getsockname()[1]}"
        selection = "my-model/cpu@project", "my-model/cpu@stock"
        code, (unbuilt, built) = run(tmp_path, *selection, "--index", index)
    assert (code, unbuilt["status"], built["status"]) == (3, "error", "passed")
    assert "out of reach" in unbuilt["reason"]
    assert (tmp_path / "run" / unbuilt["report"]).is_file()


def test_a_package_that_does_not_build_is_an_error_with_its_cause(world, tmp_path):
    source = project(tmp_path / "broken", "broken", "1.0")
    (source / "backend.py").write_text("raise SystemExit('no compiler was found')")
    write_notebook(tmp_path / "my.ipynb", OPEN, PASS, CLOSE)
    code, [case] = run(tmp_path, "my.ipynb", "-r", world.root / "tiny.txt", "--with", source)
    assert (code, case["status"]) == (3, "error")
    assert "no compiler was found" in (tmp_path / "run" / case["report"]).read_text()


def test_a_run_that_is_stopped_while_it_waits_for_the_index_leaves_a_report(tmp_path):
    write_notebook(tmp_path / "my.ipynb", OPEN, PASS, CLOSE)
    (tmp_path / "pins.txt").write_text("kit-test-never-published==1.0\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        index = f"http://127.0.0.1:{silent.getsockname()[1]}"
        arguments = ["run", "my.ipynb", "-r", "pins.txt", "--index", index, "--out", "run"]
        with subprocess.Popen([sys.executable, "-m", "kit", *arguments], cwd=tmp_path) as process:
            try:
                request, _ = silent.accept()
            finally:
                process.terminate()
        request.close()
    assert process.returncode == 130
    result = read_run(tmp_path / "run")
    assert result.interrupted
    assert [case.status.value for case in result.cases] == ["error"]


@pytest.mark.e2e
def test_a_verdict_does_not_wait_for_another_stacks_download(tmp_path):
    subprocess.run([sys.executable, "-m", "kit", "build", "stock"], check=True)
    subprocess.run([sys.executable, "-m", "kit", "init", tmp_path], check=True)
    write_notebook(tmp_path / "notebooks/my-model.ipynb", OPEN, PASS, CLOSE)
    # A new release, so that no earlier test has built this environment.
    extra = wheel(tmp_path / "wheels", "extra", f"1.{time.time_ns()}")
    for name in ("project.in", "project.txt"):
        with open(tmp_path / "constraints" / name, "a") as pins:
            pins.write(f"extra @ {extra.as_uri()}\n")
    selection = "my-model/cpu@project", "my-model/cpu@stock"
    command = [sys.executable, "-m", "kit", "run", *selection, "--out", "run"]
    said = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert said.index("passed  my-model/cpu@stock") < said.index("Building project")
    cases = read_run(tmp_path / "run").cases
    assert [(case.id, case.status.value) for case in cases] == [(c, "passed") for c in selection]


@pytest.mark.e2e
def test_on_a_new_machine_all_of_the_first_stack_runs_before_the_next_is_built(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("KIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(running, "run_and_recap", stop := mock.Mock(side_effect=Exit(0)))
    CliRunner().invoke(app, ["run"], catch_exceptions=False)
    jobs = stop.call_args.args[0].jobs
    first, rest = rounds(jobs, resolve_all(jobs, print))
    assert len({job.request for job in first}) > 1  # they differ in their needs
    assert [job.case.device for job in first] == ["cpu"] * 4
    assert [job.case.device for job in rest] == ["xla-cpu"] * 4
