"""Real kernels that go wrong. They share one run, which also shows that no fault spreads."""

import signal

import pytest

from tests.host.runner.project import CLOSE, FAIL, PASS, Project, is_gone, wait_for

DETACH = """\
from pathlib import Path
child = subprocess.Popen(["sh", "-c", "sleep 900 >/dev/null 2>&1 & echo $!"], env={},
                         start_new_session=True, stdout=subprocess.PIPE)
Path("pids.part").write_text(f"{os.getpid()} {int(child.stdout.readline())}")
os.rename("pids.part", "pids")"""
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
ERRORS = {
    "segfault": ([PASS, "import ctypes; ctypes.string_at(0)", CLOSE], "SIGSEGV"),
    "killed": (["os.kill(os.getpid(), signal.SIGKILL)"], "out of memory"),
    "os-exit": ([PASS, CLOSE, "os._exit(0)"], "exited with status 0"),
    "sys-exit": ([PASS, CLOSE, "sys.exit(0)", FAIL], "sys.exit(0)"),
    "input": (["input()"], "asked for input"),
    "unclosed": ([PASS], "closing record"),
    "absent": (["raise DeviceUnavailableError('No card.', 'Fit one.')"], "No card. Fit one."),
    "orphan": ([DETACH, PASS, CLOSE], "outlived the kernel, and were ended: sleep"),
}


def pids(project):
    return [int(word) for word in (project.root / "pids").read_text().split()]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, kernel_python):
    project = Project(tmp_path_factory.mktemp("faults"), kernel_python)
    for name, (cells, _) in ERRORS.items():
        project.add(name, *cells)
    project.add("hang", NATIVE_HANG, row="timeout = 20\nseconds = 99")
    project.add("flood", FLOOD, PASS, CLOSE)
    project.add("wrong", FAIL, "os._exit(1)")
    names = [*ERRORS, "hang", "flood", "wrong"]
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


def test_a_detached_process_is_ended(faulty):
    assert all(map(is_gone, pids(faulty)))


def test_a_gigabyte_of_output_is_cut_to_head_and_tail(faulty):
    case = faulty.cases()["flood"]
    assert case["status"] == "passed"
    assert case["shared_machine"]
    notebook, log = faulty.text(case, "notebook"), faulty.text(case, "log")
    assert max(len(notebook), len(log)) < 1_000_000
    assert all(text in notebook for text in ("first words\\n", "output cut]", "last words\\n"))
    assert "bytes of output cut" in log


def test_a_failed_check_outranks_a_crash(faulty):
    assert faulty.cases()["wrong"]["status"] == "failed"
    assert faulty.code == 1
    assert "kit run wrong/cpu@stock --python" in faulty.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes(project, number):
    project.add("first", "open('runs', 'a').write('x')", PASS, CLOSE, row="seconds = 99")
    hang_once = f"if not os.path.exists('pids'):\n    exec({DETACH!r})\n    exec({NATIVE_HANG!r})"
    project.add("second", hang_once, PASS, CLOSE)
    arguments = ["first/cpu", "second/cpu", "--jobs", "1"]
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


def test_a_case_whose_files_cannot_be_written_is_an_error(project):
    block = f"open({str(project.out / 'cases/blocked@cpu@stock')!r}, 'w').close()"
    project.add("blocked", block, PASS, CLOSE)
    assert project.run("blocked/cpu")[0] == 3
    assert "could not be written" in project.cases()["blocked"]["reason"]
