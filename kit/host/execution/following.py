"""Runs a real job as it is, and keeps its run's reports current."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path

from kit import __version__
from kit.allowances import Allowance
from kit.errors import InputError, headline
from kit.host.execution.kitcopy import kit_copy
from kit.host.report import write_reports
from kit.isolation import ENTER_VARIABLE, HOOK_FOLDER
from kit.job.merging import merged
from kit.job.parts import FOLDER_VARIABLE, read_parts
from kit.machine import describe_machine
from kit.results import RunResult, Status

_SECONDS, _SHARE = 2, 0.003  # between two writings at least; of one core's time
_SECONDS_TO_SPREAD = 0.2  # of a signal that is sent to one process after another
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def follow(
    words: Sequence[str],
    folder: Path,
    allow: Sequence[Allowance],
    typed: str,
    tell: Callable[[str], None],
) -> tuple[int, RunResult | None]:
    """Return the job's exit status as a shell gives it, and the run if it could be written."""
    code = kit_copy()
    hook = code / "kit" / HOOK_FOLDER.relative_to(HOOK_FOLDER.parents[1])
    paths = filter(None, [str(hook), str(code), os.environ.get("PYTHONPATH")])
    variables = {FOLDER_VARIABLE: str(folder.resolve()), ENTER_VARIABLE: "kit.job.entering"}
    variables = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(paths)}
    started, began = datetime.now(timezone.utc).isoformat(timespec="seconds"), time.monotonic()
    machine, told = describe_machine(), set[str]()

    def write(status: int | None) -> RunResult | None:
        try:
            case = merged(read_parts(folder), _name(words), allow, status is not None, _end(status))
            seconds = round(time.monotonic() - began, 3)
            run = RunResult(1, __version__, started, seconds, typed, machine, cases=[case])
            write_reports(run, folder)
            news = [
                f"{c.name} failed. {c.detail}" for c in case.checks if c.status is Status.FAILED
            ]
        except Exception as error:  # which must never stop the job
            run, news = None, [f"Cannot write {folder}: {headline(error)}"]
        for line in news if status is None or not run else ():
            if line.split()[0] not in told:
                told.add(line.split()[0])
                tell(f"kit watch: {line}")
        return run

    try:
        job = subprocess.Popen(words, env=variables, close_fds=False)
    except OSError as error:
        raise InputError(
            f"Cannot start {words[0]}: {error.strerror}.",
            "Give the command as you would type it, as in `kit watch -- python train.py`.",
        ) from None
    with _passing_signals(job):
        while job.poll() is None:
            spent = time.process_time()
            write(None)
            pause = min((time.process_time() - spent) / _SHARE, (time.monotonic() - began) / 10)
            with suppress(subprocess.TimeoutExpired):
                job.wait(max(_SECONDS, pause))
        return (job.returncode if job.returncode >= 0 else 128 - job.returncode), write(
            job.returncode
        )


@contextmanager
def _passing_signals(job: subprocess.Popen[bytes]) -> Iterator[None]:
    """Have the job get each signal once: a second would cut short the checkpoint that it saves.

    A terminal or a scheduler signals all our processes. An idle one tells when that has happened.
    """

    def witness() -> subprocess.Popen[bytes]:
        return undo.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

    def pass_on(number: int, _frame: object) -> None:
        try:
            witnesses[-1].wait(_SECONDS_TO_SPREAD)
        except subprocess.TimeoutExpired:
            job.send_signal(number)
        else:
            witnesses.append(witness())

    with ExitStack() as undo:
        witnesses = [witness()]
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


def _name(words: Sequence[str]) -> str:
    modules = [after for word, after in pairwise(words) if word == "-m"]
    scripts = [Path(word).stem for word in words if word.endswith((".py", ".sh"))]
    return re.sub(r"[^\w.-]+", "-", [*scripts, *modules, Path(words[0]).name][0])


def _end(status: int | None) -> str | None:
    if not status:
        return None
    return f"The job exited with {status}." if status > 0 else f"Signal {-status} ended the job."
