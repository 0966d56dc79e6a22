"""The example workflow for GitHub Actions."""

import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer import Exit
from typer.testing import CliRunner

from kit.host import stacks
from kit.host.cli import app, running
from kit.host.planning.options import Strictness

WORKFLOW = Path(__file__).parents[2] / "examples" / "github-actions" / "nightly.yml"
JOB = yaml.safe_load(WORKFLOW.read_text())["jobs"]["nightly"]
ACTIONLINT = shutil.which("actionlint")

needs_actionlint = pytest.mark.skipif(not ACTIONLINT, reason="actionlint is not on PATH")


def lint(text):
    return subprocess.run([ACTIONLINT, "-"], input=text, capture_output=True, text=True)


@needs_actionlint
def test_actionlint_accepts_it():
    result = lint(WORKFLOW.read_text())
    assert result.returncode == 0, result.stdout + result.stderr


@needs_actionlint
def test_actionlint_would_catch_a_misspelt_input():
    result = lint(WORKFLOW.read_text().replace("inputs.torch_xla", "inputs.torch_lax"))
    assert result.returncode == 1 and "torch_lax" in result.stdout


def run_arguments():
    """What the shell hands to `kit` on a scheduled night."""
    (command,) = [step["run"] for step in JOB["steps"] if step.get("run", "").startswith("kit ")]
    default = re.search(r"\|\| '(.*)' }}", JOB["env"]["BUILD_UNDER_TEST"])[1]
    script = f"kit() {{ printf '%s\\n' \"$@\"; }}\n{command}"
    said = subprocess.check_output(["/bin/sh", "-uc", script], env={"BUILD_UNDER_TEST": default})
    return said.decode().splitlines()


@pytest.fixture
def planned(monkeypatch):
    """The plan and the folder of its command, which tests/host/test_suites.py also runs."""
    stop = mock.Mock(side_effect=Exit(0))
    monkeypatch.setattr(running, "run_and_recap", stop)
    CliRunner().invoke(app, run_arguments(), catch_exceptions=False)
    return stop.call_args.args[:2]


def test_it_runs_the_suite_on_the_build_under_test_and_always_uploads_that_folder(planned):
    plan, out = planned
    assert len(plan.jobs) == 10
    for job in plan.jobs:
        assert job.case.id.endswith("/xla-cpu@xla") and job.strictness is Strictness.NO_SKIPS
        assert job.request.overrides.with_requirements == ("torch_xla==2.9.0",)
    (upload,) = [s for s in JOB["steps"] if "upload-artifact" in s.get("uses", "")]
    assert upload["with"]["path"] == str(out) and "always()" in upload["if"]


@pytest.mark.e2e
def test_its_first_night_has_the_very_packages_that_the_stack_was_tested_with(planned):
    for job in planned[0].jobs:
        assert stacks.resolve(job.request, print).moved == []
