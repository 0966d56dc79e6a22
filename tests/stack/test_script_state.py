"""Models that read more than their weights and inputs: each passes, and a fault in it is found."""

import collections
import copy
import math
import threading

import numpy as np
import pytest
import torch
from torch import nn

from tests.stack.script_support import Wrong, plain_loss, train, watch, wrong

MASK = torch.ones(16)
NOISE = np.random.default_rng(0)


class Around(nn.Module):
    """Calls `middle` between two layers."""

    calls = 0
    is_faulty = False

    def __init__(self, middle=lambda _model, hidden: hidden, **attributes):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(6, 16), nn.Linear(16, 3), middle
        vars(self).update(attributes)

    def forward(self, inputs):
        hidden = self.first(inputs)
        hidden = Wrong.apply(hidden) if self.is_faulty else hidden
        return self.last(self.middle(self, hidden).tanh())


def loop_of(model, **changes):
    return train(lambda: model, **changes)


def a_global_tensor():
    def draw(_model):
        global MASK
        MASK = torch.rand(16)

    return loop_of(Around(lambda _, hidden: hidden * MASK), after_step=draw)


def a_global_generator():
    return loop_of(Around(lambda _, h: h + torch.from_numpy(NOISE.normal(size=16)).to(h.dtype)))


def a_closure_and_a_class():
    scales, shift = [1.0], torch.zeros(16)

    def middle(_model, hidden):
        Around.calls += 1
        return hidden * scales[0] + shift + math.sin(Around.calls)

    def change(_model):
        scales[0] *= 0.9
        shift.add_(0.1)

    return loop_of(Around(middle), after_step=change)


def a_result_that_a_hook_adds():
    model, kept = Around(), {}
    model.steer = nn.Linear(6, 16)
    model.first.register_forward_hook(lambda _module, _inputs, output: output + kept["vector"])

    def loss(model, inputs, labels):
        kept["vector"] = model.steer(inputs)
        return plain_loss(model, inputs, labels)

    return loop_of(model, loss=loss)


def a_bank_of_earlier_rows():
    def middle(model, hidden):
        model.bank.append(hidden.detach().mean(0))
        return hidden + sum(model.bank)

    return loop_of(Around(middle, bank=collections.deque(maxlen=4)))


def parts_that_have_no_copy():
    def middle(model, hidden):
        with model.lock:
            return model.library.sin(hidden)

    unused = {"rows": (number for number in range(3))}
    return loop_of(Around(middle, lock=threading.Lock(), library=torch, unused=unused))


def a_weights_attribute_and_hook():
    def halve(weight):
        weight.grad.mul_(0.5)

    model = Around(lambda model, hidden: hidden * model.first.weight.gain)
    model.first.weight.gain = 2.0
    model.first.weight.register_post_accumulate_grad_hook(halve)
    return loop_of(model)


def trained_tensors_that_are_no_parameters():
    gain, shift = (torch.ones(16, requires_grad=True) for _ in range(2))
    model = Around(lambda model, hidden: hidden * gain + model.shift, shift=shift)
    return loop_of(model, optimizer=lambda weights: torch.optim.Adam([*weights, gain, shift], 0.01))


def gradients_replaced_by_data():
    def blur(model):
        for weight in model.parameters():
            weight.grad = torch.from_numpy(weight.grad.numpy() + np.float32(0.01))
            weight.grad.div_(2)

    return loop_of(Around(), before_step=blur)


def a_loop_over_scalar_tensors():
    def middle(_model, hidden):
        time, end = torch.zeros(()), torch.ones(())
        while end > time:
            hidden, time = hidden + 0.3 * hidden.sin(), time + 0.3
        return hidden

    return loop_of(Around(middle))


def a_dropout_in_torchscript():
    source = "def drop(x):\n    return torch.dropout(x, 0.3, True)\n"
    drop = torch.jit.CompilationUnit(source).drop
    return loop_of(Around(lambda _, hidden: drop(hidden)))


def a_dropout_of_an_exported_model():
    return loop_of(Around(lambda _, hidden: torch.ops.aten.dropout.default(hidden, 0.3, True)))


class Solver(torch.autograd.Function):
    """Wraps its model anew at each call, as the solvers of differential equations do."""

    @staticmethod
    def forward(context, model, inputs, *weights):
        with torch.enable_grad():
            context.output, context.weights = nn.Sequential(model)(inputs), weights
        return context.output.detach()

    @staticmethod
    def backward(context, gradient):
        return None, None, *torch.autograd.grad(context.output, context.weights, gradient)


def a_wrapper_made_in_a_function():
    def loss(model, inputs, labels):
        return plain_loss(lambda x: Solver.apply(model, x, *model.parameters()), inputs, labels)

    return loop_of(Around(), loss=loss)


LOOPS = [
    a_global_tensor, a_global_generator, a_closure_and_a_class, a_result_that_a_hook_adds,
    a_bank_of_earlier_rows, parts_that_have_no_copy, a_weights_attribute_and_hook,
    gradients_replaced_by_data, a_loop_over_scalar_tensors, a_dropout_in_torchscript,
    a_dropout_of_an_exported_model, a_wrapper_made_in_a_function,
    trained_tensors_that_are_no_parameters,
]  # fmt: skip


@pytest.mark.parametrize("make", LOOPS)
def test_it_passes(cpu, make):
    assert not wrong(watch(make(), cpu, checked_steps=2))


@pytest.mark.parametrize("make", [a_bank_of_earlier_rows, gradients_replaced_by_data])
def test_a_fault_is_still_found(cpu, make, monkeypatch):
    monkeypatch.setattr(Around, "is_faulty", True)
    assert wrong(watch(make(), cpu, checked_steps=1)) == {"gradients": "failed"}


class Delayed(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            queue = self.state[weight].setdefault("queue", collections.deque(maxlen=2))
            queue.append(weight.grad.clone())
            weight.sub_(queue[0], alpha=self.param_groups[0]["lr"])


def test_an_optimizers_queue_is_left_alone(cpu):
    watched = Around()
    plain = copy.deepcopy(watched)
    assert not wrong(watch(loop_of(watched, optimizer=Delayed, steps=4), cpu))
    torch.manual_seed(0)
    loop_of(plain, optimizer=Delayed, steps=4)()
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))


class WithTwoPaths(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1, "foreach": True})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            self.state[weight]["size"] = 0.0 if group["foreach"] else weight.norm()
            weight.sub_(weight.grad, alpha=group["lr"])


def test_state_that_only_an_optimizers_plain_path_computes_is_no_fault(cpu):
    assert not wrong(watch(loop_of(Around(), optimizer=WithTwoPaths), cpu, checked_steps=1))


def test_a_nested_tensor_is_compared_by_its_values(cpu):
    def loss(model, inputs, _labels):
        rows = torch.nested.nested_tensor([inputs[:3], inputs[3:]], layout=torch.jagged)
        return model(rows).values().square().mean()

    assert not wrong(watch(train(lambda: nn.Linear(6, 4), loss), cpu, checked_steps=1))


def test_a_move_that_swaps_the_weights_works_as_it_does_unwatched(cpu):
    def move(model):
        model.zero_grad()
        model.to(torch.float32)

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        loop = train(lambda: Around().to("cpu"), after_step=move, steps=6)
        assert not wrong(watch(loop, cpu, checked_steps=[2]))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
