"""Loops on two real ranks under the script's watcher, honest and with a planted fault."""

import os
import signal
import time

import psutil
import pytest
import torch
from torch import distributed

from kit.errors import InputError, KitError
from kit.launch.torchrun import Ranks
from tests.stack.rank_support import (
    batch,
    clip,
    ddp,
    fsdp2,
    needs_deepspeed,
    start,
    train,
    train_deepspeed,
    watch,
)
from tests.stack.script_support import check, wrong

pytestmark = pytest.mark.slow("ranks")


@pytest.fixture(scope="module")
def ranks():
    with start() as started:
        yield started


def by_hand(divisor):
    def share(model):
        for weight in model.parameters():
            distributed.all_reduce(weight.grad)
            weight.grad /= divisor

    return train(lambda model: model, share)


@pytest.mark.parametrize(
    ("loop", "strategy"),
    [
        (train(), "DDP"),
        (train(fsdp2), "FSDP2"),
        (train(lambda model: fsdp2(model, torch.bfloat16)), "FSDP2"),
        (by_hand(2), "own sharing"),
    ],
)
def test_an_honest_loop_passes_and_its_strategy_is_named(ranks, loop, strategy):
    outcome = watch(ranks, loop)
    assert not wrong(outcome)
    assert strategy in check(outcome, "sharded").detail


def summing(model):
    def hook(_state, bucket):
        done = distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
        return done.then(lambda future: future.value()[0])

    (wrapped := ddp(model)).register_comm_hook(None, hook)
    return wrapped


def same_rows():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return batch()


def same_rows_in_another_order():
    order = torch.randperm(8)
    return {name: column[order] for name, column in same_rows().items()}


def nudge_rank_1(model):
    clip(model)
    model.module.head.bias.data += 1e-3 * distributed.get_rank()


@pytest.mark.parametrize(
    ("loop", "failing"),
    [
        (train(summing, lambda model: None), {"gradients"}),
        (train(around=lambda model: model.no_sync()), {"ranks-agree"}),
        (train(lambda model: model), {"ranks-agree", "sharded"}),
        (train(rows=same_rows), {"shards"}),
        (train(rows=same_rows_in_another_order), {"shards"}),
        (train(before_step=nudge_rank_1), {"ranks-agree"}),
        (by_hand(1), {"accumulation"}),
    ],
)
def test_a_fault_in_the_sharing_fails(ranks, loop, failing):
    found = wrong(watch(ranks, loop))
    assert {name for name in failing if found.get(name) == "failed"} == failing, found


@needs_deepspeed
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("stage", range(4))
def test_each_stage_of_zero_passes(ranks, stage, bf16):
    outcome = watch(ranks, train_deepspeed(stage, bf16))
    assert not wrong(outcome)
    assert f"stage {stage}" in check(outcome, "sharded").detail


@needs_deepspeed
def test_an_engine_that_forgets_to_clip_fails(ranks):
    def forget(engine):
        engine.optimizer.clip_grad = 0

    assert wrong(watch(ranks, train_deepspeed(2, change=forget)))["gradients"] == "failed"


def raises(rank):
    if rank.rank:
        raise ValueError("no such row")
    distributed.barrier()


def is_killed(rank):
    if rank.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    distributed.barrier()


def hangs(rank):
    time.sleep(1000 * rank.rank)
    distributed.barrier()


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (raises, r"(?s)^Rank 1 on .* raised ValueError: no such row.*in raises"),
        (is_killed, r"^Rank 1 on .* died.*SIGKILL"),
        (hangs, r"(?s)^Rank 1 never joined the collective of rank 0.*Rank 1: .* in hangs"),
    ],
)
def test_the_rank_that_ends_a_job_is_named_and_none_is_left(function, said):
    ranks = start()
    processes = [psutil.Process(pid) for pid in ranks.call(lambda _: os.getpid())]
    ranks.stall_timeout = 8
    with pytest.raises(KitError, match=said):
        ranks.call(function)
    assert not psutil.wait_procs(processes, timeout=5)[1]


def test_one_node_listens_on_loopback_only(ranks):
    rank = psutil.Process(ranks.call(lambda _: os.getpid())[0])
    sockets = [
        c for p in (rank, rank.parent()) for c in p.net_connections() if c.status == "LISTEN"
    ]
    assert {listening.laddr.ip for listening in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("device", "count", "rendezvous", "said"),
    [
        ("xla-cpu", 2, None, "does not run xla-cpu under torchrun"),
        ("cpu", 3, {"nnodes": 2, "master_addr": "127.0.0.1"}, "cannot be shared evenly"),
        ("cpu", 2, {"nnodes": 2}, "no place to meet"),
        ("cpu", 2, {"nnodes": "1:2"}, "elastic"),
    ],
)
def test_a_job_that_cannot_be_is_refused(device, count, rendezvous, said):
    with pytest.raises(InputError, match=said):
        Ranks(device, count, rendezvous)
