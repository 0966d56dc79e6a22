"""`kit run SCRIPT.py` on real scripts and real libraries."""

import json
import re
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.host.isolating import contents, system
from tests.host.runner.project import write_notebook

pytestmark = pytest.mark.slow("scripts")

STEP_CHECKS = {"outputs", "gradients", "updates", "operators", "placement", "finite"}
STEP_CHECKS |= {"trained", "loop", "objective"}
SAME_WEIGHTS = """
import torch
torch.testing.assert_close(torch.load("final.pt"), torch.load("watched.pt"), rtol=0, atol=0)
"""
FAULT = """
import torch
from torch import nn

class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, g: g * (1.01 if g.device.type == "xla" else 1))

class Kernel(nn.Module):
    def forward(self, x):
        return Wrong.apply(x)

def make_model():
    return nn.Sequential(nn.Linear(6, 8), Kernel(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
"""
STEPS = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SWALLOWED = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
try:
    for row in [{"label": 1}] * 5 + [{}]:
        (model(torch.randn(4, 2)) - row["label"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
except Exception as error:
    print(error)
"""
SAVING = """
import os, torch
from huggingface_hub import create_repo, upload_folder
rank = os.environ.get("RANK", "0")
os.makedirs(f"run{rank}")
print(create_repo("mine", exist_ok=True).repo_id)
model = torch.nn.Linear(2, 1)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 21):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
    if step % 3 == 0 and rank == "0":
        torch.save(model.state_dict(), "best.pt")
        assert torch.load("best.pt").keys() == model.state_dict().keys()
        upload_folder(repo_id="me/mine", folder_path=".", run_as_future=True).result()
"""


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "scripts", tmp_path / "code")
    monkeypatch.chdir(tmp_path)


def kit(*words, prefix=()):
    command = [*prefix, sys.executable, "-m", "kit", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


def run(line, out="run", prefix=()):
    if "--resume" not in line:
        shutil.rmtree(out, ignore_errors=True)
    code = kit("run", "--out", out, *line.split(), prefix=prefix).returncode
    (case,) = json.loads(Path(out, "results.json").read_text())["cases"]
    return code, case


def named(case, status):
    return {check["name"] for check in case["checks"] if check["status"] == status}


def detail(case, name):
    return next(check["detail"] for check in case["checks"] if check["name"] == name)


@pytest.mark.e2e
def test_a_script_is_checked_and_stopped_before_it_saves_or_uploads():
    line = "code/plain_loop.py -p checked_steps=[1,2,3]"  # or so short an epoch would be finished
    code, case = run(f"{line} -- --workers fork --hub_token hunter2hunter2")
    assert (code, case["id"]) == (0, "plain_loop/cpu@stock")
    assert named(case, "passed") == STEP_CHECKS | {"dropout", "data"}
    assert case["observed"]["checked steps"] == "1, 2, 3"
    assert len(case["timing"]["step_seconds"]) == 7
    assert not Path("final.pt").exists() and not Path("uploaded").exists()
    assert "trackers were set offline" in Path("run", case["report"]).read_text()
    assert not [p for p in Path("run").rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_a_crash_while_the_kit_waits_for_a_second_epoch_is_a_warning():
    Path("code/plain_loop.py").write_text(Path("code/plain_loop.py").read_text() + "1 / 0\n")
    code, case = run("code/plain_loop.py")
    assert code == 0
    assert "After the checked and timed steps" in Path("run", case["report"]).read_text()


def test_only_the_terminal_gets_the_row_that_labels_found():
    done = kit("run", "code/pad_as_end.py", "--out", "run", "-p", "equivalences=false")
    assert done.returncode == 1 and "at end-token" in done.stdout
    assert "⟦private" in done.stdout and "⟧ </s>" in done.stdout
    kept = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert kept and not [content for content in kept if re.search(rb"private\d", content)]


@pytest.mark.parametrize(
    ("line", "added", "also"),
    [
        ("plain_loop.py --workers spawn", "", {"dropout"}),
        ("trainer_lora.py", "", {"dropout", "accumulation", "labels"}),
        ("diffusion.py", "", {"dropout"}),
        ("lightning_module.py", "--with lightning", {"dropout", "buffers"}),
        ("trl_dpo.py", "--with trl", set()),
        ("trl_dpo.py --lora", "--with trl", set()),
    ],
)
def test_a_watched_run_passes_and_reaches_an_unwatched_runs_weights(line, added, also, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script, *arguments = f"code/{line}".split()
    code, case = run(f"{script} {added} -p to_end=true -- {' '.join(arguments)}")
    assert code == 0 and named(case, "passed") >= STEP_CHECKS | also
    Path("final.pt").rename("watched.pt")
    python = kit("build", "stock", *added.split()).stdout.strip()
    subprocess.run([python, script, *arguments], check=True)
    subprocess.run([python, "-c", SAME_WEIGHTS], check=True)


@pytest.mark.parametrize(
    "line",
    [
        "trainer_bert.py -- --accumulate 4 --workaround --evaluate --checkpointing",
        "trainer_bert.py -- --bf16",
        "trainer_seq2seq.py",
        "accelerate_loop.py",
        "accelerate_loop.py -- --mixed-precision bf16",
        "trl_sft.py --with trl",
    ],
)
def test_a_script_with_fused_dropout_passes_and_says_what_changed(line):
    code, case = run(f"code/{line}")
    assert code == 0 and named(case, "passed") >= STEP_CHECKS
    assert "Fused attention" in case["scope"]["caveats"][0]
    assert "trl" not in line or named(case, "passed") >= {"causal", "padding", "cache", "packing"}


def test_the_trainers_fourfold_update_is_red_and_points_to_its_workaround():
    code, case = run("code/trainer_bert.py -- --accumulate 4")
    assert (code, named(case, "failed"), case["known"]) == (1, {"accumulation"}, [])
    assert "trainer-sums-classifier-losses" in case["warnings"][0]
    assert "accepts_loss_kwargs = False" in case["warnings"][0]
    code, case = run("code/trainer_bert.py --with transformers==4.57.6 -- --accumulate 4", "old")
    assert code == 0 and named(case, "passed") >= {"accumulation", "matches-pinned"}
    assert "was wrong and is now right" in detail(case, "matches-pinned")
    assert kit("compare", "old", "run", "--no-measure", "--out", "compared").returncode == 1


def test_an_upgrade_that_changes_nothing_matches_though_no_weight_is_seeded():
    source = Path("code/trainer_bert.py").read_text()
    Path("unseeded.py").write_text(source.replace("set_seed(0)", "torch.seed()"))
    Path("pins.txt").write_text("transformers==4.57.6\naccelerate\n")
    code, case = run("unseeded.py -r pins.txt --with transformers==5.27.1")
    assert code == 0 and "matches-pinned" in named(case, "passed")


def test_a_search_finds_the_release_that_changed_a_scripts_step():
    Path("train.py").write_text(
        STEPS.replace("randn(4, 2)", "randn(4, 2) * (1 + (tqdm.__version__ >= '4.66.4'))").replace(
            "import torch", "import sys, torch, tqdm\nassert sys.argv[1:] == ['--flag']"
        )
    )
    for name, version in (("old.txt", "4.66.2"), ("new.txt", "4.66.5")):
        Path(name).write_text(f"tqdm=={version}\n")
    Path("pins.txt").write_text("tqdm\n")
    line = "bisect train.py -r pins.txt --good old.txt --bad new.txt --out search -- --flag"
    assert kit(*line.split()).returncode == 0
    (culprit,) = json.loads(Path("search/bisect.json").read_text())["culprits"]
    assert (culprit["package"], culprit["good"], culprit["bad"]) == ("tqdm", "4.66.3", "4.66.4")


def test_a_script_that_ends_with_its_checked_steps_runs_again_for_its_operators():
    Path("train.py").write_text(STEPS.replace("range(5)", "range(3)"))
    code, case = run("train.py")
    assert code == 0 and "calls of step 3 were compared" in detail(case, "operators")


def test_a_script_with_a_compiled_optimizer_step_has_all_its_operators_judged():
    compiled = "torch.compile(lambda: optimizer.step(), backend='eager')()"
    Path("train.py").write_text(STEPS.replace("optimizer.step()", compiled))
    code, case = run("train.py")
    assert code == 0 and "calls of steps 1 to 2 were compared" in detail(case, "operators")
    assert "aten.addmm" in Path("run", case["report"]).read_text()


def test_on_xla_an_honest_script_passes_every_check():
    code, case = run(
        "code/trainer_bert.py --device xla-cpu -p operators=true -- --optim adamw_torch"
    )
    assert code == 0 and named(case, "passed") >= STEP_CHECKS | {
        "buffers", "dropout", "accumulation", "recompiles", "fallbacks", "padding", "attention",
        "checkpointing", "loss", "reload",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "cause"), [("", "is on cpu, not on xla"), ("--device xla --untie", "one tensor")]
)
def test_on_xla_a_script_on_the_cpu_or_untied_fails_placement(arguments, cause):
    code, case = run(f"code/plain_loop.py --device xla-cpu -- {arguments}")
    assert (code, named(case, "failed")) == (1, {"placement"})
    assert cause in detail(case, "placement")


def test_on_xla_a_wrong_kernel_is_traced_to_its_module():
    Path("code/plain_model.py").write_text(FAULT)
    code, case = run("code/plain_loop.py --device xla-cpu -- --device xla")
    assert (code, named(case, "failed")) == (1, {"gradients"})
    assert (case["location"]["module"], case["location"]["direction"]) == ("1", "backward")
    assert "in fusion or above the operators" in case["operators"]["conclusion"]
    python = kit("build", "xla").stdout.strip()
    reproducer = Path("run", case["location"]["reproducer"]).absolute()
    shown = subprocess.run([python, reproducer], env={})
    assert shown.returncode == 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("print('nothing')", "took no optimizer step"),
        (
            "import torch\nwhile True: torch.ones(1, requires_grad=True).sum().backward()",
            "in place",
        ),
        ("import skimage", "--with scikit-image"),
        ("import sys; sys.exit(4)", "exited with 4"),
        ("import os; os._exit(0)", "exited"),
        ("import time; time.sleep(999)", "timed out"),
        (STEPS.replace("0.1", "0"), "learning rate of zero"),
        (STEPS.replace("range(5)", "range(2)"), "2 of 3 were checked"),
        (SWALLOWED, "KeyError at train.py, line 7: 'label'. It caught that"),
        (SWALLOWED.partition("except")[0] + "finally:\n    raise SystemExit", "It caught that"),
        (STEPS.replace("range(5)", "map(torch.empty, [1, 2**60])"), "kit needs memory of its own"),
        (STEPS + "1 / 0", "ZeroDivisionError at train.py, line 9"),
    ],
)
def test_a_script_that_gives_no_whole_evidence_is_an_error(source, reason):
    Path("train.py").write_text(source)
    code, case = run("train.py --timeout 30")
    assert (code, case["status"]) == (3, "error") and reason in case["reason"]
    if "Zero" in reason:
        log = Path("run", case["log"]).read_text()
        assert 'train.py", line 9, in <module>' in log and "launch/command" not in log


def test_a_notebook_that_knows_nothing_of_the_kit_is_watched():
    installs = "%matplotlib inline\n!pip install nothing \\\n  at-all\n%conda install nothing"
    cells = installs, "%%bash\npip install nothing-at-all", STEPS.replace("0.1", "rate")
    write_notebook(Path("mine.ipynb"), *cells, parameters="rate = 0.1")
    code, case = run("mine.ipynb --watch -p rate=0.25")
    assert code == 0 and named(case, "passed") == STEP_CHECKS
    assert "0.25" in case["observed"]["optimizer"] and "--with" in case["warnings"][0]


def test_resume_runs_a_script_again_only_when_something_that_it_read_has_changed():
    def seconds():
        return run("code/plain_loop.py --resume -- --settings rate.txt")[1]["seconds"]

    Path("rate.txt").write_text("0.01")
    taken = [seconds()]
    for changed in ("code/diffusion.py", "rate.txt", "code/plain_model.py", "code/plain_loop.py"):
        Path(changed).write_text(Path(changed).read_text() + "\n")
        taken.append(seconds())
    assert taken[0] == taken[1] and len(set(taken)) == 4


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("guard", "", marks=pytest.mark.e2e),
        ("user namespace", "-p checked_steps=[4] -p timed_steps=0"),  # which starts it twice
        ("overlay", "--ranks 2"),
        ("guard", "--ranks 2"),
    ],
)
def test_a_check_changes_no_file_and_pushes_nothing(kind, options, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    Path("train.py").write_text(SAVING)
    Path("best.pt").write_text("the user's")
    before = contents(Path())
    code, case = run(f"train.py {options}", prefix=system(kind))
    assert code == 0 and named(case, "passed") >= STEP_CHECKS
    assert contents(Path(), but=["run"]) == before
    held = case["observed"]["writes held back"]
    assert "run0" in held and "a push to the Hub's mine" in held
    if kind == "guard":
        assert any("before it could write" in w and "best.pt" in w for w in case["warnings"])
    else:
        assert "best.pt" in held


@pytest.mark.parametrize(
    ("options", "starts"),
    [("--in-place", 2), ("-p to_end=true", 1), ("--in-place -p to_end=true", 1)],
)
def test_every_start_is_real_in_place_and_one_with_to_end(options, starts):
    noting = "import tempfile\nprint(tempfile.mkdtemp(), file=open('starts', 'a'), flush=True)\n"
    Path("train.py").write_text(noting + STEPS)
    # With no step after the checked one, it starts again for its operators.
    code, _ = run(f"train.py -p checked_steps=[5] {options}")
    folders = Path("starts").read_text().split()
    assert code == 0 and [Path(folder).exists() for folder in folders] == [True, False][:starts]
    Path(folders[0]).rmdir()  # which only a stop clears


@pytest.mark.slow("ranks")
def test_functions_that_communicate_are_named_and_the_others_judged():
    code, case = run("code/communicating_functions.py --ranks 2")
    assert code == 0 and detail(case, "derivative").count("communicates between ranks") == 2
    code, case = run("code/communicating_functions.py --ranks 2 -- --wrong")
    assert named(case, "failed") == {"derivative"} and "Triple" in detail(case, "derivative")


@pytest.mark.parametrize("last_step", [2, 6])
def test_a_rank_whose_script_ends_early_is_named_at_once(last_step):
    leaving = f"    if rank == '1' and step == {last_step}:\n        break\n"
    Path("train.py").write_text(SAVING.replace("step % 3 == 0", "False") + leaving)
    code, case = run("train.py --ranks 2 --timeout 120")
    assert code == 3 and "The script ended on rank 1" in case["reason"]


def test_resume_notices_the_files_that_a_script_opens_by_itself():
    reading = (
        "import os, json\njson.load(open(os.path.join('conf', 'a' + '.json')))\nos.listdir('rows')"
    )
    Path("train.py").write_text(reading + STEPS + "open('metrics.csv', 'w')")
    for folder in ("conf", "rows"):
        Path(folder).mkdir()
    Path("conf/a.json").write_text("1")
    taken = [run("train.py --resume")[1]["seconds"]]
    for changed in ("notes.txt", "conf/a.json", "rows/new.csv", "weights.safetensors"):
        Path(changed).write_text("2")
        taken.append(run("train.py --resume")[1]["seconds"])
    assert taken[0] == taken[1] and len(set(taken)) == 4


def test_a_tracker_stays_offline_though_the_script_names_its_server(monkeypatch):
    tracking = """
import mlflow, wandb
assert wandb.init(mode="online").offline
mlflow.set_tracking_uri(address)
mlflow.log_metric("loss", 1)
mlflow.MlflowClient(address).create_experiment("mine")
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("WANDB_BASE_URL", address)
        Path("train.py").write_text(f"address = {address!r}{tracking}{STEPS}")
        assert run("train.py --with wandb --with mlflow --timeout 200")[0] == 0
        assert not select.select([server], [], [], 0)[0]


def test_inline_metadata_chooses_the_environment():
    Path("train.py").write_text('# /// script\n# dependencies = ["tqdm==4.66.5"]\n# ///\n' + STEPS)
    code, case = run("train.py")
    assert (code, case["packages"]["tqdm"]) == (0, "4.66.5")
    assert "transformers" not in case["packages"]
