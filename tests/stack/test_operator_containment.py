"""The operator recorder never raises in a step, and accuses no kernel without evidence."""

import pkgutil

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

from kit.checks.replay.operators import judge_survey
from kit.replay.operators import recorder
from kit.results import Status
from tests.stack.operator_support import aten, surveyed, values, wrong


def second_derivative(x):
    (first,) = torch.autograd.grad(F.gelu(x.requires_grad_() @ x).sum(), x, create_graph=True)
    return torch.autograd.grad(first.norm(), x)


def freed(x):
    x.untyped_storage().resize_(0)
    return x.view(-1).shape


def in_inference(x):
    with torch.inference_mode():
        return nn.InstanceNorm1d(4, track_running_stats=True)(x[None]).softmax(-1).to(torch.half)


def tied_average(x):
    torch._foreach_lerp_([x, x], [x + 1, x + 1], 0.1)
    return x


UNUSUAL = {
    "unfold": lambda x: x.unfold(1, 2, 1),
    "a number before a list": lambda x: torch._foreach_pow(0.9, [x, x[0]]),
    "nonzero_static": lambda x: torch.nonzero_static(x, size=3),
    "a subclass": lambda x: (TwoTensor(x, x + 1) @ x).b,
    "sparse": lambda x: torch.sparse.mm(x.relu().to_sparse_csr(), x),
    "a sparse gradient": lambda x: torch.autograd.grad(
        F.embedding(torch.tensor([1, 1]), x.requires_grad_(), sparse=True).sum(), x
    )[0].to_dense(),
    "nested": lambda x: torch.nested.nested_tensor([x, x[:2]]).relu().unbind(),
    "jagged": lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sin().values(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize(),
    "meta": lambda x: (x.to("meta") * 2).shape,
    "half a byte": lambda x: torch.empty(4, dtype=torch.uint4).shape,
    "functorch": lambda x: torch.func.vmap(torch.func.hessian(lambda v: v.sin().prod()))(x),
    "functionalized": lambda x: torch.func.functionalize(lambda v: v.clone().t_().add_(1))(x),
    "higher order": lambda x: torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "double backward": second_derivative,
    "conjugated": lambda x: torch.linalg.pinv(torch.complex(x, x.T).mH),
    "freed memory": freed,
    "inference mode": in_inference,
    "tied weights in a list": tied_average,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_call_keeps_its_result_and_raises_no_alarm(cpu, name):
    def work():
        torch.manual_seed(0)
        results.append(tree_leaves(UNUSUAL[name](torch.randn(4, 4))))

    results = []
    work()
    survey = surveyed(cpu, work)
    assert (survey.faults, survey.unjudged, survey.unsteady) == ({}, {}, {})
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "part",
    [
        "recorder._unreadable", "callers.Callers.now", "memory.read", "calls.outcome",
        "judging.Judge.in_step", "examiner.shrunk", "bench.CallRunner.collect",
    ],
)  # fmt: skip
def test_a_failure_of_the_kit_is_an_error_and_the_call_runs_once(cpu, monkeypatch, part):
    def broken(*_):
        raise TypeError("a slip")

    assert pkgutil.resolve_name(f"kit.replay.operators.{part}")
    monkeypatch.setattr(f"kit.replay.operators.{part}", broken)
    counter = torch.zeros(2, 2)
    survey = surveyed(cpu, lambda: counter.add_(1))
    assert counter.tolist() == [[1, 1], [1, 1]]
    check = judge_survey(survey)
    assert check.status is Status.ERROR
    assert "the kit's judge raises TypeError: a slip" in check.detail


def test_the_users_own_exception_passes_through(cpu):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        surveyed(cpu, lambda: torch.ones(2, 3) @ torch.ones(2, 3))


def test_a_call_on_long_lists_is_judged_in_parts(cpu, monkeypatch):
    monkeypatch.setattr(recorder, "BATCH_BYTES", 1)
    exponents, powers = [torch.tensor(1.0), torch.tensor(2.0)], []
    assert surveyed(cpu, lambda: powers.extend(torch._foreach_pow(3, exponents))).compared == 2
    assert powers == [3, 9]


def test_a_call_that_is_right_when_repeated_accuses_the_hardware(cpu):
    factors, inputs = iter([2]), values(8, 8)
    change = wrong(aten.silu.default, lambda op, x: op(x) * next(factors, 1))
    check = judge_survey(surveyed(cpu, lambda: F.silu(inputs).exp().sum(), change))
    assert (check.status, check.where) == (Status.FAILED, "aten.silu (bfloat16, unrepeatable)")
    assert "hardware is unrepeatable: host" in check.detail


def test_a_call_whose_input_another_thread_may_have_changed_accuses_nobody(cpu):
    factors, inputs = iter([2]), values(8, 8)
    change = wrong(aten.silu.default, lambda op, x: op(x.mul_(next(factors, 1))))
    survey = surveyed(cpu, lambda: F.silu(inputs).exp().sum(), change)
    check = judge_survey(survey)
    assert (check.status, survey.faults) == (Status.ERROR, {})
    assert "right when made alone" in check.detail


@torch.library.custom_op("kit_test::by_type", mutates_args=())
def by_type(inputs: Tensor) -> Tensor:
    return inputs / (inputs.abs() + torch.finfo(inputs.dtype).eps ** 0.25)


@torch.library.custom_op("kit_test::packed_product", mutates_args=())
def packed_product(inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    assert inputs.dtype is not torch.float64  # for which native code has no branch
    return F.linear(inputs, (codes * scales).to(inputs.dtype))


def test_a_float64_form_that_computes_something_else_is_no_reference(cpu):
    survey = surveyed(cpu, lambda: by_type(torch.randn(64)))
    assert not survey.faults
    assert "no reference" in judge_survey(survey).detail
    change = wrong(torch.ops.kit_test.by_type.default, lambda op, x: op(x) / 0)
    assert surveyed(cpu, lambda: by_type(torch.randn(64)), change).faults


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_quantized_product_is_judged_against_its_dequantized_weights(cpu, dtype):
    def work():
        codes = torch.randint(-8, 8, (48, 64), dtype=torch.int8)
        packed_product(values(32, 64, dtype=dtype), codes, torch.rand(48, 1))

    honest = surveyed(cpu, work)
    assert (honest.faults, honest.compared) == ({}, honest.calls)
    change = wrong(torch.ops.kit_test.packed_product.default, lambda op, *a: op(*a) * 1.02)
    assert {f.operator for f in surveyed(cpu, work, change).faults.values()} == {change.operator}
