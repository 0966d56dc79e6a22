import os
import sys
import threading
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from kit.checks import loading
from kit.data import make_loader
from kit.results import Status

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROWS = list(range(12))


def verdicts(make, device, timeout=200):
    alone = {"rows": loading.read_loader(partial(make, 0), device)}
    helped = {"rows": loading.read_loader(partial(make, 2), device, timeout=timeout)}
    checks = (
        loading.same_batches(alone, helped),
        loading.not_forked(helped),
        loading.workers_exit(helped),
    )
    assert loading.plot_start_methods(helped).png
    return {check.name: check for check in checks if check.status is not Status.PASSED}


@pytest.fixture
def needs_the_driver(tmp_path, monkeypatch):
    """Rows that take a driver's lock, which in this process one of the driver's threads holds."""
    (tmp_path / "busy_driver.py").write_text("import threading\nlock = threading.Lock()\n")
    monkeypatch.syspath_prepend(tmp_path)
    import busy_driver

    held, done, owner = threading.Event(), threading.Event(), os.getpid()

    def hold():
        with busy_driver.lock:
            held.set()
            done.wait()

    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if os.getpid() != owner:
                with busy_driver.lock:
                    pass
            return index

    threading.Thread(target=hold, daemon=True).start()
    held.wait()
    yield Rows()
    done.set()
    del sys.modules["busy_driver"]


def test_fork_hangs_on_a_drivers_lock_and_is_reported(needs_the_driver, cpu):
    def make(workers):
        return make_loader(needs_the_driver, 2, workers=min(workers, 1), start_method="fork")

    failed = verdicts(make, cpu, timeout=1)
    assert set(failed) == {"same-batches", "not-forked"}
    assert "start method: fork" in failed["not-forked"].detail
    assert "timed out" in failed["not-forked"].findings[0].exception


def test_forkserver_passes_beside_the_same_lock(needs_the_driver, cpu):
    assert not verdicts(lambda workers: make_loader(needs_the_driver, 2, workers=workers), cpu)


def test_a_fork_that_happens_to_work_still_fails(cpu):
    failed = verdicts(lambda n: make_loader(ROWS, 2, workers=n, start_method="fork"), cpu)
    assert set(failed) == {"not-forked"}
    assert failed["not-forked"].measured == 4


def test_no_workers_prove_nothing(cpu):
    assert "No worker" in verdicts(lambda _: make_loader(ROWS, 2), cpu)["not-forked"].detail


def test_a_stream_that_each_worker_repeats_fails(cpu):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(12))

    def make(workers):
        context = make_loader(ROWS, 1, workers=workers).multiprocessing_context
        return DataLoader(Stream(), 2, num_workers=workers, multiprocessing_context=context)

    assert set(verdicts(make, cpu)) == {"same-batches"}


def test_one_changed_value_fails(cpu):
    def collate(rows):
        return {
            "x": torch.tensor(rows) + (rows[0] == 4 and bool(torch.utils.data.get_worker_info()))
        }

    failed = verdicts(lambda n: make_loader(ROWS, 2, workers=n, collate=collate), cpu)
    assert [finding.measured for finding in failed["same-batches"].findings] == [1, 1]


def test_workers_that_stay_fail(cpu, monkeypatch):
    monkeypatch.setattr(loading, "_EXIT_SECONDS", 0.5)
    leaked = []

    def make(workers):
        leaked.append(make_loader(ROWS, 2, workers=workers, persistent=True))
        return leaked[-1]

    failed = verdicts(make, cpu)
    assert set(failed) == {"workers-exit"}
    assert failed["workers-exit"].measured == 2
