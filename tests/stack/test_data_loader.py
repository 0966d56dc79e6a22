import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from kit.data import ShardSampler, make_loader
from kit.errors import InputError

ROOT = Path(__file__).parents[2]


def stream_of(rows):
    """Local classes travel as code, as a notebook's do."""

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows())

    return Stream()


def computed(count, row):
    class Computed:
        def __len__(self):
            return count

        def __getitem__(self, index):
            return row(index)

    return Computed()


def epochs(loader, count=2):
    return [[batch.tolist() for batch in loader] for _ in range(count)]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def python(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True, **options)


def test_workers_come_from_a_forkserver_and_no_workers_need_no_context():
    loader = make_loader([1], 1, workers=2, prefetch=3, persistent=True, pin_memory=True)
    assert loader.multiprocessing_context.get_start_method() == "forkserver"
    assert (loader.prefetch_factor, loader.persistent_workers, loader.pin_memory) == (3, True, True)
    alone = make_loader([1], 1, prefetch=3, persistent=True, timeout=5)
    assert alone.multiprocessing_context is None
    assert epochs(alone, 1) == [[[1]]]


def test_spawn_stands_in_where_forkserver_is_missing(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    assert make_loader([1], 1, workers=1).multiprocessing_context.get_start_method() == "spawn"


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "dataset", [list(range(23)), stream_of(lambda: range(23))], ids=["rows", "stream"]
)
def test_workers_change_no_batch_in_any_epoch(dataset, persistent):
    alone = epochs(make_loader(dataset, 4, shuffle=True))
    assert alone == epochs(make_loader(dataset, 4, shuffle=True, workers=3, persistent=persistent))
    assert alone[0] != alone[1]
    assert sorted(flat(alone[1])) == list(range(23))
    assert alone != epochs(make_loader(dataset, 4, shuffle=True, seed=1))


def test_a_stream_that_splits_itself_loses_no_row():
    def rows():
        worker = get_worker_info()
        return range(worker.id, 20, worker.num_workers)

    assert flat(epochs(make_loader(stream_of(rows), 3, workers=3))[0]) == list(range(20))


def test_a_hugging_face_stream_loses_no_row():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"n": range(20)}).to_iterable_dataset(num_shards=4)
    loader = make_loader(stream, 3, workers=2)
    assert flat(batch["n"].tolist() for batch in loader) == list(range(20))


def test_a_stream_that_shuffles_itself_does_so_alike_in_every_worker():
    stream = stream_of(
        lambda: np.random.permutation(random.sample(torch.randperm(30).tolist(), 30))
    )
    before = random.getstate()
    alone = epochs(make_loader(stream, 4))
    assert random.getstate() == before
    assert alone == epochs(make_loader(stream, 4, workers=3))
    assert sorted(flat(alone[0])) == list(range(30))


def test_workers_draw_their_own_repeatable_random_numbers():
    noise = computed(4, lambda _: torch.tensor([random.random(), np.random.rand(), torch.rand(())]))

    def draws(rank):
        sampler = ShardSampler(noise, rank=rank, ranks=2)
        return flat(flat(flat(epochs(make_loader(noise, 1, sampler=sampler, workers=2)))))

    first = draws(0)
    assert first == draws(0)
    assert len({*first, *draws(1)}) == 2 * len(first)


@pytest.mark.parametrize("iterable", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_share_any_length_in_equal_numbers_of_batches(iterable, drop_last):
    for ranks, size in itertools.product([1, 2, 3, 8], [1, 2, 5]):
        for count in range(ranks, 2 * ranks * size + 3):
            data = stream_of(lambda count=count: range(count)) if iterable else list(range(count))
            samplers = [ShardSampler(data, rank=rank, ranks=ranks) for rank in range(ranks)]
            loaders = [make_loader(data, size, sampler=s, drop_last=drop_last) for s in samplers]
            shares = [epochs(loader, 1)[0] for loader in loaders]
            seen = flat(flat(shares))
            assert len(set(seen)) == len(seen) == count - drop_last * (count % (ranks * size))
            assert len({len(share) for share in shares}) == 1
            assert all(1 <= len(batch) <= max(size, 2) for batch in flat(shares))
            assert iterable or len(loaders[0]) == len(shares[0])


@pytest.mark.parametrize(
    "dataset", [list(range(23)), stream_of(lambda: range(23))], ids=["rows", "stream"]
)
def test_set_epoch_reaches_persistent_workers(dataset):
    sampler = ShardSampler(dataset, rank=1, ranks=2)
    loader = make_loader(dataset, 4, sampler=sampler, workers=2, persistent=True)
    first, again = epochs(loader)
    sampler.set_epoch(1)
    assert first == again != epochs(loader, 1)[0]


def test_many_small_tensors_and_views_of_a_large_one_reach_the_workers():
    large = torch.arange(2.0**19).view(512, -1)
    rows = [(torch.tensor(n), large[n]) for n in range(512)]
    ((numbers, views),) = make_loader(rows, 512, workers=1)
    assert numbers.tolist() == list(range(512))
    assert torch.equal(views, large)
    assert large.is_shared()


def test_workers_get_todays_variables_and_load_no_back_end(monkeypatch):
    names = ["KIT_TEST_VALUE", "PT_HPU_AUTOLOAD", "TORCH_DEVICE_BACKEND_AUTOLOAD"]
    monkeypatch.delenv("PT_HPU_AUTOLOAD", raising=False)
    loader = make_loader(computed(3, lambda n: int(os.environ[names[n]])), 3, workers=1)
    for value in (1, 2):
        monkeypatch.setenv("KIT_TEST_VALUE", str(value))
        assert epochs(loader, 1) == [[[value, 0, 0]]]
    assert "PT_HPU_AUTOLOAD" not in os.environ


def test_a_notebooks_classes_go_both_ways_and_workers_end_with_a_killed_owner():
    owner = python("""
        import collections, os, sys, time
        from kit.data import make_loader
        Batch = collections.namedtuple("Batch", "rows pid")
        class Squares:
            def __len__(self): return 4
            def __getitem__(self, n): return n * n
        collate = lambda rows: Batch(rows, os.getpid())
        loader = make_loader(Squares(), 4, workers=1, collate=collate, persistent=True, timeout=200)
        (batch,) = loader
        assert type(batch) is Batch and batch.rows == [0, 1, 4, 9]
        assert "transformers" not in sys.modules
        print(batch.pid, flush=True)
        time.sleep(300)
    """)
    with owner:
        try:
            worker = psutil.Process(int(owner.stdout.readline()))
        finally:
            owner.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while worker.is_running() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not worker.is_running()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_data_set_that_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent.*lock"):
        list(make_loader(computed(1, lambda _: lock.locked()), 1, workers=1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: make_loader([1], 0), "batch_size is 0"),
        (lambda: make_loader([1], 1, workers=-1), "workers is -1"),
        (lambda: make_loader([1], 1, start_method="forkservr"), "Did you mean 'forkserver'"),
        (lambda: make_loader([], 1, shuffle=True), "empty"),
        (lambda: make_loader(iter([1]), 1), "no data set"),
        (lambda: make_loader([1], 1, shuffle=True, sampler=[0]), "sampler decides"),
        (lambda: make_loader([1], 1, sampler=ShardSampler([1, 2])), "another data set"),
        (lambda: make_loader(stream_of(list), 1, sampler=[0]), "no indices"),
        (lambda: ShardSampler([1], rank=2, ranks=2), "no rank 2"),
        (lambda: ShardSampler([1], ranks=2), "Give both"),
        (
            lambda: list(make_loader(rows := [1], 1, sampler=ShardSampler(rows, rank=0, ranks=2))),
            "2 ranks cannot share 1 rows",
        ),
    ],
)
def test_bad_input_is_explained(call, words):
    with pytest.raises(InputError, match=words):
        call()
