"""Models of other fields: their draws, ties and habits pass, and a fault beside them fails."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize
from torch.utils.checkpoint import checkpoint

from kit.results import Status
from tests.stack.script_support import Wrong, batch, check, network, plain_loss, train, watch, wrong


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


def smooth():
    return Around(lambda m, x: x.tanh())


def adapted_loss(model, inputs, labels):
    """One inner step of meta-learning."""
    weights = dict(model.named_parameters())
    inner = F.cross_entropy(torch.func.functional_call(model, weights, (inputs,)), labels)
    slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
    fast = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), slopes, strict=True)}
    return F.cross_entropy(torch.func.functional_call(model, fast, (-inputs,)), labels)


def row_by_row(scale=lambda loss: loss):
    def loop():
        model = smooth()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss(weights, row, label):
            return scale(F.cross_entropy(torch.func.functional_call(model, weights, (row,)), label))

        for _ in range(2):
            weights = {name: weight.detach() for name, weight in model.named_parameters()}
            slopes = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *batch())
            for name, weight in model.named_parameters():
                weight.grad = slopes[name].mean(0)
            optimizer.step()
        return model

    return loop


def with_adjacency(sparse):
    model = Around(lambda m, x: m.adjacency @ x)
    model.register_buffer("adjacency", sparse(torch.eye(8).roll(1, 0)))
    return model


def with_spectral_weights():
    model = Around(lambda m, x: torch.fft.irfft(torch.fft.rfft(x) * m.modes))
    model.modes = nn.Parameter(torch.randn(5, dtype=torch.complex64))
    return model


def only_float32(_model, x):
    assert x.dtype is torch.float32
    return x + ((x * 8).round() / 8 - x).detach()


def redirected_loss(model, inputs, labels):
    real = model.forward

    def step():
        model.forward = real
        return plain_loss(model, inputs, labels)

    model.forward = step
    return model()


def scripted():
    return torch.jit.script(nn.Sequential(*network(), nn.BatchNorm1d(3)))


def gated(x):
    return x * x.sigmoid()


def with_observers():
    return Around(lambda m, x: m.parts.grid(x), grid=FusedMovingAvgObsFakeQuantize())


HABITS = {
    "meta-learning": train(smooth, adapted_loss, steps=2),
    "gradients row by row": row_by_row(),
    "a penalty on the Jacobian": train(
        smooth, lambda m, x, y: torch.vmap(torch.func.jacrev(m))(x).square().mean(), steps=2
    ),
    "a sparse buffer": train(lambda: with_adjacency(torch.Tensor.to_sparse), steps=2),
    "a compressed buffer": train(lambda: with_adjacency(torch.Tensor.to_sparse_csr), steps=2),
    "complex weights": train(with_spectral_weights, steps=2),
    "code that refuses float64": train(lambda: Around(only_float32), steps=2),
    "a forward that is redirected": train(smooth, redirected_loss, steps=2),
    "TorchScript": train(scripted, steps=2),
    "a scripted part": train(
        lambda: Around(lambda m, x: m.parts.inner(x), inner=torch.jit.script(nn.Linear(8, 8))),
        steps=2,
    ),
    "a scripted loss": train(smooth, lambda m, x, y: torch.jit.script(gated)(m(x)).mean(), steps=2),
    "observers of a grid": train(with_observers, steps=2),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sparse")
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_passes(cpu, name):
    assert_right(HABITS[name], cpu, steps=2)


def test_a_fault_inside_a_transform_fails(cpu):
    def scale(loss):
        return loss * (1.01 if loss.dtype is torch.float32 else 1)

    assert wrong(watch(row_by_row(scale), cpu, checked_steps=1))["gradients"] == "failed"


class Codes(torch.Tensor):
    """Integers with one scale. Its operators use `error` times the values that it stands for."""

    @staticmethod
    def __new__(cls, codes, error):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes, made.error = codes, error
        return made

    def __tensor_flatten__(self):
        return ["codes"], self.error

    @staticmethod
    def __tensor_unflatten__(inner, error, *_):
        return Codes(inner["codes"], error)

    def dequantize(self):
        return self.codes / 64

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].error)
        plain = (a.dequantize() * a.error if isinstance(a, Codes) else a for a in args)
        return func(*plain, **kwargs or {})


@pytest.mark.parametrize(("error", "failing"), [(1, set()), (1.01, {"outputs", "gradients"})])
def test_a_quantized_weight_is_judged_by_the_values_that_it_stands_for(cpu, error, failing):
    def model():
        made = smooth()
        codes = torch.randint(-64, 64, (3, 8), dtype=torch.int8)
        made.last.weight = nn.Parameter(Codes(codes, error), requires_grad=False)
        return made

    loop = train(model, optimizer=lambda ws: torch.optim.SGD([w for w in ws if w.requires_grad]))
    assert wrong(watch(loop, cpu, checked_steps=1)) == dict.fromkeys(failing, "failed")


def test_autocast_is_not_accused_of_what_a_quantized_weight_does(cpu):
    class OwnProduct(Codes):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs or {})
            return result.float() if func is F.linear else result

    def model():
        made = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 3, bias=False))
        codes = torch.randint(-64, 64, (3, 6), dtype=torch.int8)
        made[1].weight = nn.Parameter(OwnProduct(codes, 1), requires_grad=False)
        return made

    loss = torch.autocast("cpu", torch.bfloat16)(plain_loss)
    loop = train(model, loss, lambda weights: torch.optim.SGD(list(weights)[:2]))
    assert not problems(watch(loop, cpu, checked_steps=1))


@pytest.mark.slow("score")
@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("kind", ["4 bits", "4 bits in bf16", "8 bits", "8-bit inputs"])
def test_packed_layers_are_judged(cpu, monkeypatch, kind, is_faulty):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    layers = pytest.importorskip("bitsandbytes").nn

    def model():
        if kind.startswith("4"):
            dtype = torch.bfloat16 if "bf16" in kind else torch.float32
            packed = layers.Linear4bit(64, 8, compute_dtype=dtype, quant_type="nf4", bias=False)
        else:
            packed = layers.Linear8bitLt(64, 8, False, has_fp16_weights=False, threshold=2.0)
        if is_faulty:
            packed.register_forward_hook(
                lambda layer, _, result: result * (1.3 if type(layer) is type(packed) else 1)
            )
        made = Around(lambda m, x: m.parts.packed(x.repeat(1, 8)), packed=packed.to("cpu"))
        return made.train(kind != "8-bit inputs")

    failing = {"outputs": "failed", "gradients": "failed"} if is_faulty else {}
    assert wrong(watch(train(model), cpu)) == failing
