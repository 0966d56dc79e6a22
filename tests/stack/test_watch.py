"""`with kit.watch():` around live loops: its verdict, and what it gives the user."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import kit
from kit.checks import table
from kit.errors import InputError
from tests.stack.test_device_contract import needs_standin
from tests.stack.watch_support import ROOT, Doubling, WrongTanh, make, train
from tests.standins.support import GAUDI, in_fresh_process


def test_a_trained_models_first_step_is_checked_beside_other_experiments():
    other, (model, optimizer) = make(), make()
    replaced = torch.optim.SGD(model.parameters(), lr=0.1)
    train(*other, 1)
    train(model, optimizer, 2)
    with kit.watch() as run:
        train(model, optimizer, 1)
    run.assert_ok()
    assert run.checks["gradients"] and run.checks["updates"] and not run.warnings, replaced
    assert run.checks["gradients"].where in dict(model.named_parameters())
    assert "Checked step 1 of test_watch.py" in repr(run)


def test_a_model_that_is_made_inside_gets_the_same_names():
    with kit.watch() as run:
        model = nn.Sequential(nn.Linear(4, 2))
        model(torch.ones(4))
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), 4)
    assert run and run.checks["operators"]
    assert run.checks["gradients"].where in dict(model.named_parameters())


def test_plain_tensors_a_copied_optimizer_and_a_later_step():
    weight = torch.randn(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with kit.watch() as plain:
        (torch.randn(5, 4) @ weight).pow(2).mean().backward()
        optimizer.step()
    pair = make()
    with kit.watch() as copied:
        train(*copy.deepcopy(pair), 1)
    with kit.watch(checked_steps=[3], operators=False) as later:
        train(*pair, 3)
    assert all(run and run.checks["updates"] for run in (plain, copied, later))
    assert "Checked step 3 " in repr(later)


def test_both_optimizers_of_a_gan_are_checked_in_one_step():
    maker, critic = nn.Linear(3, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, maker)]
    with kit.watch() as run:
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            (sign * critic(maker(torch.randn(5, 3)))).sigmoid().mean().backward()
            optimizer.step()
    assert run and not run.warnings and "Checked step 1 " in repr(run)


def test_a_wrapped_adapter_is_held_to_its_promise(cpu):
    (model, optimizer), adapter = make(), Doubling(cpu)
    with kit.watch(device=adapter, operators=False) as run:
        adapter.backward(model(torch.randn(5, 4)).pow(2).mean())
        adapter.step(optimizer)
    check = run.checks["gradients"]
    assert not check and not run and vars(adapter).keys() == {"_device"}
    with pytest.raises(AssertionError, match=rf"gradients.*measured 1, limit .*at {check.where}"):
        run.assert_ok()


def test_a_wrong_operator_gets_a_private_reproducer_until_it_is_saved(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-0f-the-user")
    monkeypatch.setattr("kit.watcher.operators.reproducing.shows_fault", lambda *_: "It is wrong.")
    model, optimizer = make()
    model.add_module("s3cr3t-0f-the-user", model._modules.pop("3"))
    with WrongTanh(), kit.watch(checked_steps=1, name="my model") as run:
        train(model, optimizer, 2)
    assert not run.checks["operators"] and "reproduce.py" in repr(run) and not os.listdir()
    text = (run.save("runs/mine") / "results.json").read_text()
    (case,) = json.loads(text)["cases"]
    assert (case["id"], case["status"]) == ("my-model/cpu@watch", "failed")
    assert Path("runs/mine", case["operators"]["wrong"][0]["reproducer"]).is_file()
    assert "s3cr3t" not in text + repr(run)
    assert torch.__version__.startswith(case["packages"]["torch"])
    Path("notes").write_text("mine")
    for taken in ("runs/mine", "notes", "."):
        with pytest.raises(InputError, match="not an empty folder"):
            run.save(taken)
    assert Path("notes").read_text() == "mine" and sorted(os.listdir()) == ["notes", "runs"]


@pytest.mark.parametrize(
    ("options", "steps", "said"),
    [
        ({}, 0, "took no optimizer step"),
        ({"checked_steps": 2}, 1, r"1 of 2 were checked.*kit.watch\(checked_steps=1\)"),
        ({"device": "cuda"}, 1, "on cuda, and its weights are on cpu"),
    ],
)
def test_too_little_is_no_pass(options, steps, said):
    with kit.watch(**options) as run:
        train(*make(), steps)
    with pytest.raises(AssertionError, match=said):
        run.assert_ok()


@pytest.mark.parametrize(
    "options", [{"checked_steps": 0}, {"allow": "gradeints"}, {"device": "cdua"}, {"device": 0}]
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(InputError):
        kit.watch(**options)


def test_nesting_and_asking_early_are_refused_and_harm_nothing():
    with kit.watch() as run:
        with pytest.raises(InputError, match="already watching"), kit.watch():
            pass
        with pytest.raises(InputError, match="has not ended"):
            run.assert_ok()
        train(*make(), 1)
    run.assert_ok()


def test_a_failure_that_nobody_asks_about_is_a_warning(capsys):
    with pytest.warns(UserWarning, match="Nobody looked") as heard, kit.watch():
        pass
    assert heard[0].filename == __file__ and "no optimizer step" in capsys.readouterr().err


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """The example, beside one plug-in that raises and one that does not import."""
    project = (ROOT / "examples/plugin-check/pyproject.toml").read_text()
    (entry,) = (line for line in project.splitlines() if line.startswith("loss-spikes"))
    entries = [entry.replace('"', ""), "raises = math:sqrt", "absent = no_such_module:check"]
    (record := tmp_path / "plugins-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: plugins\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("\n".join(["[kit.checks]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples/plugin-check")
    table.rows.cache_clear()
    yield
    table.rows.cache_clear()


def test_a_plugin_passes_fails_is_allowed_or_is_an_error(plugins, tmp_path, monkeypatch):
    def watched(scale, **options):
        pair = make()
        with kit.watch(checked_steps=1, operators=False, **options) as run:
            train(*pair, 1)
            train(*pair, 1, scale)
        return run

    run = watched(1)
    assert run.checks["loss-spikes"] and run.checks["gradients"]
    with pytest.raises(AssertionError, match=r"(?s)no_such_module.*The plug-in math:sqrt raised"):
        run.assert_ok()
    failed = watched(1e4).checks["loss-spikes"]
    assert (failed.label, failed.where) == ("failed", "loss at step 2")
    assert watched(1e4, allow="loss-spikes:step 2").checks["loss-spikes"].label == "allowed"
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text('[tool.kit]\nallow = ["loss-spikes", "of-a-notebook"]')
    assert watched(1e4).checks["loss-spikes"].label == "allowed"


def test_the_table_shows_what_was_judged_first_and_folds_the_rest():
    with kit.watch() as run:
        train(*make(), 1)
    shown, folded = run._repr_html_().split("<details>", 1)
    assert "gradients" in shown and "ranks-agree" in folded and "ranks-agree" not in shown
    assert "kit.watch(equivalences=True)" in folded


def test_importing_the_kit_loads_nothing():
    code = "import sys, kit; sys.exit(any(m.startswith(('kit.', 'torch')) for m in sys.modules))"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.e2e
def test_code_that_was_compiled_before_runs_its_own_graphs():
    (model, optimizer), graphs = make(), []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *inputs: [result * 1.01 for result in graph(*inputs)]

    for compiled in (
        torch.compile(model, backend=backend),
        torch.compile(lambda x: model(x), backend=backend),
    ):
        train(compiled, optimizer, 1)
        known = len(graphs)
        with kit.watch() as run:
            train(compiled, optimizer, 3)
        assert run.checks["outputs"].label == "failed" and len(graphs) == known
        assert run.checks["compiled"].label == "not judged"
    with kit.watch() as eager:
        train(model, optimizer, 4)
    assert eager and eager.checks["operators"]


@pytest.mark.xla
@pytest.mark.e2e
def test_the_device_is_found_from_the_weights(xla):
    model = nn.Linear(4, 2).to(xla.torch_device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with kit.watch() as run:
        for _ in range(10):
            model(torch.ones(5, 4).to(xla.torch_device)).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            xla.run_pending()
    run.assert_ok()
    assert run.checks["recompiles"] and "on xla-cpu" in repr(run)


def on_a_gaudi():
    import habana_frameworks.torch.core  # noqa: F401

    model, before = nn.Linear(4, 2).to("hpu"), dict(os.environ)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with kit.watch() as run:
        model(torch.ones(5, 4).to("hpu")).pow(2).mean().backward()
        optimizer.step()
        model.cpu()
    run.assert_ok()
    assert run.checks["placement"] and "on hpu" in repr(run) and dict(os.environ) == before


@pytest.mark.slow("gaudi")
def test_a_model_that_leaves_its_device_at_the_end_trained_there(tmp_path):
    needs_standin()
    in_fresh_process(on_a_gaudi, path=[GAUDI], STANDIN_FOLDER=tmp_path, PT_HPU_LAZY_MODE="0")


@pytest.mark.slow("ranks")
def test_under_torchrun_the_ranks_are_checked_together_or_it_says_why_not(tmp_path):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, *address, ROOT / "tests/scripts/watch_ranks.py"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=200)
    (case,) = json.loads((tmp_path / "run/results.json").read_text())["cases"]
    assert case["status"] == "passed"


def test_a_model_may_be_initialized_inside_the_block():
    with kit.watch(operators=False) as run:
        rows = torch.nn.Embedding(8, 4, padding_idx=0)
        with torch.no_grad():
            rows.weight[0].zero_().add_(1)
        optimizer = torch.optim.SGD(rows.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            rows(torch.arange(8)).square().mean().backward()
            optimizer.step()
    run.assert_ok()
