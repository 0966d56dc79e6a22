"""A sampled step's gradients: into and out of a block, and on to the optimizer."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import kit
from kit.private.torch import DisableTorchFunction
from tests.stack.script_support import Wrong, batch, check, plain_loss, train, wrong
from tests.stack.test_budget import CALLS, Deep, compared, sampled


def accumulating(model=Deep, backward=torch.Tensor.backward, before_step=lambda _: None, passes=2):
    def loop():
        made = model()
        optimizer = torch.optim.SGD(made.parameters(), 0.01)
        for _ in range(5):
            for made.number in range(passes):
                backward(plain_loss(made, *batch()) / passes)
            before_step(made)
            optimizer.step()
            optimizer.zero_grad()

    return loop


def each(change):
    return lambda model: [change(weight) for weight in model.parameters()]


def detail(outcome):
    return check(outcome, "gradients").detail


def places(outcome):
    return {finding.where for finding in check(outcome, "gradients").findings}


ADAPTERS = {  # each with whether it is right, in a step of so many passes
    "plain": (1, None, 1, 3, True),
    "scales and unscales": (1000, None, 1e-3, 1, True),
    "scales the loss": (2, None, 1, 1, False),
    "scales the gradients": (1, None, 1.001, 1, False),
    "loses a micro-batch": (1, lambda weight: setattr(weight, "grad", None), 1, 2, False),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_grad_is_the_sum_of_the_backward_passes(cpu, monkeypatch, name):
    scale, before, factor, passes, is_right = ADAPTERS[name]

    def backward(_device, loss):
        each(before or id)(model)
        (loss * scale).backward()
        each(lambda weight: weight.grad.mul_(factor))(model)

    model = Deep()
    monkeypatch.setattr(type(cpu), "backward", backward)
    loop = accumulating(lambda: model, lambda loss: cpu.backward(loss), passes=passes)
    outcome = sampled(loop, cpu)
    assert not wrong(outcome) if is_right else "layers.3.up.weight" in places(outcome)


def test_gradients_that_an_adapter_never_clears_fail(cpu, monkeypatch):
    def loop():
        optimizer = torch.optim.SGD((model := Deep()).parameters(), 0.01)
        for _ in range(5):
            plain_loss(model, *batch()).backward()
            cpu.step(optimizer)

    monkeypatch.setattr(type(cpu), "step", lambda _, optimizer: optimizer.step())
    assert "layers.3.up.weight" in places(sampled(loop, cpu))


OWN_CHANGES = {
    "scaled": lambda weight: weight.grad.div_(2),
    "through data": lambda weight: weight.grad.data.add_(torch.randn_like(weight), alpha=0.01),
    "replaced": lambda weight: setattr(weight, "grad", weight.grad.sign()),
}


@pytest.mark.parametrize("name", OWN_CHANGES)
def test_the_scripts_own_change_of_grad_is_not_judged_but_what_came_before_is(cpu, name):
    def unheard(model):
        with DisableTorchFunction():
            model.layers[3].up.weight.grad.mul_(1.01)
        each(OWN_CHANGES[name])(model)

    outcome = sampled(accumulating(before_step=each(OWN_CHANGES[name])), cpu)
    assert not wrong(outcome) and "the script's own changes" in detail(outcome)
    assert places(sampled(accumulating(before_step=unheard), cpu)) == {"layers.3.up.weight"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_loss_scaler_with_clipping_and_a_discarded_pass_passes(cpu, dtype):
    def loop():
        optimizer = torch.optim.SGD((model := Deep()).parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", 2.0**19)
        for _ in range(12):
            with torch.autocast("cpu", dtype):  # whose casts of the weights all passes share
                for number in range(3):
                    scaler.scale(plain_loss(model, *batch())).backward()
                    if not number:
                        optimizer.zero_grad(set_to_none=False)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    outcome = sampled(loop, cpu)
    assert check(outcome, "gradients") and "layers.7.up.weight" in compared(outcome)


@pytest.mark.parametrize(
    ("name", "options"),
    [("clip_grad_norm_", ()), ("clip_grad_norm_", ("inf",)), ("clip_grad_value_", ())],
)
def test_clipping_is_judged(cpu, monkeypatch, name, options):
    plain = getattr(nn.utils, name)
    loop = train(
        Deep, before_step=lambda m: getattr(nn.utils, name)(m.parameters(), 0.01, *options)
    )
    assert not wrong(right := sampled(loop, cpu)) and "Not judged" not in detail(right)
    monkeypatch.setattr(nn.utils, name, lambda given, most, *rest: plain(given, most * 1.01, *rest))
    assert "what clipping should leave" in detail(sampled(loop, cpu))


@pytest.mark.parametrize("fault", [1, 1.01])
def test_a_hook_that_changes_grad_is_replayed_in_a_block(cpu, fault):
    def hook(weight):
        weight.grad.div_(weight.grad.norm() + 1).mul_(fault if weight.itemsize == 4 else 1)

    def model():
        each(lambda weight: weight.register_post_accumulate_grad_hook(hook))(made := Deep())
        return made

    outcome = sampled(accumulating(model), cpu)
    assert "layers.7.up.weight" in places(outcome) if fault > 1 else not wrong(outcome)
    assert fault > 1 or "changes by hooks" in detail(outcome)


class Recurrent(nn.Module):
    def __init__(self, middle, hooks):
        super().__init__()
        self.cell, self.last, self.hooks = nn.LSTMCell(6, 16), nn.Linear(16, 3), hooks
        self.cell.register_forward_pre_hook(lambda _, x: (x[0], tuple(map(middle, x[1]))))
        self.rest = Deep()

    def forward(self, x):
        state = (torch.zeros(len(x), 16),) * 2
        for _ in range(4):
            state = self.cell(x, state)
            if self.hooks:
                state[1].register_hook(lambda gradient: gradient / 2)
        return self.last(state[0]) + self.rest(x)


def test_a_cell_in_a_loop_is_judged(cpu):
    outcome = sampled(train(lambda: Recurrent(torch.clone, False)), cpu)
    assert not wrong(outcome) and "cell.weight_hh" in compared(outcome)
    assert "cell: input 1.1" in places(sampled(train(lambda: Recurrent(Wrong.apply, False)), cpu))
    outcome = sampled(train(lambda: Recurrent(torch.clone, True)), cpu)
    assert not wrong(outcome) and "cell.weight_hh" in outcome.parity.shared


@pytest.mark.parametrize("fault", [False, True])
def test_a_call_with_no_gradient_may_move_the_buffers_between_two_others(cpu, fault):
    def loss(model, *rows):
        first = plain_loss(model, *rows)
        with torch.no_grad():
            model(batch()[0])
        return first + plain_loss(model, *batch())

    def drift(norm, *_):
        norm.running_mean.data.add_(0.01 * (fault and norm.running_mean.itemsize == 4))

    def model():
        (made := Deep()).layers[0].norm.register_forward_hook(drift)
        return made

    assert wrong(sampled(train(model, loss), cpu)) == ({"buffers": "failed"} if fault else {})


@pytest.mark.parametrize("name", CALLS)
def test_a_hook_that_a_block_puts_on_its_output_runs_once(cpu, name):
    def halve(_layer, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient / 2)

    def model(**options):
        for layer in (made := Deep(CALLS[name], **options)).layers:
            layer.register_forward_hook(halve)
        return made

    assert not wrong(outcome := sampled(train(model), cpu))
    if name == "reentrant":  # its output is the root of a pass, which no node feeds
        assert "layers.0.up.weight" in outcome.parity.shared
    else:
        assert "layers.7.up.weight" in places(
            sampled(train(lambda: model(middle=Wrong.apply)), cpu)
        )


def test_the_last_backward_pass_is_replayed_too_and_the_others_are_named(cpu):
    class Late(Deep):
        is_faulty = False

        def __init__(self):
            super().__init__()
            for layer in self.layers:
                layer.register_forward_hook(lambda m, _, y: Wrong.apply(y) if m.is_late else y)

        def forward(self, x):
            for layer in self.layers:
                layer.is_late = self.is_faulty and self.number == 2
            return super().forward(x)

    outcome = sampled(accumulating(Late, passes=3), cpu)
    assert not wrong(outcome) and "no block was replayed in: number 2." in detail(outcome)
    Late.is_faulty = True
    assert "layers.7.up.weight" in places(sampled(accumulating(Late, passes=3), cpu))


def test_another_librarys_optimizer_has_other_weights_compared_at_each_step(cpu):
    class Own(torch.optim.SGD):
        pass

    outcome = sampled(train(Deep, optimizer=lambda weights: Own(weights, 0.1)), cpu)
    updated = {error.where for error in outcome.parity.updates}
    assert not wrong(outcome) and {f"layers.{n}.up.weight" for n in (0, 6, 7)} <= updated
    assert "Not in the sample" in check(outcome, "updates").detail


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_gradient_of_a_blocks_input_fails(cpu, name):
    def model():
        for layer in (made := Deep(CALLS[name])).layers:
            layer.norm.register_forward_pre_hook(lambda _, inputs: Wrong.apply(*inputs))
        return made

    assert "layers.7: input 0" in places(sampled(train(model), cpu))


def test_a_penalty_on_all_weights_is_judged(cpu):
    def loss(model, *rows):
        return plain_loss(model, *rows) + 0.01 * sum(w.square().sum() for w in model.parameters())

    assert not wrong(outcome := sampled(train(Deep, loss), cpu)) and not outcome.parity.shared
    faulty = sampled(train(lambda: Deep(middle=Wrong.apply), loss), cpu)
    assert "layers.7.up.weight" in places(faulty)


def test_a_module_that_is_called_while_the_model_is_built_is_replayed(capsys):
    def model():
        first, second = (spectral_norm(nn.Linear(width, 16)) for width in (6, 16))
        return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(16, 3))

    with kit.watch(budget_gb=0.00002) as run:
        train(model, lambda model, *rows: plain_loss(model, *rows) + plain_loss(model, *batch()))()
    assert "KeyError" not in capsys.readouterr().err and run.checks["gradients"]
    run.assert_ok()
