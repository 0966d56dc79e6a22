"""The example workflow for GitHub Actions."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

WORKFLOW = Path(__file__).parents[2] / "examples" / "github-actions" / "nightly.yml"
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


def test_it_runs_the_suite_on_the_build_under_test_and_always_uploads_that_folder():
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["nightly"]["steps"]
    (words,) = [s["run"].split() for s in steps if s.get("run", "").startswith("kit run")]
    assert words.pop() == "--no-skips"
    options = dict(zip(words[2::2], words[3::2], strict=True))
    (upload,) = [s for s in steps if s.get("uses", "").startswith("actions/upload-artifact")]
    assert options["--suite"] == "nightly"
    assert options["--with"] == '"$BUILD_UNDER_TEST"'
    assert upload["with"]["path"] == options["--out"]
    assert "always()" in upload["if"]
