"""A small model and its experiment, for the tests of the core."""

import torch
import torch.nn.functional as F
from torch import nn

from kit import checks
from kit.results import Status
from kit.selftest import steps
from kit.selftest.planted import Planted

STEP_CHECKS = (checks.outputs, checks.gradients, checks.updates, checks.placement, checks.dropout)


class Around(nn.Module):
    """Two layers, with `middle(model, hidden)` between them."""

    def __init__(self, middle, **modules):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(16, 16), nn.Linear(16, 4), middle
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def train_step(model, batch, optimizer, device):
    loss = model(batch).float().square().mean()
    device.backward(loss)
    device.step(optimizer)
    return loss


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def experiment_of(device, make_model, step=train_step, optimizer=adam, precision="float32", n=4):
    batches = list(torch.randn(n, 8, 6, 16, generator=torch.Generator().manual_seed(0)))
    recipe = checks.Recipe(make_model, optimizer, step, precision)
    return checks.Experiment(recipe, device, batches, batches[:1])


def not_passed(experiment):
    results = [check(experiment) for check in STEP_CHECKS]
    return {c.name: c.status for c in results if c.applicable and c.status is not Status.PASSED}


def one_gradient_off(device, name="first.weight"):
    return Planted(device, steps.scaled_gradient(1e-3, name))


def assert_sharp(device, make_model, left=None, name="first.weight", **options):
    """Honest, it passes, but for `left`. A tenth of a percent in one gradient fails."""
    honest = experiment_of(device, make_model, **options)
    assert not_passed(honest) == (left or {})
    wrong = checks.gradients(experiment_of(one_gradient_off(device, name), make_model, **options))
    assert [finding.where for finding in wrong.findings] == [name]
    return honest


def plain():
    return Around(lambda m, x: F.gelu(x))


def step_in(precision):
    def step(model, batch, optimizer, device):
        with device.autocast(precision):
            loss = model(batch).float().square().mean()
        device.backward(loss)
        device.step(optimizer)
        return loss

    return step


def places(check):
    return [finding.where for finding in check.findings]
