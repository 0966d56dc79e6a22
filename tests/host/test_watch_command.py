"""`kit watch -- COMMAND` follows a real job, and leaves its output, signals and status alone."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kit.host.report import read_run
from tests.host.test_scripts import kit, named, scripts  # noqa: F401

pytestmark = pytest.mark.slow("scripts")


@pytest.fixture(scope="module")
def job():
    return kit("build", "stock").stdout.strip(), "code/long_job.py"


def case():
    return json.loads(Path("run/results.json").read_text())["cases"][0]


def watch(*command):
    return kit("watch", "--out", "run", "--", *command)


@pytest.mark.e2e
@pytest.mark.parametrize("options", [[], ["--compile"]])
def test_a_job_gives_what_it_would_unwatched(job, options):
    command = *job, "--steps", "120", *options
    done = watch(*command)
    assert (done.returncode, done.stdout) == (0, subprocess.check_output(command, text=True))
    assert named(case(), "passed") == {"finite", "loop"} | (set() if options else {"operators"})
    assert case()["scope"]["covers"] == "120 steps of long_job"
    assert "Loss by step" in Path("run/index.html").read_text()
    assert kit("report", "run", "--out", "merged").returncode == 0


def test_it_exits_as_a_failing_command_does(job):
    assert watch(*job, "--steps", "3", "--exit", "7").returncode == 7
    assert (case()["status"], case()["crash"]) == ("error", "The job exited with 7.")


@pytest.mark.parametrize(("command", "status"), [(["true"], 5), (["no-such-program"], 2)])
def test_a_command_that_does_not_train_never_passes(command, status):
    assert watch(*command).returncode == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_folder_is_current_and_survives_the_jobs_end(job, number):
    command = sys.executable, "-m", "kit", "watch", "--out", "run", "--", *job
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 120
            while not (Path("run/results.json").exists() and case()["checks"]):
                assert time.monotonic() < deadline
                time.sleep(0.2)
        finally:
            (os.kill if number == signal.SIGTERM else os.killpg)(process.pid, number)
        output = process.stdout.read()
    found = read_run(Path("run"))
    assert found.cases[0].curves
    assert (output, found.exit_code) == ((b"saved\n", 0) if number == signal.SIGTERM else (b"", 5))


COUNTS_SIGNALS = """
import signal, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
print(flush=True)
time.sleep(3)
print(len(got))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_job_gets_each_signal_once(send):
    command = sys.executable, "-m", "kit", "watch", "--", sys.executable, "-c", COUNTS_SIGNALS
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        for _ in range(2):
            time.sleep(0.8)
            send(process.pid, signal.SIGTERM)
        assert process.stdout.read() == b"2\n"


@pytest.mark.slow("ranks")
@pytest.mark.parametrize("drift", [[], ["--drift-at", "150"]])
def test_a_rank_that_drifts_is_named_with_its_steps(job, drift, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = "--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])
    torchrun = job[0], "-m", "torch.distributed.run", "--nproc-per-node", "2", *place
    done = watch(*torchrun, job[1], "--steps", "250", *drift)
    assert (done.returncode, "ranks-agree" in named(case(), "passed")) == (bool(drift), not drift)
    assert not drift or "After step 200, the weights of rank 1 on" in done.stderr
