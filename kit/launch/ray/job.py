"""Run TorchTrainer once, in Ray's driver, to a result or a named cause."""

from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.util.queue import Empty, Queue

from kit.devices import device_class
from kit.errors import InputError, KitError
from kit.launch.channel import parent_folder
from kit.launch.child import send_progress
from kit.launch.monitor import RankMonitor
from kit.launch.ray import packages as ray_packages
from kit.launch.ray import placement as ray_placement
from kit.launch.ray import worker as ray_worker
from kit.launch.ray.placement import Node
from kit.launch.ray.worker import RayRequest, WorkerResult
from kit.private.ray import available_resources_per_node

NODE_ID = "ray.io/node-id"
# An earlier job's resources come back within a few seconds.
_BUSY_SECONDS = 30
_SECONDS_TO_NOTICE = 10  # for Ray, that a worker has died


def living_nodes() -> list[Node]:
    free = available_resources_per_node()
    return [
        Node(n["NodeID"], n["NodeManagerAddress"], n["Resources"], free.get(n["NodeID"], {}))
        for n in ray.nodes()
        if n["Alive"]
    ]


def run_job(request: RayRequest) -> list[WorkerResult]:
    resource = device_class(request.device).ray_resource
    if resource == "TPU":  # declaring it makes Ray query the cloud's metadata service
        raise InputError("The Ray workloads do not run on TPUs.", "Use another workload.")
    needs = {"CPU": 1.0} | ({resource: 1.0} if resource else {})
    ray_placement.require_resource(living_nodes(), resource)
    places = _wait_for_room(request, needs)
    here = {NODE_ID: ray.get_runtime_context().get_node_id()}
    mailbox = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    trainer = _make_trainer(request, needs, places, mailbox)
    return _collect(request, ThreadPoolExecutor(1).submit(trainer.fit), mailbox)


def _wait_for_room(request: RayRequest, needs: dict[str, float]) -> list[Node]:
    ray_placement.place(living_nodes(), needs, request.ranks, request.nodes, busy=False)
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with suppress(KitError):
            return ray_placement.place(living_nodes(), needs, request.ranks, request.nodes)
        time.sleep(0.5)
    return ray_placement.place(living_nodes(), needs, request.ranks, request.nodes)


def _make_trainer(
    request: RayRequest, needs: dict[str, float], places: list[Node], mailbox: Queue
) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig

    from kit.launch.ray.backend import AttachedTrainer, PreparedConfig

    function = request.function
    packages = ray_packages.installed()
    assignment = ray_worker.Assignment(
        request.device, packages, request.import_path, request.wants_records, mailbox
    )
    return AttachedTrainer(
        lambda: ray_worker.work(assignment, function),
        torch_config=PreparedConfig(
            backend=device_class(request.device).process_group_backend,
            # Later than our own deadline, whose error says more.
            timeout_s=int(min(request.stall_timeout, 1e6)) + 600,
            assignment=assignment,
            meeting_file=str(parent_folder() / "rendezvous") if request.is_private else None,
        ),
        scaling_config=ScalingConfig(
            num_workers=request.ranks,
            use_gpu="GPU" in needs,
            resources_per_worker=needs,
            label_selector=[{NODE_ID: node.id} for node in places],
        ),
        run_config=RunConfig(
            storage_path=str(parent_folder() / "results"),
            # A retry would hide the fault that we are here to find.
            failure_config=FailureConfig(
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )


def _collect(request: RayRequest, fit: Future[Any], mailbox: Queue) -> list[WorkerResult]:
    monitor, shown = RankMonitor(request.ranks, request.stall_timeout, time.monotonic()), ""

    def receive() -> list[Any]:
        nonlocal shown
        first = monitor.beats.get(0)
        if shown != (text := f"Rank 0: {first.progress}" if first else "Starting the ranks"):
            send_progress(shown := text)
        with suppress(Empty):
            return [mailbox.get(timeout=0.2), *mailbox.get_nowait_batch(mailbox.qsize())]
        return []

    explain_end = partial(_explain_end, fit, monitor)
    results = monitor.wait(receive, fit.done, explain_end, _SECONDS_TO_NOTICE)
    if not wait([fit], min(request.stall_timeout, 1e6)).done:
        raise KitError("Every rank finished, but Ray Train does not end.", "See the log.")
    if fit.exception():
        raise explain_end()
    return results


def _explain_end(fit: Future[Any], monitor: RankMonitor) -> KitError:
    error = fit.exception()
    if failures := getattr(error, "worker_failures", {}):
        return monitor.death({rank: _reason(failure) for rank, failure in failures.items()})
    if monitor.errors:
        return monitor.first_error(time.monotonic())
    return KitError(f"Ray Train failed before ranks {monitor.running} finished: {error}")


def _reason(failure: Exception) -> str:
    """Return the last line of Ray's message, which says how the process ended."""
    text = str(getattr(failure, "health_check_failure", failure))
    return f"Ray says: {text.strip().splitlines()[-1]}" if text.strip() else ""
