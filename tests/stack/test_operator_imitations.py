"""What a GPU's kernels may do and the CPU's do not, imitated below the recorder."""

import itertools
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import kit
from kit.devices import device_class
from kit.launch.rank import Heartbeat
from kit.replay.loop.step import apart
from kit.replay.operators import calls
from kit.replay.operators.calls import Call, Operand
from kit.replay.operators.judging import Judge, worst
from kit.replay.operators.products import cut
from kit.selftest.kernels import PlantedKernel
from kit.watcher.operators.surveying import Surveyor
from tests.stack.operator_support import aten, surveyed, wrong
from tests.stack.watch_support import make, train

INDEX = torch.tensor([0, 2, 0, 1, 2, 0])
# The work, and the kernel that keeps the first writer.
WRITERS = {
    aten.scatter.src: (
        lambda: torch.zeros(4).scatter(0, INDEX, torch.randn(6)),
        lambda op, t, axis, index, source: op(t, axis, index.flip(0), source.flip(0)),
    ),
    aten.index_copy.default: (
        lambda: torch.zeros(4, 3).index_copy(0, INDEX, torch.randn(6, 3)),
        lambda op, t, axis, index, source: op(t, axis, index.flip(0), source.flip(0)),
    ),
    aten.index_put_.default: (
        lambda: torch.zeros(3, 4).__setitem__((slice(None), INDEX), torch.randn(3, 6)),
        lambda op, t, at, source: op(t, [None, at[1].flip(0)], source.flip(1)),
    ),
}


@pytest.mark.parametrize("op", WRITERS, ids=str)
def test_any_writer_of_a_repeated_index_is_right_and_no_other_value(cpu, op):
    work, first = WRITERS[op]
    survey = surveyed(cpu, work, wrong(op, first))
    assert (survey.faults, survey.compared) == ({}, survey.calls)
    assert surveyed(cpu, work, wrong(op, lambda op, *a: op(*a[:-1], a[-1].roll(1)))).faults


@pytest.mark.parametrize(("error", "is_right"), [(0, True), (1e-3, False)])
def test_fused_adam_may_work_out_its_betas_in_float32(cpu, error, is_right):
    def kernel(_, weights, gradients, means, squares, __, steps, *, lr, beta1, beta2, eps, **___):
        first, second = torch.tensor(beta1), torch.tensor(beta2)
        for w, g, m, v, step in zip(weights, gradients, means, squares, steps, strict=True):
            m.copy_(first * m + (1 - first) * g)
            v.copy_(second * v + (1 - second) * g * g)
            root = v.sqrt() / (1 - second**step).sqrt() + eps
            w.sub_((1 + error) * lr / (1 - first**step) * m / root)

    def work():
        weight = nn.Parameter(torch.zeros(32, 32))
        optimizer = torch.optim.Adam([weight], fused=True)
        for _ in range(3):
            weight.grad = torch.randn(32, 32)
            optimizer.step()

    assert is_right == (not surveyed(cpu, work, wrong(aten._fused_adam_.default, kernel)).faults)


def test_rms_norm_takes_the_epsilon_of_its_working_type():
    op, inputs = aten._fused_rms_norm.default, torch.randn(8, 16) * 0.02
    arguments = {"input": inputs, "normalized_shape": [16], "weight": None, "eps": None}
    results = calls.outcome(op, arguments, calls.invoke(op, arguments))
    call = Call(op, arguments | {"input": Operand(inputs)}, results=results)
    assert worst(Judge().alone(call)).share <= 1


def test_a_copy_that_does_not_block_is_awaited(cpu, monkeypatch):
    def later(op, target, source, _):
        pending.append(lambda: op(target, source))
        return target

    pending, target, source = [], torch.zeros(4), torch.ones(4)
    monkeypatch.setattr(cpu, "synchronize", lambda: pending and pending.pop()())
    change = wrong(aten.copy_.default, later)
    survey = surveyed(cpu, lambda: target.copy_(source, non_blocking=True), change)
    assert (survey.faults, survey.compared) == ({}, 1)


def test_nothing_is_read_while_a_graph_is_captured(cpu, monkeypatch):
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    survey = surveyed(cpu, lambda: torch.ones(2) * 2)
    assert (survey.compared, survey.calls) == (0, 2)


@pytest.mark.parametrize("warm_up", [1, 3, 5])  # the next step is recorded, surveyed or timed
def test_no_watcher_waits_for_the_device_in_a_captured_step(cpu, monkeypatch, warm_up):
    graph, state = torch.cuda.CUDAGraph, {"capturing": False, "waited": False}
    for name, value in (("capture_begin", True), ("capture_end", False)):
        monkeypatch.setattr(graph, name, lambda _, now=value: state.update(capturing=now))
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: state["capturing"], False)
    monkeypatch.setattr(
        cpu, "synchronize", lambda: state.update(waited=state["waited"] or state["capturing"])
    )
    with kit.watch(device=cpu) as run:
        train(*(pair := make()), warm_up)
        graph.capture_begin(None)
        train(*pair, 1)
        graph.capture_end(None)
    assert not state["waited"] and run, str(run)
    assert f"From step {warm_up + 1} on, the loop replays a CUDA graph" in " ".join(run.caveats)


@pytest.mark.parametrize(("parts", "is_right"), [(3, True), (1, False)])
def test_float32_attention_may_take_three_tf32_products_and_not_one(parts, is_right):
    def times(left, right):
        (a, small_a), (b, small_b) = (
            (big := cut(t, torch.float16), cut(t - big, torch.float16)) for t in (left, right)
        )
        return a @ b + (small_a @ b + a @ small_b) * (parts == 3)

    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, 128, 64).unbind()
    result = times((times(query, key.mT) / 8).softmax(-1), value)
    given = {"query": query, "key": key, "value": value}
    arguments = {name: Operand(tensor) for name, tensor in given.items()} | {"attn_bias": None}
    op = aten._scaled_dot_product_efficient_attention.default
    call = Call(op, arguments, results={"result 0": result})
    assert (worst(Judge(device_class("cuda").coarseness).alone(call)).share <= 1) == is_right


def test_a_choice_of_a_gpus_attention_kernel_leaves_the_reference_one(cpu):
    class Attention(nn.Linear):
        def forward(self, rows):
            heads = super().forward(rows).view(1, 2, -1, 2)
            if threading.current_thread() is threading.main_thread():  # "the GPU"
                return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)

    with kit.watch() as run:
        train(model := Attention(4, 4), torch.optim.Adam(model.parameters()), 3)
    assert run and run.checks["gradients"], str(run)


def test_a_capturable_optimizer_raises_a_number_to_a_list_of_powers(cpu):
    survey = surveyed(cpu, lambda: torch._foreach_pow(0.9, [torch.tensor(2.0), torch.tensor(3.0)]))
    assert not survey.faults and survey.compared == survey.calls


@pytest.mark.parametrize(("backend", "is_progress"), [("gloo", True), ("nccl", False)])
def test_a_rank_that_spins_in_one_call_makes_no_progress(monkeypatch, backend, is_progress):
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    monkeypatch.setattr(time, "process_time", itertools.count().__next__)
    heartbeat = Heartbeat("host", print)
    beats = threading.Thread(
        target=lambda: [(time.sleep(0.02), heartbeat.count_work(None)) for _ in range(20)]
    )
    beats.start()
    beats.join()
    assert (heartbeat.beat.reports > 10) == is_progress


def test_the_kits_own_thread_keeps_the_ranks_card(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda n: chosen.append((n, threading.get_ident()))
    )
    assert [(3, apart(threading.get_ident))] == chosen


def test_fused_attention_keeps_its_dropout_and_is_judged_without(cpu):
    def drops(op, query, key, value, rate=0.0):
        result, sums = op(query, key, value)
        return torch.dropout(result, rate, True), sums

    op, surveyor = aten._scaled_dot_product_flash_attention_for_cpu.default, Surveyor(cpu)
    inputs = torch.randn(3, 1, 2, 16, 8).unbind()
    with PlantedKernel(wrong(op, drops)):
        with surveyor.watching(1, str):
            result, _ = op(*inputs, 0.5)
        survey = surveyor.finish()
    assert 0.3 < (result == 0).float().mean() < 0.7
    assert (survey.faults, survey.compared) == ({}, 1)
