"""`make test-cuda`. It needs torch, transformers and pytest, and with --device cpu no GPU."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cuda import jobs

_FORKS = multiprocessing.get_context("forkserver")
_SECONDS = 900
_MOST_AT_ONCE = 12  # each holds a context on the GPU


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", choices=("cuda", "cpu"))
    parser.addoption("--seed", default="0", help="of the scripts' weights and data")


@pytest.fixture(scope="session")
def device(pytestconfig):
    name = pytestconfig.option.device
    os.environ.update(
        OMP_NUM_THREADS="1",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # or a fork would be left without CUDA
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        GLOO_SOCKET_IFNAME="lo",
        PYTHONPATH=os.pathsep.join([str(jobs.ROOT), *sys.path]),
        **({"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if name == "cpu" else {}),
    )
    _FORKS.set_forkserver_preload(["torch._dynamo", "kit.live", "transformers.trainer"])
    if problem := in_fork(jobs.why_absent, name):
        pytest.exit(f"Nothing was tested on {name}. {problem}", 1)
    return name


def in_fork(function, *arguments):
    ours, theirs = _FORKS.Pipe()
    process = _FORKS.Process(target=jobs.answer, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        assert ours.poll(_SECONDS), f"{arguments} took over {_SECONDS} s."
        value, problem = ours.recv()
    finally:
        process.kill()
        process.join()
    assert not problem, problem
    return value


@pytest.fixture(scope="session")
def _under_way(request, device):
    """Start the job of every chosen test at once, since each is mostly work for the host."""
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE))
    seed, started = request.config.option.seed, {}
    for item in request.session.items:
        if job := getattr(item, "callspec", None) and item.callspec.params.get("job"):
            started[item] = pool.submit(in_fork, job, device, seed)
    yield started
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def done(request, job, _under_way):
    """What the test's parameter `job` returned, in a process of its own."""
    value = _under_way[request.node].result()
    if isinstance(value, jobs.Absent):
        pytest.skip(value)
    return value
