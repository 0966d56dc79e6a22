"""Over its budget, a step is replayed block by block, and the verdict says what it covered."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import kit
from kit import checks
from kit.errors import AbsentError, InputError
from kit.replay import budget
from kit.results import Status
from tests.stack.script_support import Wrong, batch, check, plain_loss, train, watch, wrong

SMALL = {"budget_gb": 0.001, "budget_seconds": 60}


class Layer(nn.Module):
    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.drop, self.middle = nn.Dropout(0.1), middle

    def forward(self, x):
        self.hidden = self.up(self.norm(x))
        return x + self.down(self.drop(self.middle(self.hidden).relu()))


class Deep(nn.Module):
    def __init__(self, call=lambda layer, x: layer(x), **options):
        super().__init__()
        self.first, self.last, self.call = nn.Linear(6, 32), nn.Linear(32, 3), call
        self.layers = nn.ModuleList(Layer(**options) for _ in range(8))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = self.call(layer, x)
        return self.last(x)


def sampled(loop, cpu, **plan):
    outcome = watch(loop, cpu, **SMALL | plan)
    assert outcome.scope.covers.endswith("sampled")
    return outcome


def compared(outcome):
    return {error.where for error in outcome.parity.gradients}


def test_the_first_and_last_of_equal_blocks_are_replayed_and_every_update(cpu):
    outcome = sampled(train(Deep), cpu, operators=True)
    assert not wrong(outcome) and check(outcome, "dropout") and check(outcome, "buffers")
    assert outcome.observed["replayed blocks"] == "first, layers.0, last, layers.7"
    assert len({error.where for error in outcome.parity.updates}) == 4 + 8 * 6
    assert "Sampled: 4 blocks with 26% of the trained weights" in " ".join(outcome.scope.caveats)
    assert outcome.survey.passed_over


def test_a_small_job_is_compared_whole(cpu):
    outcome = watch(train(Deep), cpu, budget_seconds=60)
    assert len(compared(outcome)) == 4 + 8 * 6 and "sampled" not in outcome.scope.covers


def test_sampling_leaves_the_weights_as_they_would_be(cpu):
    torch.manual_seed(0)
    plain = train(Deep)()
    torch.manual_seed(0)
    with kit.watch(budget_gb=0.001) as run:
        watched = train(Deep)()
    run.assert_ok()
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


CALLS = {
    "plain": lambda layer, x: layer(x),
    "twice": lambda layer, x: layer(layer(x)),
    "changed in place": lambda layer, x: layer(x).mul_(0.9),
    "checkpointed": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_gradient_inside_a_block_fails_and_a_right_one_passes(cpu, name):
    assert not wrong(right := sampled(train(lambda: Deep(CALLS[name])), cpu))
    assert "layers.7.up.weight" in compared(right)
    outcome = sampled(train(lambda: Deep(CALLS[name], middle=Wrong.apply)), cpu)
    places = {finding.where for finding in check(outcome, "gradients").findings}
    assert "layers.7.up.weight" in places and "layers.7.down.weight" not in places


def test_what_lies_behind_a_side_door_of_its_block_is_left_out(cpu):
    def loss(model, *rows):
        return plain_loss(model, *rows) + model.layers[0].hidden.square().mean()

    assert not wrong(outcome := sampled(train(Deep, loss), cpu))
    assert {"layers.0.up.weight", "layers.0: input 0"} <= outcome.parity.shared - compared(outcome)
    assert "layers.0.down.bias" in compared(outcome)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor])
def test_a_wrong_update_fails_on_a_part_of_the_weights(cpu, kind):
    def wide():
        return nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 200), nn.Linear(200, 3))

    def spoil(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][2]
        if optimizer is made[-1]:
            weight.data.mul_(1.001)

    made = []
    loop = train(wide, optimizer=lambda weights: made.append(kind(weights, lr=1e-2)) or made[-1])
    assert not wrong(sampled(loop, cpu))
    with register_optimizer_step_post_hook(spoil):
        assert check(sampled(loop, cpu), "updates").where == "1.weight"


def test_many_micro_batches_outgrow_the_budget_and_are_dropped(cpu):
    def loop():
        model = nn.Sequential(nn.Linear(4096, 2), nn.Tanh(), nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            for _ in range(40):
                (model(torch.randn(16, 4096)).square().mean() / 40).backward()
            optimizer.step()
            optimizer.zero_grad()

    outcome = sampled(loop, cpu, budget_gb=0.01)
    assert not wrong(outcome) and outcome.observed["micro-batches a step"] == "40"


def test_the_loops_logic_is_still_judged(cpu):
    def headless():
        model = Deep()
        optimizer = torch.optim.AdamW(model.parameters())
        model.last = nn.Linear(32, 3)
        for _ in range(5):
            model.zero_grad()
            plain_loss(model, *batch()).backward()
            optimizer.step()

    assert wrong(sampled(headless, cpu)) == {"trained": "failed"}


def test_what_no_module_fits_is_refused_with_the_estimate(cpu):
    outcome = watch(train(Deep), cpu, budget_gb=1e-7, budget_seconds=60)
    assert check(outcome, "gradients").status is Status.ERROR
    assert "The kit would need at least" in check(outcome, "gradients").detail


@pytest.mark.parametrize("divisor", [4, 1])
def test_a_language_model_has_its_accumulation_and_equivalences_judged(cpu, divisor):
    from accelerate import Accelerator
    from transformers import LlamaConfig, LlamaForCausalLM

    def loop():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=6, **sizes))
        optimizer = torch.optim.AdamW(model.parameters())
        accelerator = Accelerator(gradient_accumulation_steps=4, cpu=True)
        for _ in range(4):
            for tokens in torch.randint(50, (4, 2, 12)):
                accelerator.backward(model(tokens, labels=tokens).loss / divisor)
            optimizer.step()
            optimizer.zero_grad()

    outcome = sampled(loop, cpu, budget_gb=0.002, equivalences=divisor == 1)
    assert wrong(outcome) == ({"accumulation": "failed"} if divisor == 4 else {})
    assert divisor == 4 or all(check(outcome, name) for name in ("causal", "cache", "reload"))


def test_a_block_that_stays_in_float32_under_autocast_passes(cpu):
    class Wide(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    def model():
        deep = Deep()
        deep.last = Wide(32, 3)
        return deep

    def loss(model, *rows):
        with torch.autocast("cpu", torch.bfloat16):
            return plain_loss(model, *rows)

    assert not wrong(outcome := sampled(train(model, loss), cpu))
    assert "last.weight" in compared(outcome)


def test_a_job_with_no_blocks_is_replayed_whole_over_the_default_budget(cpu, monkeypatch):
    def loop():
        weight = torch.randn(6, 3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            plain_loss(lambda rows: rows @ weight, *batch()).backward()
            optimizer.step()

    monkeypatch.setattr(budget, "GB", 1)
    outcome = watch(loop, cpu, budget_seconds=60)
    assert check(outcome, "gradients") and "replayed whole" in " ".join(outcome.scope.caveats)


class Given(Deep):
    """Its first layer is given a weight, and its head norms rows that are centred already."""

    def __init__(self):
        super().__init__()
        self.shift, self.first = nn.Parameter(torch.randn(6)), nn.Bilinear(6, 6, 32)
        self.shifts = nn.Parameter(torch.randn(len(batch()[0]), 6))
        self.centre, self.last = nn.BatchNorm1d(32), nn.Sequential(nn.BatchNorm1d(32), self.last)

    def forward(self, x):
        return self.last(self.centre(self.layers[0](self.first(x + self.shift, self.shifts))))


def test_what_is_zero_but_for_the_rounding_of_a_blocks_inputs_passes(cpu):
    outcome = sampled(train(Given), cpu)
    assert not wrong(outcome) and {"first.weight", "last.1.weight"} <= compared(outcome)


def test_an_optimizer_that_looks_at_all_weights_is_judged_by_its_operators(cpu):
    class Normed(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
            super().step()

    outcome = sampled(train(Deep, optimizer=lambda weights: Normed(weights, 1.0)), cpu)
    assert not wrong(outcome) and check(outcome, "updates")


@pytest.mark.xla
@pytest.mark.e2e
def test_a_language_model_is_sampled_on_a_device_that_is_not_the_host(xla):
    from transformers import LlamaConfig, LlamaForCausalLM

    def loop():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=3, **sizes))
        optimizer = torch.optim.SGD(model.to(xla.torch_device).parameters(), 0.1)
        for tokens in torch.randint(50, (4, 2, 12)):
            tokens = tokens.to(xla.torch_device)
            model(tokens, labels=tokens).loss.backward()
            xla.step(optimizer)
            optimizer.zero_grad()

    outcome = sampled(loop, xla, budget_gb=0.0015, equivalences=True, operators=True)
    assert not wrong(outcome) and check(outcome, "causal") and check(outcome, "operators")
    assert any(name.startswith("model.layers.2") for name in compared(outcome))


class Steep(torch.autograd.Function):
    """A device's fault: 3% too much gradient, in the watched step alone."""

    is_on = False
    forward = staticmethod(lambda _, inputs: inputs.clone())
    backward = staticmethod(lambda _, gradient: gradient * (1.03 if Steep.is_on else 1))


def test_three_percent_shows_in_a_bf16_gradients_slope(cpu):
    def loss(model, inputs, labels):
        Steep.is_on = True
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(Steep.apply(model(inputs).float()), labels)

    def model():
        return nn.Sequential(nn.Linear(6, 64), nn.GELU(), nn.Linear(64, 3))

    loop = train(model, loss, before_step=lambda _: setattr(Steep, "is_on", False))
    assert "too large along the true gradient" in check(watch(loop, cpu), "gradients").detail


@pytest.mark.parametrize("precision", ["float32", "bf16", "fp16"])
def test_a_recipe_with_no_room_for_references_is_sampled_whole(cpu, monkeypatch, precision):
    def train_step(model, rows, optimizer, device):
        with device.autocast(precision):
            loss = plain_loss(model, *rows)
        device.backward(loss)
        device.step(optimizer)
        return loss

    def no_room():
        raise AbsentError("No room.", applies=True)

    def experiment(make_model):
        recipe = checks.Recipe(
            make_model, lambda m: torch.optim.AdamW(m.parameters()), train_step, precision
        )
        rows, cut = [batch() for _ in range(12)], replace(recipe, make_model=no_room)
        return checks.Experiment(recipe, cpu, rows, rows[:1], parity_recipe=cut)

    monkeypatch.setattr(budget, "GB", budget.GB * SMALL["budget_gb"] / 2)
    right = experiment(Deep)
    assert all(checks.run(right, "replay")) and "layers.7" in right.blocks
    assert checks.reload(right).detail == "No room."
    assert "too large to run there" in checks.checkpoint(right).detail
    assert checks.plot_loss(right) and checks.plot_errors(right)
    if precision == "float32":
        faulty = experiment(lambda: Deep(middle=Wrong.apply))
        assert "layers.7.up.weight" in {f.where for f in checks.gradients(faulty).findings}
        assert "Each block" in repr(checks.explain(faulty))


@pytest.mark.parametrize("value", [0, -1, "2GB", True])
def test_a_budget_must_be_a_number(value):
    with pytest.raises(InputError, match="above zero"):
        kit.watch(budget_gb=value)
