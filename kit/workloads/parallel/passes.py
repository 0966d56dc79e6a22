"""One rank's side of a job: each pass trains it anew under a watcher."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kit.checks import table
from kit.checks.outcome import Outcome
from kit.checks.purposes import Checking, watcher_for
from kit.errors import AbsentError, KitError
from kit.launch.rank import Rank
from kit.replay import compiled
from kit.replay.loop.step import apart
from kit.results import UNCOMPILED, Status
from kit.tensors import count_rows
from kit.watcher import description
from kit.watcher.evidence import Epoch, Evidence, RowIds, Single, World
from kit.watcher.plan import BUDGET_SECONDS, Plan
from kit.watcher.resumed import Start
from kit.workloads.parallel.ids import without_ids
from kit.workloads.parallel.job import Batches, Job, Setup
from kit.workloads.parallel.watching import JobWatcher

SAVED_AT = 2
# After a checkpoint or with SGD. Two, since a stale gradient or weight shows only in the second.
FURTHER_STEPS = 2
_FURTHER = Plan(checked_steps=list(range(1, FURTHER_STEPS + 1)), timed_steps=0, operators=False)
_MOST_SKIPPED = 20  # by a loss scaler, which halves 2**16 each time
_BUSY = 0.2  # of a core


@dataclass
class Kept:
    """What a rank returns. Only rank 0 has the outcome, which is that of all ranks."""

    outcome: Outcome = field(default_factory=Outcome)
    batches: list[Batches] = field(default_factory=list)  # of the steps after the checkpoint
    starts: dict[int, Start] = field(default_factory=dict)  # by step


class _Pass:
    """Make the model anew, and take steps until the watcher has seen enough."""

    watcher: Checking

    def __init__(self, job: Job, plan: Plan, rank: Rank, setup: Setup | None = None) -> None:
        if plan.backend == UNCOMPILED or plan.purpose != "check":
            job = replace(job, compile=None)
        self.job, self.rank, self.setup = job, rank, setup or Setup(job.micro_batches)
        self.first_steps: list[Batches] = []
        self._is_over = False
        if plan.purpose == "check":
            self.watcher = self.checking = JobWatcher(plan, rank, self._stop, job, self.setup)
        else:
            self.watcher = watcher_for(plan, rank.device, self._stop, rank.team)

    def prepare(self, model_made: Callable[[Any], None] = lambda _: None) -> Any:
        job, device = self.job, self.rank.device
        self.rank.progress("making the model")
        device.seed(job.seed)
        model_made(model := job.make_model(job.layers).train())
        if job.compile:
            compiled.start_afresh()
            job.compile(model, device.compile_backend())
        training = job.prepare(model, device, self.setup)
        device.seed(job.seed + 1 + self.rank.rank)  # or all would drop the same values
        return training

    def train(
        self, training: Any, steps: Iterable[Batches], after: Callable[[int], None] = lambda _: None
    ) -> None:
        device = self.rank.device
        for number, batches in enumerate(steps, 1):
            self.rank.progress(f"step {number}")
            self.first_steps += [batches] if number <= SAVED_AT + FURTHER_STEPS else []
            self.job.train_step(training, device.prepare_batch(batches), device)
            after(number)
            if self._is_over:
                return

    def require_evidence(self) -> None:
        if not self.watcher.has_evidence:
            raise KitError(
                f"The job took {self.watcher.taken} optimizer step(s), and none was checked.",
                "In fp16 the loss scaler skips a step whose gradients overflow. Use more steps.",
            )

    def conclude(self) -> Outcome:
        self.require_evidence()
        with _counting_as_progress(self.rank):
            outcome = self.watcher.conclude("the job")
        return Outcome() if self.rank.rank else outcome

    def _stop(self) -> None:
        self._is_over = True


def train(job: Job, world: World, checkpoint: Path | None, plan: Plan, rank: Rank) -> Kept:
    """Make the first run: all epochs, with a checkpoint on the way, and then two steps with SGD."""
    kept, single = _train_all(job, world, checkpoint, plan, rank)
    plain = _train_plainly(job, replace(_FURTHER, backend=plan.backend), kept.batches, rank)
    single.parities["SGD"] = plain.parities[""]
    single.windows, single.gaps = single.windows + plain.windows, single.gaps + plain.gaps
    evidence = Evidence(rank.device, rank.team, single=single)
    check = apart(lambda: table.run_one("matches-single", evidence))
    kept.outcome.checks = [check if c.name == check.name else c for c in kept.outcome.checks]
    return replace(kept, batches=kept.batches[SAVED_AT:] if checkpoint else [])


def train_again(job: Job, plan: Plan, rank: Rank) -> Kept:
    """Make a run for something that the first left open."""
    whole, losses = _train_whole_model(job, plan, rank)
    run = _Pass(job, plan, rank)
    if losses:
        run.checking.more_losses = losses
    with run.watcher:
        run.train(run.prepare(), _steps(job, []))
    return Kept(_joined(run.conclude(), whole))


def resume(job: Job, setup: Setup, steps: list[list[Batches]], folder: Path, rank: Rank) -> Kept:
    """Load the checkpoint, and take these `steps`, which are by rank."""
    assert job.load
    run = _Pass(job, _FURTHER, rank, setup)
    with run.watcher:
        training = run.prepare()
        with run.watcher.pause_recording():
            job.load(training, folder, setup)
        run.train(training, steps[rank.rank])
    return Kept(run.conclude(), starts={} if rank.rank else run.checking.starts)


def _train_all(
    job: Job, world: World, checkpoint: Path | None, plan: Plan, rank: Rank
) -> tuple[Kept, Single]:
    whole, losses = _train_whole_model(job, plan, rank)
    run, epochs = _Pass(job, plan, rank), list[Epoch]()
    watcher = run.checking

    def save(step: int) -> None:
        if job.save and checkpoint and step == SAVED_AT:
            with watcher.pause_recording():
                job.save(training, checkpoint)
                _share(checkpoint, rank)

    with watcher:
        training = run.prepare(watcher.must_start_from)
        run.train(training, _steps(job, epochs), save)
        run.require_evidence()
        watcher.compare_final_weights()
    sizes, hosts = zip(*rank.team.gather((rank.world_size, rank.host), "world"), strict=True)
    watcher.more_losses = losses
    watcher.parts = {
        "world": replace(world, sizes=list(sizes), hosts=list(hosts)),
        "row_ids": _row_ids(job, epochs, rank),
    }
    if job.save:
        watcher.parts["reloaded"] = AbsentError("resume judges the checkpoint of these ranks.")
    kept = Kept(
        _joined(run.conclude(), whole), run.first_steps, {} if rank.rank else watcher.starts
    )
    return kept, watcher.evidence.single


def _train_plainly(job: Job, plan: Plan, steps: list[Batches], rank: Rank) -> Single:
    run = _Pass(replace(job, save=None), plan, rank, Setup(job.micro_batches, plain=True))
    with run.watcher:
        repeated = itertools.islice(itertools.cycle(steps), FURTHER_STEPS + _MOST_SKIPPED)
        run.train(run.prepare(), repeated)
    run.require_evidence()
    with _counting_as_progress(rank):
        return run.watcher.gather().single


def _train_whole_model(job: Job, plan: Plan, rank: Rank) -> tuple[Outcome, dict[str, float]]:
    """Time and sample it, if only its first layers are checked and the plan is timed.

    Return its losses too.
    """
    if not (job.layers and plan.timed_steps):
        return Outcome(), {}
    sampled = Plan(
        checked_steps=0 if job.compile else FURTHER_STEPS,  # compiled code has no blocks
        timed_steps=plan.timed_steps,
        to_end=True,
        operators=False if job.compile else plan.operators,
        budget_seconds=BUDGET_SECONDS,
        backend=plan.backend,
    )
    run = _Pass(replace(job, layers=None, save=None), sampled, rank)
    with run.watcher:
        run.train(run.prepare(), _steps(job, []))
    outcome = run.conclude() if run.watcher.has_evidence else Outcome()
    rows = count_rows(run.first_steps[0])
    outcome.timing = description.timing(rank.team, run.watcher.timer.steps, rows)
    losses = sorted(run.watcher.losses.by_step().items())
    return outcome, {f"the whole model's loss at step {step}": loss for step, loss in losses}


def _joined(cut: Outcome, whole: Outcome) -> Outcome:
    """Give the first layers' outcome the whole model's speed, and what did not pass there."""
    wrong = {
        check.name: replace(check, detail=f"In the whole model: {check.detail}")
        for check in whole.run_checks("replay")
        if check.status in (Status.FAILED, Status.ERROR)
    }
    checks = [c if c.status is Status.FAILED else wrong.get(c.name, c) for c in cut.checks]
    blocks = {key: seen for key, seen in whole.observed.items() if key == "replayed blocks"}
    timing = whole.timing or cut.timing
    return replace(cut, checks=checks, timing=timing, observed=cut.observed | blocks)


def _steps(job: Job, epochs: list[Epoch]) -> Iterator[Batches]:
    remaining = without_ids(job.epochs(), epochs)
    while len(batches := list(itertools.islice(remaining, job.micro_batches))) == job.micro_batches:
        yield batches


def _row_ids(job: Job, trained: list[Epoch], rank: Rank) -> RowIds:
    read = {"rows": trained}
    if job.stream:
        for number, _ in enumerate(without_ids(job.stream(), read.setdefault("stream", [])), 1):
            rank.progress(f"batch {number} of the stream")
    return RowIds(job.rows, {name: rank.team.gather(own, name) for name, own in read.items()})


@contextmanager
def _counting_as_progress(rank: Rank) -> Iterator[None]:
    """Report progress while the processor is busy: a replay may outlast Ray's `stall_timeout`."""
    done = threading.Event()

    def report() -> None:
        seconds = time.process_time()
        while not done.wait(1):
            before, seconds = seconds, time.process_time()
            if seconds - before > _BUSY:
                rank.progress("the comparisons")

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _share(folder: Path, rank: Rank) -> None:
    """Give each node the files that the others wrote, so that they need no common disk."""
    rank.team.gather(None, "saved")
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    lists = rank.team.gather(names, "files")
    for name in sorted(set.union(*lists) - set.intersection(*lists)):
        owner = next(number for number, held in enumerate(lists) if name in held)
        path = folder / name
        content = rank.team.gather(path.read_bytes() if owner == rank.rank else None, name)[owner]
        if name not in names and rank.is_first_here:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    rank.team.gather(None, "shared")
