"""Whole runs, on real kernels."""

import json
import subprocess

import pytest

from kit.errors import InputError
from kit.host.blame.recorded import Recorded
from kit.host.execution.folder import check_folder, claimed
from kit.host.report import merge_runs, read_run
from kit.results import Status
from tests.host.runner.project import CLOSE, OPEN, PASS, write_notebook


def test_secrets_and_the_shell_stay_out_and_values_arrive_as_typed(project):
    startup = project.root / "ipython/profile_default/startup"
    startup.mkdir(parents=True)
    (startup / "00.py").write_text("planted = True")
    cell = """\
import psutil
assert (version, flag, password[::-1]) == ("2.10", False, "2retnuh-terces")
assert "planted" not in dir() and "XLA_USE_BF16" not in os.environ
assert not {"PJRT_DEVICE", "RAY_ADDRESS"} & set(os.environ)
print(os.environ["WANDB_KEY"], pin_password, settings)
assert {c.laddr.ip for c in psutil.Process().net_connections("inet")} <= {"127.0.0.1"}
print(password, os.environ["HF_TOKEN"], "https://me:url-secret@example.invalid/x")
os.write(2, os.environ["HF_TOKEN"].encode())
write_record("check", {"name": f"login-{pwd}", "status": "passed", "where": state_key + ".key"})
print(os.environ["DB_PW"], os.environ["CI_SECRETS"].split(",")[1])
print(password, file=open(os.environ["KIT_FILES"] + "/script.py", "w"), flush=True)
write_record("workaround", password)"""
    defaults = 'version = "1"\nflag = True\npassword = ""\npin_password = None\nsettings = []'
    defaults += '\npwd = ""\nstate_key = "encoder"'
    project.add("a", cell, PASS, CLOSE, parameters=defaults)
    shell = {"HF_TOKEN": "env-secret-1", "XLA_USE_BF16": "1", "XLA_FLAGS": "--fast"}
    shell |= {"PJRT_DEVICE": "TPU", "RAY_ADDRESS": "127.0.0.1:1"}
    shell |= {"WANDB_KEY": "env-secret-2", "DB_PW": "env-secret-3", "RAY_ODD": "env-secret-4"}
    shell |= {"CI_SECRETS": "env-secret-5,env-secret-6"}
    code, output = project.run(
        *("a/cpu", "-p", "version=2.10", "-p", "flag=false", "-p", "password=secret-hunter2"),
        *("-p", "pin_password=86420975", "-p", 'settings=[{"token": "listed-secret"}]'),
        *("-p", "pwd=swordfish"),
        env=shell | {"IPYTHONDIR": str(project.root / "ipython")},
    )
    assert code == 0, output
    written = output + "".join(p.read_text() for p in project.out.rglob("*") if p.is_file())
    for secret in ("secret-hunter2", "env-secret", "86420975", "listed-secret", "swordfish"):
        assert secret not in written
    assert "**** **** https://****@example.invalid" in project.text(
        project.cases()["a"], "notebook"
    )
    login = project.cases()["a"]["checks"][0]
    assert (login["name"], login["where"]) == ("login-****", "encoder.key")
    machine = json.loads((project.out / "results.json").read_text())["machine"]
    assert "XLA_FLAGS=--fast" in machine["shell variables"]
    assert "XLA_USE_BF16" in machine["shell variables ignored"]


def test_a_notebook_that_records_no_check_is_unvalidated(project):
    path = write_notebook(project.root / "my {x} é.ipynb", "import helper", parameters=None)
    (project.root / "helper.py").write_text("")
    code, output = project.call(path)
    assert code == 5, output
    assert project.cases()["my-x-é"]["status"] == "unvalidated"
    assert project.call(path, "--resume", "--strict")[0] == 3


def test_no_unjudged_case_hides_beside_a_passed_one(project):
    project.add("a", PASS, CLOSE)
    project.add("elsewhere", PASS, CLOSE, row='devices = ["hpu"]')
    write_notebook(project.root / "empty.ipynb", "pass")
    assert project.call("a/cpu", "else*/cpu")[0] == 0
    assert project.call("a/cpu", "elsewhere/cpu", "--resume")[0] == 5
    arguments = ["a/cpu", "else*/cpu", "empty.ipynb", "--resume"]
    code, output = project.call(*arguments)
    assert code == 5 and "1 of 3 cases was not validated" in output
    assert 'type="unvalidated"' in (project.out / "junit.xml").read_text().partition("<error")[2]
    baseline = project.root / "baseline"
    assert merge_runs([project.out], baseline).exit_code == 5
    code, output = project.call(*arguments, "--baseline", baseline)
    assert code == 5 and "But this was not validated: empty/cpu@stock" in output
    code, output = project.call(*arguments, "--no-skips")
    assert code == 3, output
    assert [case["status"] for case in project.cases().values()] == ["passed", "error", "error"]
    assert "Under --no-skips, a case that is unvalidated is an error." in output
    run = read_run(project.out)
    assert run.cases[1].rerun.endswith(" --no-skips")
    assert Recorded(run, project.out, run.cases[1]).settings().environment.python == project.python


def test_an_accelerator_is_not_shared_and_a_known_fault_is_excused(project):
    (project.root / "constraints").mkdir()
    (project.root / "constraints/stacks.toml").write_text("""
[devices.card]
stack = "stock"
exclusive = true
[[known]]
id = "bad-sum"
title = "Sums are wrong"
cause = "Planted."
workloads = ["b"]
devices = ["card"]
check = "sum"
packages = { torch = ["9.0"] }
exception = "^TypeError"
""")
    hold = "os.mkdir('card'); time.sleep(2); os.rmdir('card')"
    finding = {"where": "x", "exception": "TypeError: no"}
    fail = f"write_record('check', dict(name='sum', status='error', findings=[{finding}]))"
    project.add("a", hold, PASS, CLOSE)
    project.add("b", hold, fail, f"{CLOSE}\nraise ValidationFailedError('sum')")
    code, output = project.call("a/card", "b/card", "--jobs", "2")
    assert code == 0, output
    assert [(case["status"], case["shared_machine"]) for case in project.cases().values()] == [
        ("passed", False),
        ("known", False),
    ]


def test_wrong_input_exits_2_and_writes_nothing(project):
    write_notebook(project.root / "my.ipynb", OPEN, parameters="steps = 3")
    code, output = project.run("my.ipynb", "-p", "stepz=1")
    assert code == 2
    assert "Did you mean 'steps'?" in output
    assert not project.out.exists()


def test_an_earlier_run_is_never_overwritten(tmp_path):
    with claimed(tmp_path, resume=False), pytest.raises(InputError, match="in use"):
        claimed(tmp_path, resume=True).__enter__()
    with pytest.raises(InputError, match="not empty"):
        check_folder(tmp_path, False, [])
    (tmp_path / "cases/a@cpu@stock").mkdir()
    (tmp_path / "cases/a@cpu@stock/case.json").write_text("{}")
    with pytest.raises(InputError, match="a/cpu@stock, which is not selected"):
        check_folder(tmp_path, True, ["b/cpu@stock"])
    (tmp_path / "results.json").write_text('{"format": 2, "cases": []}')
    with pytest.raises(InputError, match="format 2"):
        check_folder(tmp_path, True, ["a/cpu@stock"])
    with pytest.raises(InputError, match="Cannot write"):
        claimed(tmp_path / "results.json" / "out", resume=False).__enter__()


def test_a_lost_shard_is_an_error_until_it_is_merged(project):
    for name in "abc":
        project.add(name, PASS, CLOSE)
    for index in "123":
        assert project.call("a/cpu", "b/cpu", "c/cpu", "--shard", f"{index}/3")[0] == 0
        project.out.rename(project.root / index)

    partial = merge_runs([project.root / "1", project.root / "3"], project.root / "partial")
    assert partial.exit_code == 3
    [lost] = [case for case in partial.cases if case.status is Status.ERROR]
    assert lost.id == "b/cpu@stock"
    for report in ("index.html", "junit.xml", "summary.md"):
        assert "is missing" in (project.root / "partial" / report).read_text()
    assert merge_runs([project.root / "partial"], project.root / "again").exit_code == 3

    whole = merge_runs([project.root / "partial", project.root / "2"], project.root / "whole")
    assert [case.status for case in whole.cases] == [Status.PASSED] * 3
    assert not whole.other_shards


def test_kernels_and_their_children_hash_alike_unless_the_user_chose_a_seed(project, monkeypatch):
    cell = """\
child = subprocess.check_output([sys.executable, "-c", "print(hash('word'))"])
write_record("warning", f"{hash('word')} {int(child)}")"""
    project.add("a", cell, PASS, CLOSE)
    for own, seed in [("", "0"), ("1234567", "1234567")]:
        monkeypatch.setenv("PYTHONHASHSEED", own)
        command = [project.python, "-c", "print(hash('word'))"]
        expected = int(subprocess.check_output(command, env={"PYTHONHASHSEED": seed}))
        assert project.call("a/cpu", "--resume")[0] == 0
        assert project.cases()["a"]["warnings"] == [f"{expected} {expected}"]


def test_an_interpreter_runs_the_checkout_on_pythonpath_and_resume_follows_it(project, monkeypatch):
    for name in ("one", "two"):
        (project.root / name).mkdir()
        (project.root / name / "numpy.py").write_text(f"NAME = {name!r}")
    cell = """\
os.chdir("/")
said = subprocess.check_output([sys.executable, "-Bc", "import numpy; print(numpy.NAME)"])
write_record("warning", said.decode().strip())"""
    project.add("a", cell, PASS, CLOSE)
    for name in ("one", "two"):
        monkeypatch.setenv("PYTHONPATH", name)
        code, output = project.call("a/cpu", "--resume")
        assert code == 0, output
        said, warning = project.cases()["a"]["warnings"]
        assert said == name and warning.startswith(f"numpy is imported from {project.root / name}")
        assert read_run(project.out).machine["PYTHONPATH"] == str(project.root / name)
