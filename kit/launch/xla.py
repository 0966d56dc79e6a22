"""Data-parallel training through `torch_xla.launch`, in a supervised child process."""

from __future__ import annotations

import os
import pickle
import re
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from kit.checks.recipe import Recipe
from kit.checks.replicas import Replica, ReplicaRun, TrainLoop
from kit.devices import Device, open_device
from kit.errors import InputError
from kit.launch.process import DEADLINE_SECONDS, Ended, run_supervised
from kit.launch.survey import SurveyedDevice, survey
from kit.teardown import describe_status, judge_exit, read_tracebacks

WORK_DONE = "This replica's work is done."
_POOL_SIZE = "XLA_THREAD_POOL_SIZE"


@dataclass
class Job:
    device: str
    recipe: Recipe
    train: TrainLoop
    batches: list[Any]
    held_out: list[Any]
    checked_steps: int


class XlaLauncher:
    """Starts a replica on every device, of which there must be `at_least`. It takes none itself."""

    def __init__(self, device: str, at_least: int = 4) -> None:
        if at_least < 2:
            raise InputError(f"replicas is {at_least}.", "Data parallelism needs 2 or more.")
        # This process computes the references, and Hugging Face must not bring XLA into it.
        open_device("cpu")
        self.device: SurveyedDevice
        self.device, self.replicas = survey(device, at_least, _count_devices)

    def __repr__(self) -> str:
        return f"{self.device!r}, replicas: {self.replicas}"

    def run(
        self,
        recipe: Recipe,
        train: TrainLoop,
        batches: Iterable[Any],
        held_out: Iterable[Any],
        *,
        checked_steps: int = 6,
        seconds: float = DEADLINE_SECONDS,
    ) -> ReplicaRun:
        """Each replica runs `train(model, optimizer, batches, device)`, which yields each loss.

        `batches` are global: replica r must take the r-th of equal, consecutive parts of each.
        """
        job = Job(self.device.name, recipe, train, list(batches), list(held_out), checked_steps)
        self._require_equal_shares(job.batches)
        # Made here and carried along: replicas that are threads would share one random generator.
        _ = recipe.initial_model
        with tempfile.TemporaryDirectory(prefix="kit-replicas-") as name:
            folder = Path(name)
            (folder / "job").write_bytes(cloudpickle.dumps(job))
            ended = run_supervised(
                [sys.executable, "-m", "kit.launch.xla_worker", folder],
                environment=self._environment(),
                seconds=seconds,
                work_is_done=lambda: len(list(folder.glob("*.replica"))) >= self.replicas,
            )
            replicas = self._collect(folder, ended)
        for replica in replicas:
            for sentence in replica.workarounds:
                self.device.report_workaround(sentence)
        teardown = ended.output.partition(WORK_DONE)[2]
        clean_exit = judge_exit(ended.status, teardown, ended.leftovers)
        output = ended.output.replace(f"{WORK_DONE}\n", "")
        return ReplicaRun(
            recipe, self.device, job.batches, job.held_out, replicas, clean_exit, output
        )

    def _environment(self) -> dict[str, str]:
        variables = os.environ | self.device.facts.variables
        needed = 2 * self.replicas  # one for a replica's step, and one for its loader's copies
        if int(variables.get(_POOL_SIZE) or os.cpu_count() or 1) < needed:
            variables[_POOL_SIZE] = str(needed)
            self.device.report_workaround(
                f"{_POOL_SIZE} is raised to {needed}: torch_xla's default is a thread for each "
                "core, and with fewer threads than replicas a collective never completes."
            )
        return variables

    def _require_equal_shares(self, batches: list[Any]) -> None:
        for rows in {len(tensor) for batch in batches for tensor in batch.values()}:
            if rows % self.replicas:
                raise InputError(
                    f"A batch of {rows} rows cannot be shared equally by {self.replicas} replicas.",
                    f"Use a batch_size that is a multiple of {self.replicas}.",
                )

    def _collect(self, folder: Path, ended: Ended) -> list[Replica]:
        """Too few replicas from a launcher that ended well are for `ranks-agree` to judge."""
        replicas = [pickle.loads(path.read_bytes()) for path in folder.glob("*.replica")]
        if replicas and (ended.status == 0 or len(replicas) >= self.replicas):
            return sorted(replicas, key=lambda replica: replica.report.rank)
        print(ended.output, file=sys.stderr)
        errors = [path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.error"))]
        # XLA's own abort, of which Python sees only a broken pool.
        errors += re.findall(r"^(?:\S+ \S+ F |F\d{4} ).*", ended.output, re.MULTILINE)
        errors += [found.exception for found in read_tracebacks(ended.output)[-1:]]
        raise RuntimeError(
            f"{len(replicas)} of {self.replicas} replicas finished, and the launcher "
            f"{describe_status(ended.status)}. {next(filter(None, errors), '')}".strip()
        )


def _count_devices(device: Device) -> int:
    if device.torch_device.type != "xla":
        raise InputError(
            f"torch_xla's launcher cannot start replicas on {device.name}.",
            "Use xla-cpu or xla-tpu.",
        )
    import torch_xla.runtime

    return int(torch_xla.runtime.addressable_runtime_device_count())
