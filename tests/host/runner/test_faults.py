"""Real kernels that go wrong. They share one run, which also shows that no fault spreads."""

import json
import re
import signal
import subprocess

import pytest

from tests.host.runner.project import CLOSE, FAIL, PASS, Project, is_gone, wait_for

DETACH = """\
from pathlib import Path
child = subprocess.Popen(["sh", "-c", "sleep 900 >/dev/null 2>&1 & echo $!"], env={},
                         start_new_session=True, stdout=subprocess.PIPE)
Path("pids.part").write_text(f"{os.getpid()} {int(child.stdout.readline())}")
os.rename("pids.part", "pids")
print("pids", Path("pids").read_text())"""
NATIVE_HANG = """\
import ctypes
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
def stuck_in_native_code():
    ctypes.PyDLL(None).sleep(900)  # holds the interpreter's lock
stuck_in_native_code()"""
FLOOD = """\
print("first words")
for _ in range(1000):
    sys.stdout.write(("x" * 999 + "\\n") * 1000)
os.write(1, b"native\\n" * 3_000_000)
print("last words")"""
FORKED_WORKER = """\
import multiprocessing
multiprocessing.get_context("fork").Process(target=time.sleep, args=[900]).start()"""
LATE_CONTROL_THREAD = """\
async def shut_down_late(*request, kernel=get_ipython().kernel):
    import os, time  # the notebook's names are cleared at exit
    await kernel.shutdown_request(*request)
    time.sleep(2)
    if kernel.iopub_thread.closed:
        os._exit(9)
get_ipython().kernel.control_handlers["shutdown_request"] = shut_down_late"""
ERRORS = {
    "segfault": ([PASS, "import ctypes; ctypes.string_at(0)", CLOSE], "SIGSEGV"),
    "killed": (["os.kill(os.getpid(), signal.SIGKILL)"], "out of memory"),
    "os-exit": ([PASS, CLOSE, "os._exit(0)"], "exited with status 0"),
    "sys-exit": ([PASS, CLOSE, "sys.exit(0)", FAIL], "sys.exit(0)"),
    "input": (["input()"], "asked for input"),
    "unclosed": ([PASS], "closing record"),
    "garbage": (
        ["print('x', file=open(os.environ['KIT_RECORDS'], 'a'))", PASS, CLOSE],
        "not a record",
    ),
    "absent": (["raise DeviceUnavailableError('No card.', 'Fit one.')"], "No card. Fit one."),
    "broken": (["raise DeviceBrokenError('No such symbol.')"], "No such symbol."),
    "worker": ([FORKED_WORKER, PASS, CLOSE], "had not exited 30 s after its last cell"),
    "orphan": ([DETACH, PASS, CLOSE], "outlived the kernel, and were ended: sleep"),
}


def pids(project):
    return [int(word) for word in (project.root / "pids").read_text().split()]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, kernel_python):
    project = Project(tmp_path_factory.mktemp("faults"), kernel_python)
    for name, (cells, _) in ERRORS.items():
        project.add(name, *cells, row="seconds = 99" * (name == "worker"))
    project.add("hang", NATIVE_HANG, row="timeout = 20\nseconds = 99")
    project.add("flood", FLOOD, PASS, CLOSE)
    project.add("wrong", FAIL, "os._exit(1)")
    project.add("odd", PASS.replace('"measured": 0', '"where": 3, "measured": float("nan")'), CLOSE)
    project.add("late", LATE_CONTROL_THREAD, PASS, CLOSE)
    names = [*ERRORS, "hang", "flood", "wrong", "odd", "late"]
    project.code, project.output = project.run(*(f"{name}/cpu" for name in names), "--jobs", "3")
    return project


@pytest.mark.parametrize("name", ERRORS)
def test_a_fault_is_an_error_with_its_cause_and_a_page(faulty, name):
    case = faulty.cases()[name]
    assert case["status"] == "error"
    assert ERRORS[name][1] in case["reason"]
    assert "the first cell ran" in faulty.text(case, "report")


def test_a_hang_shows_the_python_stacks(faulty):
    case = faulty.cases()["hang"]
    assert case["status"] == "error"
    assert "Timed out after 20 s" in case["reason"]
    assert "in stuck_in_native_code" in faulty.text(case, "report")


def test_a_hang_at_exit_logs_the_python_stacks(faulty):
    assert "in _exit_function" in faulty.text(faulty.cases()["worker"], "log")


def test_the_kernels_sockets_stay_open_until_its_control_thread_is_done(faulty):
    assert faulty.cases()["late"]["status"] == "passed"


def test_a_detached_process_is_ended(faulty):
    printed = re.search(r"pids (\d+) (\d+)", faulty.text(faulty.cases()["orphan"], "notebook"))
    assert all(is_gone(int(pid)) for pid in printed.groups())


def test_a_notebooks_writes_are_held_back_and_listed(faulty):
    assert not (faulty.root / "pids").exists()
    assert faulty.cases()["orphan"]["observed"]["writes held back"].startswith("pids.")


def test_a_gigabyte_of_output_is_cut_to_head_and_tail(faulty):
    case = faulty.cases()["flood"]
    assert case["status"] == "passed"
    assert case["shared_machine"]
    notebook, log = faulty.text(case, "notebook"), faulty.text(case, "log")
    assert max(len(notebook), len(log)) < 1_000_000
    assert all(text in notebook for text in ("first words\\n", "output cut]", "last words\\n"))
    assert "bytes of output cut" in log


def test_a_pass_that_measured_nan_fails(faulty):
    [check] = faulty.cases()["odd"]["checks"]
    assert (check["status"], check["measured"], check["where"]) == ("failed", None, "3")


def test_a_failed_check_outranks_a_crash(faulty):
    assert faulty.cases()["wrong"]["status"] == "failed"
    assert "exited with status 1" in faulty.cases()["wrong"]["crash"]
    assert faulty.code == 1
    assert "kit run wrong/cpu@stock --python" in faulty.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes(project, number):
    project.add("first", "open('runs', 'a').write('x')", PASS, CLOSE, row="seconds = 99")
    hang_once = f"if not os.path.exists('pids'):\n    exec({DETACH!r})\n    exec({NATIVE_HANG!r})"
    project.add("second", hang_once, PASS, CLOSE)
    arguments = ["first/cpu", "second/cpu", "--jobs", "1", "--in-place"]
    process = project.start(*arguments)
    try:
        wait_for(lambda: (project.root / "pids").exists() and any(project.out.rglob("case.json")))
    finally:
        process.send_signal(number)
    process.communicate(timeout=60)
    wait_for(lambda: all(map(is_gone, pids(project))), 30)
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert [case["status"] for case in project.cases().values()] == ["passed", "error"]
        return
    assert project.run(*arguments, "--resume")[0] == 0
    assert (project.root / "runs").read_text() == "x"
    assert project.run(*arguments, "--resume", "--strict")[0] == 0
    assert (project.root / "runs").read_text() == "xx"


def test_resume_runs_a_case_again_once_its_notebook_parameters_or_data_change(project):
    count = "open('runs', 'a').write('x')"
    project.add("a", count, PASS, CLOSE, parameters="steps = 1\ndata = 'rows.csv'")
    notebook, data = project.root / "notebooks/a.ipynb", project.root / "rows.csv"
    data.write_text("text")

    def runs_after(*arguments):
        assert project.call("a/cpu", "--resume", "--in-place", *arguments)[0] == 0
        return len((project.root / "runs").read_text())

    assert (runs_after(), runs_after()) == (1, 1)
    data.write_text("text\nmore")
    assert runs_after() == 2
    notebook.write_text(notebook.read_text().replace("the first cell", "one cell"))
    assert runs_after() == 3
    assert runs_after("-p", "steps=2") == 4


def test_a_full_disk_is_an_error_and_the_next_case_runs(project):
    project.out.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "none"]
    if subprocess.run(["unshare", "-rm", *mount, project.out], capture_output=True).returncode:
        pytest.skip("this machine allows no private mount")
    filler = f"open({str(project.out / 'filler')!r}, 'wb', 0).write(bytes(2**23))"
    project.add("fills", filler, PASS, CLOSE, row="seconds = 99")
    project.add("frees", f"time.sleep(3); os.remove({str(project.out / 'filler')!r})", PASS, CLOSE)
    # The small disk exists only for this command, so its results are printed before it goes.
    script = f'{" ".join(mount)} "$0" && "$@"; echo "status $?"; cat "$0/results.json"'
    prefix = ["unshare", "-rm", "sh", "-c", script, project.out]
    output = project.start(
        "fills/cpu", "frees/cpu", "-j", "1", "--in-place", prefix=prefix
    ).communicate()[0]
    assert "status 3" in output
    fills, frees = json.loads(output.partition("status 3")[2])["cases"]
    assert (fills["status"], frees["status"]) == ("error", "passed")
    assert "No space left" in fills["reason"]


def test_a_case_whose_files_cannot_be_written_is_an_error(project):
    block = f"open({str(project.out / 'cases/blocked@cpu@stock')!r}, 'w').close()"
    project.add("blocked", block, PASS, CLOSE)
    assert project.call("blocked/cpu", "--in-place")[0] == 3
    assert "could not be written" in project.cases()["blocked"]["reason"]
