"""The shipped suites as a user runs them: real stacks, real kernels, real torch_xla."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.host.test_example_workflow import run_arguments

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def kit(out, *arguments):
    """The exit code, and the cases by id."""
    command = [BIN / "kit", *arguments, "--out", out]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr[-3000:])
    return done.returncode, {
        c["id"]: c for c in json.loads((out / "results.json").read_text())["cases"]
    }


def having(status, cases):
    """Each check with this status, as "case: check"."""
    return {
        f"{case['id']}: {check['name']}"
        for case in cases.values()
        for check in case["checks"]
        if check["status"] == status
    }


def check_of(case, name):
    return next(check for check in case["checks"] if check["name"] == name)


@pytest.mark.e2e
def test_smoke(tmp_path):
    code, cases = kit(tmp_path, "run")
    assert code == 0
    expected = {
        f"{model}/{place}": "passed"
        for model in ("bert", "resnet", "llama", "sd2")
        for place in ("cpu@stock", "xla-cpu@xla")
    }
    expected["resnet/xla-cpu@xla"] = "known"
    assert {name: case["status"] for name, case in cases.items()} == expected
    assert having("known", cases) == {f"resnet/xla-cpu@xla: {n}" for n in ("buffers", "operators")}

    index = (tmp_path / "index.html").read_text()
    for case in cases.values():
        assert case["report"] in index
        assert "data:image/png" in (tmp_path / case["report"]).read_text()
        assert case["timing"]["samples_per_second"] > 0
        assert {check_of(case, name)["status"] for name in ("padding", "reload")} == {"passed"}
        assert bool(case["timing"]["tokens_per_second"]) == ("llama" in case["id"])
        counted = check_of(case, "recompiles")["status"] == "passed"
        assert counted == ("xla" in case["id"]) == bool(case["timing"]["compile_seconds"])
        if "xla" not in case["id"]:
            counts = check_of(case, "operators")["evidence"]
            assert counts["compared"] >= 0.99 * counts["calls"]
    (wrong,) = cases["resnet/xla-cpu@xla"]["operators"]["wrong"]
    assert wrong["where"] == "aten.native_batch_norm (float32, running_var)"
    assert wrong["reproducer"] and (tmp_path / wrong["reproducer"]).read_text() in wrong["issue"]
    assert "tied again" in cases["llama/xla-cpu@xla"]["workarounds"][0]
    assert "upsample_nearest2d" in check_of(cases["sd2/xla-cpu@xla"], "fallbacks")["detail"]
    location = cases["resnet/xla-cpu@xla"]["location"]
    assert location["module"].endswith("normalization")
    assert (tmp_path / location["reproducer"]).is_file()
    classes = {
        test.get("classname") for test in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    }
    assert classes == set(expected)


@pytest.mark.e2e
def test_a_few_architectures_show_a_known_fault_with_a_script(tmp_path):
    code, cases = kit(tmp_path, "run", "architectures/cpu", "-p", "types=roberta,t5,vit")
    [case] = cases.values()
    assert code == 0 and having("known", cases) == {f"{case['id']}: cache"}
    assert {f["where"].partition(":")[0] for f in check_of(case, "cache")["findings"]} == {
        "roberta"
    }
    roberta, t5, vit = sorted(case["architectures"], key=lambda row: row["model_type"])
    assert [check_of(row, "cache")["status"] for row in (t5, vit)] == ["passed", "skipped"]
    assert "import kit" not in (tmp_path / roberta["reproducers"]["cache"]).read_text()


@pytest.mark.slow("architectures")
def test_most_architectures_are_built_and_no_red_cell_is_unexplained(tmp_path):
    code, cases = kit(tmp_path, "run", "architectures/cpu")
    [case] = cases.values()
    assert (code, case["warnings"]) == (0, [])
    rows = case["architectures"]
    causal = [row for row in rows if row["kind"] == "causal language model"]
    for some, share in [(rows, 0.75), (causal, 0.9)]:
        assert sum(not row["unbuilt"] for row in some) >= share * len(some)


@pytest.mark.e2e
def test_a_wrong_gradient_on_xla_is_known_and_has_a_script(tmp_path):
    code, cases = kit(tmp_path, "run", "opinfo/xla-cpu", "-p", "names=erfinv,nn.functional.elu")
    [case] = cases.values()
    assert code == 0 and having("known", cases) == {f"{case['id']}: backward"}
    erfinv, elu = sorted(case["architectures"], key=lambda row: row["model_type"])
    assert check_of(erfinv, "backward")["status"] == "passed"
    assert "import kit" not in (tmp_path / elu["reproducers"]["backward"]).read_text()


@pytest.mark.slow("architectures")
@pytest.mark.parametrize("variant", ["", "+bf16", "+fp16"])
def test_most_operators_are_compared_and_no_red_cell_is_unexplained(tmp_path, variant):
    code, cases = kit(tmp_path, "run", f"opinfo{variant}/cpu")
    [case] = cases.values()
    assert (code, case["warnings"]) == (0, [])
    supported = check_of(case, "runs")["evidence"]["comparisons"]
    assert supported > 500
    assert check_of(case, "forward")["evidence"]["not compared"] < 0.05 * supported


@pytest.mark.slow("releases")
def test_a_model_that_widens_its_picture_tokens_itself_has_the_right_loss(tmp_path):
    (pins := tmp_path / "pins.txt").write_text("transformers==4.44.2\n")
    _, cases = kit(tmp_path / "run", "run", "architectures/cpu", "-p", "types=llava", "-r", pins)
    [case] = cases.values()
    assert check_of(case, "loss")["status"] == "passed"


@pytest.mark.slow("releases")
@pytest.mark.parametrize(
    "name",
    [
        "future_tokens", "left_padding_classifier", "gpt2_attention_scale", "double_shift",
        "adapter_frozen_by_save", "smoothing_accumulation", "eval_loss_batch_size", "moe_resume",
    ],
)  # fmt: skip
def test_a_real_regression_is_red_on_its_bad_releases_and_green_on_the_good(name):
    command = [sys.executable, ROOT / "benchmarks/regressions.py", name]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip().endswith("| yes |")


@pytest.mark.slow("nightly")
@pytest.mark.parametrize("stack", ["xla", "xla-2.5"])
def test_nightly(tmp_path, stack):
    # The example workflow's own command. Of two --out, the last counts.
    plain = ["run", "--suite", "nightly", "--stack", stack, "--no-skips"]
    code, cases = kit(tmp_path, *(run_arguments() if stack == "xla" else plain))
    assert code == 0
    assert len(cases) == 10
    assert not any(case["warnings"] for case in cases.values())
    for name in ("accelerate", "bert-multi", "llama-fsdp", "sd2-spmd"):
        assert check_of(cases[f"{name}/xla-cpu@{stack}"], "clean-exit")["status"] == "passed"
    for name in ("bert", "llama", "llama-fsdp", "sd2"):
        assert cases[f"{name}/xla-cpu@{stack}"]["status"] == "passed"
    sharded = f"sd2-spmd/xla-cpu@{stack}"
    assert having("known", {sharded: cases[sharded]}) == {f"{sharded}: recompiles"}


@pytest.mark.slow("nightly")
def test_bf16_and_the_velocity_target(tmp_path):
    models = [f"{name}+bf16" for name in ("bert", "resnet", "llama", "sd2")]
    selection = [f"{model}/{device}" for model in models for device in ("cpu", "xla-cpu")]
    code, cases = kit(tmp_path, "run", *selection, "llama-fsdp+bf16/xla-cpu", "sd2+velocity/cpu")
    assert code == 0
    assert having("known", cases) == {"resnet+bf16/xla-cpu@xla: operators"}
    assert sum(name.endswith("operators") for name in having("passed", cases)) == 9


@pytest.mark.slow("nightly")
def test_fp16_on_xla_shows_only_its_known_faults(tmp_path):
    code, cases = kit(tmp_path, "run", "bert/xla-cpu", "-p", "precision=fp16")
    assert code == 0 and "bert/xla-cpu@xla: dropout" in having("known", cases)


@pytest.mark.slow("weights")
def test_real_weights(tmp_path):
    code, cases = kit(tmp_path, "run", "--suite", "small")
    assert code == 0
    assert having("known", cases) == {
        f"resnet+small/xla-cpu@xla: {name}"
        for name in ("outputs", "gradients", "buffers", "operators")
    }
    assert all(case["scope"]["weights"] != "random" for case in cases.values())
    assert {name for name in having("passed", cases) if name.endswith("accuracy")} == {
        "resnet+small/cpu@stock: accuracy",
        "resnet+small/xla-cpu@xla: accuracy",
    }


@pytest.mark.slow("releases")
def test_the_six_pins_go_red_on_what_torch_xla_has_removed(tmp_path):
    selection = "accelerate/xla-cpu@xla-2.5", "bert-trainer/xla-cpu@xla-2.5"
    code, cases = kit(tmp_path, "run", *selection, "--with", "torch_xla==2.9.0")
    assert code in (1, 3)
    for case in cases.values():
        assert case["status"] in ("failed", "error")
        assert case["packages"]["accelerate"] == "1.2.1"
        assert case["packages"]["torch"].startswith("2.9.")
        assert "has no attribute" in json.dumps(case["checks"])


@pytest.mark.slow("releases")
def test_the_newest_transformers_refuses_the_old_torch_xlas_torch(tmp_path):
    upgrades = "--upgrade", "transformers", "--upgrade", "accelerate"
    code, cases = kit(tmp_path, "run", "llama/xla-cpu@xla-2.5", *upgrades)
    [case] = cases.values()
    assert case["packages"]["torch-xla"] == "2.5.1"
    assert {"transformers", "accelerate"} <= {moved["name"] for moved in case["moved"]}
    assert code == 3 and "requires PyTorch >=" in case["reason"]


@pytest.mark.slow("releases")
def test_an_upgrade_of_ones_own_pins_leaves_training_as_it_was(tmp_path):
    (pins := tmp_path / "requirements.txt").write_text(
        "torch==2.9.0\ntorch_xla==2.9.0\ntransformers==4.57.6\n"
    )
    selection = "llama/xla-cpu", "-r", pins, "--upgrade", "transformers"
    code, cases = kit(tmp_path / "run", "run", *selection)
    [case] = cases.values()
    assert case["packages"]["torch-xla"] == "2.9.0"
    assert "transformers" in {moved["name"] for moved in case["moved"]}
    assert code == 0 and check_of(case, "matches-pinned")["status"] == "passed"


@pytest.mark.slow("selftest")
@pytest.mark.parametrize("device", ["cpu", "xla-cpu"])
def test_selftest(tmp_path, device):
    code, cases = kit(tmp_path, "selftest", "--device", device)
    assert code == 0
    assert len(having("passed", cases)) == 9


@pytest.mark.slow("models")
@pytest.mark.parametrize(
    ("workload", "model"),
    [
        ("llama", "openai-community/gpt2"),
        ("bert", "FacebookAI/roberta-base"),
        ("resnet", "google/vit-base-patch16-224"),
    ],
)
def test_other_architectures_with_their_real_weights(tmp_path, workload, model):
    code, cases = kit(tmp_path, "run", workload, "-p", f"model={model}", "-p", "layers=2")
    assert code == 0
    assert [case["status"] for case in cases.values()] == ["passed"] * 2
    summary = (tmp_path / "summary.md").read_text().replace("\\", "")
    assert model in summary and "cut to a depth of 2" in summary


@pytest.mark.slow("models")
def test_t5_and_whisper_on_the_cpu_and_on_xla(tmp_path):
    code, cases = kit(tmp_path, "run", "t5", "whisper")
    assert code == 0
    assert [check_of(case, "cache")["status"] for case in cases.values()] == ["passed"] * 4


@pytest.mark.slow("models")
def test_their_model_and_data_through_the_trainer_and_ray(tmp_path):
    rows = [f"review number {n} is here;{'good' if n % 3 else 'bad'}" for n in range(120)]
    (tmp_path / "my rows.csv").write_text("\n".join(["Text;Label", *rows]), encoding="utf-16")
    own = ["model=google/bert_uncased_L-2_H-128_A-2", "layers=1", f"data={tmp_path}/my rows.csv"]
    settings = [word for text in [*own, 'lora={"r": 4}'] for word in ("-p", text)]
    code, cases = kit(tmp_path / "run", "run", "bert-ray/cpu", "bert-trainer/cpu", *settings)
    assert code == 0
    assert [case["status"] for case in cases.values()] == ["passed", "known"]
    assert all("cut to a depth of 1" in case["scope"]["caveats"][0] for case in cases.values())
