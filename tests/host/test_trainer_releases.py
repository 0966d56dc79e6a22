"""Real releases of transformers under the real `kit run`: their faults, and what they get right."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow("releases")

ROOT = Path(__file__).parents[2]
PINNED = "matches-pinned"
OLD_LOOP = "short-window", "samples-seen"
OWN = {"trainer-update", "accumulation", "logged-loss", "resume", "evaluation", "weight-decay"}


def run(out, *arguments):
    """The exit code, and each workload's checks by name."""
    command = [sys.executable, "-m", "kit", "run", *arguments, "--out", str(out)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (out / "results.json").exists(), done.stdout + done.stderr
    cases = json.loads((out / "results.json").read_text())["cases"]
    checks = {c["id"].split("-")[0]: {k["name"]: k for k in c["checks"]} for c in cases}
    assert all(found.keys() >= OWN for found in checks.values()), done.stdout + done.stderr
    return done.returncode, checks


def run_release(out, version):
    cases = "bert-trainer/cpu", "llama-trainer/cpu"
    code, checks = run(out, *cases, "--strict", "--with", f"transformers=={version}")
    assert code == 1
    return checks["bert"], checks["llama"]


def not_passed(checks):
    """Of those that apply. The comparison with the pins is asserted on its own."""
    return {n for n, c in checks.items() if c["status"] != "passed" and c["applicable"]} - {PINNED}


def evidence(check):
    return check["findings"][0]["evidence"]


def assert_four_times_too_far(check):
    assert evidence(check)["scale"] == pytest.approx(4, rel=1e-3)
    assert evidence(check)["summed_error"] <= 1


def assert_first_labels_are_counted(llama):
    found = evidence(llama["trainer-update"])
    assert 0.85 < found["scale"] < 0.97
    assert found["residual"] < 1e-4
    assert "see trainer-update" in llama["accumulation"]["detail"]


def assert_faults_of_the_old_loop(*workloads):
    for checks in workloads:
        found = evidence(checks["samples-seen"])
        assert (found["rows"], found["seen"]) == (20, 16)
        assert evidence(checks["short-window"])["batches_left_over"] == 2
        # These releases cannot read their own rng_state.pth under torch 2.6 or later.
        assert checks["resume"]["findings"][0]["exception"].startswith("UnpicklingError")


def test_4_45_2_averages_means_and_drops_rows(tmp_path):
    bert, llama = run_release(tmp_path, "4.45.2")
    assert not_passed(bert) == {"short-window", "samples-seen", "resume"}
    assert not_passed(llama) == {"accumulation", "evaluation", *OLD_LOOP, "resume"}
    assert evidence(llama["accumulation"])["averaged_error"] <= 1
    assert evidence(llama["accumulation"])["residual"] > 0.1
    assert_faults_of_the_old_loop(bert, llama)


def test_4_46_3_sums_a_classifier_s_losses_and_miscounts_labels(tmp_path):
    bert, llama = run_release(tmp_path, "4.46.3")
    assert not_passed(bert) == {"accumulation", "short-window", "samples-seen", "resume"}
    assert not_passed(llama) == {"trainer-update", "evaluation", *OLD_LOOP, "resume"}
    assert_four_times_too_far(bert["accumulation"])
    assert_first_labels_are_counted(llama)
    assert_faults_of_the_old_loop(bert, llama)


def test_4_57_6_trains_wrongly_only_by_miscounting_labels(tmp_path):
    bert, llama = run_release(tmp_path, "4.57.6")
    assert not_passed(bert) == set()
    assert not_passed(llama) == {"trainer-update", "evaluation"}
    assert llama[PINNED]["status"] == "failed"
    assert bert[PINNED]["status"] == "passed"
    assert "accumulation, which was wrong and is now right" in bert[PINNED]["detail"]
    assert_first_labels_are_counted(llama)


def test_5_27_1_trains_wrongly_only_by_summing_a_classifier_s_losses(tmp_path):
    bert, llama = run_release(tmp_path, "5.27.1")
    assert not_passed(bert) == {"accumulation"}
    assert not_passed(llama) == {"evaluation"}
    assert_four_times_too_far(bert["accumulation"])


def test_4_57_6_resumes_in_another_order_with_accelerate_1_12(tmp_path):
    overrides = "--with", "transformers==4.57.6", "--with", "accelerate==1.12.0"
    code, checks = run(tmp_path, "bert-trainer/cpu", *overrides)
    assert code == 1
    assert not_passed(checks["bert"]) == {"resume"}
    (finding,) = checks["bert"]["resume"]["findings"]
    assert finding["where"] == "order of rows"
    assert finding["evidence"]["differences_from_first_epoch"] == 0


def test_known_entries_hold_for_other_parameters(tmp_path):
    cases = "bert-trainer/cpu@xla-2.5", "llama-trainer/cpu@xla-2.5"
    code, checks = run(tmp_path, *cases, "-p", "seed=7", "-p", "steps=3", "-p", "batch_size=3")
    assert code == 0
    assert not_passed(checks["bert"]) == {"short-window", "samples-seen"}
    assert not_passed(checks["llama"]) == {"accumulation", "evaluation", *OLD_LOOP}


def test_two_ranks_show_only_known_faults(tmp_path):
    code, checks = run(tmp_path, "bert-trainer/cpu", "llama-trainer/cpu", "--ranks", "2")
    assert code == 0
    assert not_passed(checks["bert"]) == {"trainer-update", "accumulation", "evaluation"}
    assert evidence(checks["bert"]["trainer-update"])["scale"] == pytest.approx(2, rel=1e-3)
    assert not_passed(checks["llama"]) == {"evaluation"}


@pytest.mark.parametrize(("stage", "bf16"), [(2, False), (3, True)])
def test_deepspeed_is_in_force_and_right(tmp_path, stage, bf16):
    config = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": bf16}}
    given = json.dumps({"deepspeed": config})
    code, checks = run(tmp_path, "llama-trainer/cpu", "-p", f"training_args={given}")
    assert code == 0
    assert not_passed(checks["llama"]) == {"evaluation"}
    assert f"ZeRO stage {stage} is in force" in checks["llama"]["sharded"]["detail"]
