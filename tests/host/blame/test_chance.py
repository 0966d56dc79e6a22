"""No package is blamed for what a second run in the same stack does not confirm."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from kit.host.execution.chance import Side, doubts_of
from kit.host.planning.catalog import load_catalog
from kit.host.planning.options import Selection, Settings
from kit.host.planning.plan import plan_run
from kit.results import CaseResult, Check, Status
from tests.host.blame.shop import kit
from tests.host.blame.test_next_steps import EXPERIMENT, upgraded

VERDICTS = {".": Status.PASSED, "F": Status.FAILED}


def runs(name, letters, started):
    """A stack whose runs give these verdicts. An x is a crash before the check."""
    letters = iter(letters)

    def run(job):
        started.append(job)
        letter = next(letters)
        checks = [] if letter == "x" else [Check(name, VERDICTS[letter], where="loss")]
        return CaseResult("train/cpu@stock", Status.FAILED, "It died.", checks=checks)

    return run


def doubts(tmp_path, name, old, new):
    (script := tmp_path / "train.py").touch()
    plan = plan_run(load_catalog(), Selection((str(script),)), Settings({"to_end": "true"}))
    job, started = plan.only_job(), []
    old, new = runs(name, old, started), runs(name, new, started)
    found = doubts_of(job, new(job), Side(old), Side(new))
    assert [job.parameters["to_end"] for job in started] == [True] + [False] * len(started[1:])
    return found


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("..", "FFF", ""),
        ("x..", "FFF", ""),
        ("F", "F", "does not repeat: two runs before the overrides differ in loss"),
        (".F", "FF", "does not repeat: two runs before the overrides"),
        ("..", "FF.", "does not repeat: two runs with the overrides"),
        ("xx", "F", "did not confirm the difference: It died."),
    ],
)
def test_a_difference_stands_only_if_each_stack_repeats(tmp_path, old, new, words):
    found = doubts(tmp_path, "matches-pinned", old, new).difference
    assert words in found if words else not found


@pytest.mark.parametrize(
    ("old", "new", "broken"), [("..", "FFF", ["finite"]), (".", "F.", []), (".F", "FF", [])]
)
def test_another_check_is_broken_only_if_each_stack_repeats(tmp_path, old, new, broken):
    sides = doubts(tmp_path, "finite", old, new).sides
    assert (sides.broken, "no package is blamed" in sides.sentence) == (broken, not broken)


def assert_nothing_is_blamed(output, case, words):
    check = next(check for check in case["checks"] if check["name"] == "matches-pinned")
    assert (case["status"], check["status"]) == ("error", "error")
    assert words in check["detail"] and "does not repeat" in output
    assert not case["blame"] and not case["bisect"] and "kit bisect" not in output


def assert_nothing_is_found(folder, words):
    result = json.loads(Path(folder, "bisect.json").read_text())
    assert (result["outcome"], result["culprits"], result["suspects"]) == ("flaky", [], [])
    assert words in result["sentence"]
    assert not Path(folder, "issue.md").exists()
    assert "issue.md" not in Path(folder, "index.html").read_text()


@pytest.mark.slow("bisect")
def test_a_notebook_that_does_not_repeat_blames_nothing_in_any_command(shop):
    unseeded = f"{EXPERIMENT}\nerror = os.getpid() / 1e9"
    assert upgraded(shop, experiment=unseeded)[1]["status"] == "passed"
    Path("nights").mkdir()
    Path("run").rename("nights/old")
    output, case = upgraded(shop, "--with", "other==2.0", experiment=unseeded)
    assert_nothing_is_blamed(output, case, "The notebook does not repeat")
    assert "Further runs overrule" in Path("run", case["report"]).read_text()
    Path("run").rename("nights/new")
    compared = kit("compare", "nights/old", "nights/new", "--no-measure")
    assert compared.exit_code == 5 and "does not repeat" in compared.output
    history = kit("history", "nights", "--out", "history").output
    assert "no package is blamed" in history and "other" not in history
    assert "kit bisect" not in compared.output + history
    shop.bisect("--good", "nights/old", "--bad", "nights/new")
    assert_nothing_is_found("search", "does not repeat")


@pytest.mark.slow("bisect")
def test_three_failures_in_a_row_do_not_convict_where_the_numbers_vary(shop):
    count = "import os\nopen('runs', 'a').write('x')\nruns = os.path.getsize('runs')\n"
    shop.release("1.1", f"{count}ERROR = (5 + runs / 100) * (runs < 4)")
    shop.bisect("--good", "stock", "--bad", shop.pins("bad.txt", "library==1.1"), "--in-place")
    assert_nothing_is_found("search", "Runs of one environment disagree")


SCRIPT = """\
import os, random, time, numpy, torch
model = torch.nn.Linear(3, 1)
batch, target, rate = torch.ones(4, 3), 0.0, 0.1
{line}
optimizer = torch.optim.SGD(model.parameters(), rate)
for _ in range(6):
    optimizer.zero_grad()
    (model(batch) - target).square().mean().backward()
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
"""
NOISE = "batch = torch.tensor(numpy.random.default_rng().normal(size=(4, 3))).float()"
RESUME = """\
if os.path.exists("last.pt"):
    model.load_state_dict(torch.load("last.pt"))
else:
    torch.nn.init.constant_(model.weight, 5)"""
BRIEF = ("-p", "operators=false", "-p", "equivalences=false")


def on_a_script(folder, line, *words, ending=""):
    (folder / "train.py").write_text(SCRIPT.format(line=line) + ending)
    command = [sys.executable, "-m", "kit", *words, *BRIEF, "--out", "out"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, " ".join(done.stdout.split())


@pytest.mark.slow("scripts")
@pytest.mark.parametrize(
    ("line", "options", "words"),
    [
        (NOISE, [], "differ in their inputs."),
        (NOISE, ["--ranks", "2"], "differ in their inputs."),
        ("rate = random.SystemRandom().uniform(0.01, 0.1)", [], "differ in their settings."),
        ("target = 1 + random.Random(time.time_ns()).random()", [], "differ in "),
        (RESUME, ["--in-place"], "differ in their initial weights."),
    ],
    ids=["inputs", "ranks", "settings", "target", "resumed"],
)
def test_a_script_that_does_not_repeat_says_in_what(tmp_path, line, options, words):
    if "--ranks" in options:
        line += "\ntorch.distributed.init_process_group('gloo')"
        line += "\nmodel = torch.nn.parallel.DistributedDataParallel(model)"
    code, output = on_a_script(
        tmp_path, line, "run", "train.py", "--with", "tqdm==4.66.2", *options
    )
    (case,) = json.loads((tmp_path / "out/results.json").read_text())["cases"]
    assert code == 3
    assert_nothing_is_blamed(output, case, words)


@pytest.mark.slow("scripts")
def test_a_search_on_such_a_script_finds_nothing(tmp_path):
    (tmp_path / "bad.txt").write_text("tqdm==4.66.2\n")
    sides = ("--good", "stock", "--bad", "bad.txt", "--check", "matches-pinned")
    assert on_a_script(tmp_path, NOISE, "bisect", "train.py", *sides)[0] == 3
    assert_nothing_is_found(tmp_path / "out", "differ in their inputs.")


@pytest.mark.slow("scripts")
def test_a_search_reaches_a_crash_at_the_scripts_end_and_no_trial_is_real(tmp_path):
    (tmp_path / "bad.txt").write_text("tqdm==4.66.2\n")
    (tmp_path / "good.txt").write_text("tqdm==4.66.1\n")
    (tmp_path / "pins.txt").write_text("tqdm\n")
    ending = "import tqdm\nassert tqdm.__version__ == '4.66.1'\n"
    options = ("-r", "pins.txt", "-p", "to_end=true", "-p", "timed_steps=0")
    words = ("bisect", "train.py", "--good", "good.txt", "--bad", "bad.txt", *options)
    code, output = on_a_script(tmp_path, "", *words, ending=ending)
    assert code == 0 and "after 10 trials: tqdm 4.66.1 → 4.66.2 makes train/cpu" in output
    trials = [json.loads(path.read_text()) for path in tmp_path.glob("out/trials/*/results.json")]
    assert {run["cases"][0]["parameters"]["to_end"] for run in trials} == {False}
