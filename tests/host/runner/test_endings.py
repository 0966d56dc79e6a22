"""Nobody is left to read: a terminal hangs up, or a pipe closes."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from kit.host.execution.stopping import Stop
from kit.host.report import write_reports
from kit.results import CaseResult, Check, RunResult, Status
from tests.host.runner.project import CLOSE, PASS, is_gone, wait_for

WAIT = """\
open("pid.part", "w").write(str(os.getpid()))
os.rename("pid.part", "pid")
while not os.path.exists("go"):
    time.sleep(0.05)"""
IN_A_TERMINAL = """\
import os, sys
os.setsid()
terminal = os.open(sys.argv[1], os.O_RDWR)  # the first that a new session opens controls it
for stream in range(3):
    os.dup2(terminal, stream)
os.execv(sys.argv[2], sys.argv[2:])"""


def assert_interrupted(project, process):
    try:
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert json.loads((project.out / "results.json").read_text())["interrupted"]
    assert all((project.out / name).exists() for name in ("index.html", "junit.xml", "summary.md"))
    if (project.root / "pid").exists():
        assert is_gone(int((project.root / "pid").read_text()))


def test_a_pipe_that_closes_after_the_first_line_leaves_a_report(project):
    project.add("waits", WAIT, PASS, CLOSE)
    process = project.start("waits/cpu")
    assert process.stdout.readline() == "Running 1 case\n"
    process.stdout.close()
    assert_interrupted(project, process)


@pytest.mark.e2e
def test_a_terminal_that_hangs_up_leaves_a_report_of_what_finished(project):
    project.add("first", PASS, CLOSE, row="seconds = 99")
    project.add("waits", WAIT, PASS, CLOSE)
    window, terminal = pty.openpty()
    prefix = [sys.executable, "-c", IN_A_TERMINAL, os.ttyname(terminal)]
    process = project.start("first/cpu", "waits/cpu", "-j", "1", "--in-place", prefix=prefix)
    os.set_blocking(window, False)
    with open(window, "rb", buffering=0) as screen, process.stdout:
        wait_for(lambda: not screen.read(2**16) and (project.root / "pid").exists())
    os.close(terminal)
    assert_interrupted(project, process)
    assert [case["status"] for case in project.cases().values()] == ["passed", "error"]


@pytest.mark.e2e
def test_under_nohup_a_run_goes_on(project):
    project.add("waits", WAIT, PASS, CLOSE)
    process = project.start("waits/cpu", "--in-place", prefix=["nohup"])
    try:
        wait_for((project.root / "pid").exists)
        process.send_signal(signal.SIGHUP)
    finally:
        (project.root / "go").touch()
    process.communicate(timeout=120)
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("command", "code"), [("--help", 0), ("report . --out .", 0), ("report absent", 2)]
)
def test_other_commands_keep_their_exit_codes_in_a_closed_pipe(tmp_path, command, code):
    case = CaseResult("a/cpu@stock", Status.PASSED, checks=[Check("sum", Status.PASSED)])
    write_reports(RunResult(cases=[case]), tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        words = [sys.executable, "-m", "kit", *command.split()]
        assert subprocess.run(words, cwd=tmp_path, stdout=pipe, stderr=pipe).returncode == code


def test_a_signal_ends_a_build_at_once_and_a_second_cannot_tear_its_cleanup():
    stop, done = Stop(), []

    def build():
        try:
            signal.raise_signal(signal.SIGTERM)
            done.append("built")
        finally:
            signal.raise_signal(signal.SIGTERM)
            done.append("cleaned")

    with stop.set_by_signals():
        stop.abortable(build)
        stop.abortable(lambda: done.append("the next stage"))
    assert stop.is_set()
    assert done == ["cleaned"]
