"""Models of other fields: their draws, ties and habits pass, and a fault beside them fails."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.utils.checkpoint import checkpoint

from kit.results import Status
from tests.stack.script_support import Wrong, check, train, watch, wrong


class Around(nn.Module):
    """Two layers with `middle` between them, which gets this module and 8 rows of 8 values."""

    def __init__(self, middle, is_faulty=False, **parts):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.middle, self.is_faulty, self.parts = middle, is_faulty, nn.ModuleDict(parts)

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.last(self.middle(self, Wrong.apply(hidden) if self.is_faulty else hidden))


def problems(outcome):
    return {name: check(outcome, name).detail for name in wrong(outcome)}


def assert_right(loop, cpu, steps=1):
    """It passes, and trains as it does unwatched."""
    states = []

    def run():
        torch.manual_seed(1)
        states.append([w.detach().clone() for w in loop().parameters() if type(w) is nn.Parameter])

    run()
    outcome = watch(run, cpu, to_end=True, checked_steps=steps)
    assert not problems(outcome)
    assert check(outcome, "gradients").status is Status.PASSED
    torch.testing.assert_close(*states, rtol=0, atol=0)
    return outcome


def attention(model, x):
    return model.parts.attention(x, x, x)[0]


def positive(x):
    return F.softplus(x) + 0.5


DRAWS = {
    "gumbel": lambda m, x: F.gumbel_softmax(x) + F.gumbel_softmax(x, hard=True),
    "rrelu": lambda m, x: F.rrelu(x, training=True) + F.rrelu(x * 2, training=True, inplace=True),
    "alpha dropout": lambda m, x: F.alpha_dropout(x, 0.3, training=True),
    "fused dropout": lambda m, x: torch.native_dropout(x, 0.3, True)[0],
    "fractional pool": lambda m, x: F.fractional_max_pool2d(x.repeat(2, 2)[None], 2, (8, 8))[0],
    "gamma and beta": lambda m, x: (
        D.Gamma(positive(x), 1.0).rsample() + D.Beta(positive(x), positive(-x)).rsample()
    ),
    "dirichlet and student": lambda m, x: (
        D.Dirichlet(positive(x)).rsample() + D.StudentT(5.0, x).rsample()
    ),
    "counts": lambda m, x: x * (D.Poisson(positive(x)).sample() + D.Binomial(3, logits=x).sample()),
    "categories": lambda m, x: x[torch.randperm(8)] * D.OneHotCategorical(logits=x).sample(),
    "in place": lambda m, x: (
        x * nn.init.uniform_(torch.empty(8)) * torch.empty(8).log_normal_(0, 1)
    ),
    "checkpointed": lambda m, x: checkpoint(F.gumbel_softmax, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_followed(cpu, name):
    assert_right(train(lambda: Around(DRAWS[name]), steps=2), cpu)


def test_draws_hide_no_fault(cpu):
    def middle(model, x):
        return sum(draw(model, x) for draw in DRAWS.values())

    outcome = watch(train(lambda: Around(middle, is_faulty=True)), cpu, checked_steps=1)
    assert wrong(outcome) == {"gradients": "failed"}


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (lambda: nn.LSTM(8, 8, 2, dropout=0.4, batch_first=True), 1),
        (lambda: nn.GRU(8, 4, 2, dropout=0.4, bidirectional=True), 1),
        (lambda: nn.MultiheadAttention(8, 2, dropout=0.4), 3),
    ],
)
def test_dropout_inside_a_layer_is_judged(cpu, layer, inputs):
    def middle(model, x):
        return model.parts.layer(*[x.view(2, 4, 8)] * inputs)[0].reshape(8, 8)

    outcome = assert_right(train(lambda: Around(middle, layer=layer()), steps=2), cpu)
    assert check(outcome, "dropout").status is Status.PASSED


def leaning(x, tie, by=1e-6):
    """Its first two rows lie around `tie`, one way on the device and the other in references."""
    is_device = threading.current_thread() is threading.main_thread()
    lean = torch.linspace(-by, by, 16).view(2, 8) * (1 if is_device else -1)
    return torch.cat([x[:2] - x[:2].detach() + tie + lean, x[2:]])


GROUPS = torch.arange(8)[:, None].expand(8, 8) // 2
TIES = {
    "clamp": lambda x: x.clamp(-1, 3) + (x * 1).clamp_(min=3),
    "two tensors": lambda x: torch.min(x, x.flip(1)) + torch.maximum(torch.tensor(3.0), x),
    "extremes": lambda x: x * x.amax(1, keepdim=True) + x.max(),
    "another axis": lambda x: x * x.max(0).values + x[x.argmax(0)],
    "nearest code": lambda x: x + torch.eye(8)[x.argmin(1)],
    "sort": lambda x: x.sort(1).values + x.median(1, keepdim=True).values,
    "comparison": lambda x: torch.where(x > 3, x, -x),
    "rounding": lambda x: x * (x.floor() + (x + 0.5).round_() + (x - 3).sign() + x.detach() // 3),
    "cast": lambda x: x * (x.long() + x.to(torch.int32)),
    "buckets": lambda x: x * torch.bucketize(x, torch.tensor([0.0, 3.0])),
    "scatter": lambda x: torch.zeros_like(x).scatter_reduce_(0, GROUPS, x, "amax"),
    "pools": lambda x: x * F.adaptive_max_pool1d(x, 1) + F.max_pool1d(x, 8, return_indices=True)[0],
    "hinge": lambda x: F.hinge_embedding_loss(x, -torch.ones(8, 8), 3, reduction="none"),
    "fake quantization": lambda x: torch.fake_quantize_per_tensor_affine(x, 2.0, 0, -8, 7),
}


@pytest.mark.parametrize("name", TIES)
def test_a_tie_follows_the_device(cpu, name):
    assert_right(train(lambda: Around(lambda m, x: TIES[name](leaning(x, 3))), steps=2), cpu)


@pytest.mark.parametrize("name", ["clamp", "sort", "comparison", "cast", "scatter"])
def test_another_choice_far_from_a_tie_fails(cpu, name):
    loop = train(lambda: Around(lambda m, x: TIES[name](leaning(x, 3, by=0.01))))
    findings = check(watch(loop, cpu, checked_steps=1), "outputs").findings
    assert any(f.where.endswith("branch") and f.measured > f.limit for f in findings)


def test_ties_hide_no_fault(cpu):
    def middle(_model, x):
        return sum(tie(leaning(x, 3)) for tie in TIES.values()) / 20

    outcome = watch(train(lambda: Around(middle, is_faulty=True)), cpu, checked_steps=1)
    assert wrong(outcome) == {"gradients": "failed"}


def test_a_value_right_on_a_kink_takes_its_slope(cpu):
    def middle(_model, x):
        return F.relu6(x - x.detach() + (6 if x.dtype is torch.float32 else 6 - 1e-7)) + x

    assert_right(train(lambda: Around(middle), steps=2), cpu)


def test_a_step_in_which_autocast_lowers_nothing_passes(cpu):
    def loss(model, _inputs, labels):
        with torch.autocast("cpu", torch.bfloat16):
            return model(labels).square().sum()

    assert_right(train(lambda: nn.Embedding(3, 4), loss, steps=2), cpu)


def test_a_backward_pass_to_some_weights_alone_is_repeated(cpu):
    def loss(model, inputs, _labels):
        model(inputs).square().mean().backward(inputs=[model.last.weight])
        return model(inputs).mean()

    assert_right(train(lambda: Around(lambda m, x: x.tanh()), loss, steps=2), cpu)
