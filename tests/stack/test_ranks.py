"""The checks on what ranks returned. test_ray_train.py plants faults in real ranks."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kit.checks import Recipe, ranks
from kit.checks.ranks.training import RankReport, RankTrainer, number_rows
from kit.data import make_loader
from kit.errors import InputError
from kit.results import Status


def places(check):
    assert (check.status is Status.PASSED) == (not check.findings)
    return {finding.where for finding in check.findings}


def train_step(model, batch, optimizer, device):
    loss = model(batch["x"]).square().mean()
    device.backward(loss)
    device.step(optimizer)
    return loss


RECIPE = Recipe(
    lambda: torch.nn.Linear(3, 2), lambda m: torch.optim.Adam(m.parameters()), train_step
)


@pytest.fixture
def pair(cpu):
    """Two ranks that had the same rows, and so need no collective to agree."""
    rows = number_rows([{"x": torch.randn(3)} for _ in range(12)], 1)
    rank = SimpleNamespace(rank=0, world_size=2, host="a", device=cpu, progress=str)
    trainer = RankTrainer(rank, RECIPE, RECIPE.new_model(), checked=[1, 3])
    trainer.train(make_loader(rows, 4))
    report = trainer.report()
    return [report, replace(copy.deepcopy(report), rank=1)]


def test_the_world_and_its_hosts_are_counted(pair):
    assert not places(ranks.ranks_agree(pair, 2))
    assert places(ranks.ranks_agree(pair, 2, nodes=2)) == {"hosts"}
    assert places(ranks.ranks_agree(pair[:1], 2)) == {"ranks"}
    assert places(ranks.ranks_agree([], 2)) == {"ranks", "hosts"}
    pair[1].world_size = 1
    assert places(ranks.ranks_agree(pair, 2)) == {"rank 1: world"}


def test_a_weight_that_differs_is_missing_or_is_nan_fails(pair):
    pair[1].weights["bias"][0] += 1e-4
    del pair[1].weights["weight"]
    assert places(ranks.ranks_agree(pair, 2)) == {"rank 1: bias", "rank 1: weight"}
    pair[0].weights["bias"][0] = torch.nan
    assert places(ranks.ranks_agree([replace(pair[0], world_size=1)], 1)) == {"rank 0: bias"}


def test_matches_single_needs_every_ranks_step(pair):
    assert not places(ranks.matches_single(pair, RECIPE))
    pair[0].checked[1].recording.seen.gradients["bias"] *= 1.001
    assert "bias gradient" in places(ranks.matches_single(pair, RECIPE))
    del pair[1].checked[1]
    assert places(ranks.matches_single(pair, RECIPE)) == {"rank 1: step 1"}
    assert ranks.matches_single([], RECIPE).status is Status.ERROR


@pytest.mark.parametrize(
    ("second_epoch", "faults"),
    [
        (([[4, 1], [0]], [[2], [3]]), set()),
        (([[4, 1], [0]], [[2, 4], [3]]), {"disjoint"}),  # as DistributedSampler pads
        (([[4], [0]], [[2], [3]]), {"complete"}),  # and as it drops
        (([[0, 1], [2]], [[3], [4]]), {"reshuffled"}),
        (([[4, 1], [0]], [[2, 3]]), {"batches"}),
    ],
)
def test_shards(second_epoch, faults):
    reports = [
        RankReport(rank, 2, "a", ids={"rows": [first, second_epoch[rank]]})
        for rank, first in enumerate(([[0, 1], [2]], [[3], [4]]))
    ]
    assert places(ranks.shards(reports, 5, ["rows"])) == {f"rows, epoch 1: {f}" for f in faults}
    assert places(ranks.shards(reports, 5, ["stream"])) == {"stream: epochs"}


def test_rows_are_never_a_multiple_of_the_ranks_nor_too_few_to_shuffle():
    assert [row["id"] for row in number_rows([{}] * 16, 4)] == list(range(15))
    with pytest.raises(InputError, match="too few"):
        number_rows([{}] * 4, 2)


def test_one_ranks_lost_loss_at_an_unchecked_step_fails_finite(pair):
    assert ranks.finite(pair)
    pair[1].losses[1] = float("nan")
    assert places(ranks.finite(pair)) == {"rank 1: loss at step 2"}
