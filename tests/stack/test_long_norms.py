"""An optimizer may take the norm of a large weight, whose sum loses more than one rounding."""

import torch
from torch import nn

from tests.stack.script_support import watch, wrong
from tests.stack.update_support import Overshooting


class KeepsNorm(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["norm"] = weight.norm()
            weight.sub_(weight.grad, alpha=0.1)


def loop():
    weight = nn.Parameter(torch.full((512, 512), 0.3))
    optimizer = KeepsNorm([weight])
    for _ in range(3):
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()


def test_what_a_long_norm_loses_is_no_fault_and_hides_none(cpu):
    assert not wrong(watch(loop, cpu, checked_steps=1))
    with Overshooting(1e-3):
        assert wrong(watch(loop, cpu, checked_steps=1)).get("updates") == "failed"
