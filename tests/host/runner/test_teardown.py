"""`clean-exit` on a real kernel, for a workload whose row asks for it."""

from tests.host.runner.project import CLOSE, PASS

FAULTS = {
    "traceback": """\
import atexit
def close():
    raise OSError("handle is closed")
atexit.register(close)""",
    "status": "import atexit; atexit.register(os._exit, 7)",
    "process": """\
detach = "import subprocess; subprocess.Popen(['sleep', '60'], start_new_session=True)"
subprocess.run([sys.executable, "-c", detach])""",
    "clean": "pass",
}


def test_each_fault_at_teardown_fails_the_check(project):
    for name, cell in FAULTS.items():
        project.add(name, cell, PASS, CLOSE, row="clean_exit = true")
    code, output = project.call(*(f"{name}/cpu" for name in FAULTS))
    assert code == 1, output
    checks = {name: case["checks"][-1] for name, case in project.cases().items()}
    assert {name: (c["name"], c["status"], c["where"]) for name, c in checks.items()} == {
        "traceback": ("clean-exit", "failed", "teardown output"),
        "status": ("clean-exit", "failed", "exit status"),
        "process": ("clean-exit", "failed", "process sleep"),
        "clean": ("clean-exit", "passed", ""),
    }
    assert "OSError: handle is closed" in checks["traceback"]["detail"]
