"""A launcher as a supervised child process of the kernel."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kit.isolation import Isolation
from kit.supervision import Exit, Supervised, private_folder

DEADLINE_SECONDS = 3600.0
TEARDOWN_SECONDS = 120.0
_KEPT_BYTES = 16 * 2**20  # checks read this output, so far more is kept than of a kernel's
_KIT_FOLDER = str(Path(__file__).resolve().parents[2])


def run_supervised(
    command: Sequence[str | Path],
    *,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    seconds: float = DEADLINE_SECONDS,
    work_is_done: Callable[[], bool] = lambda: False,
    teardown_seconds: float = TEARDOWN_SECONDS,
    isolation: Isolation | None = None,
) -> Exit:
    """Once `work_is_done()`, the command has `teardown_seconds` left."""
    with start_supervised(command, environment, seconds, folder, isolation) as process:
        while not process.wait(0.1):
            if work_is_done():
                process.wait(teardown_seconds)
                break
    return process.stop()


@contextmanager
def start_supervised(
    command: Sequence[str | Path],
    environment: Mapping[str, str] | None,
    seconds: float,
    folder: Path | None = None,
    isolation: Isolation | None = None,
) -> Iterator[Supervised]:
    """The command can import this kit."""
    variables = dict(os.environ if environment is None else environment)
    paths = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)), _KIT_FOLDER]
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    variables["PYTHONUNBUFFERED"] = "1"  # or a crash loses the last lines
    with ExitStack() as held:
        argv: Sequence[object] = command
        if isolation:
            argv, variables = isolation.command(command, variables)
        scratch = isolation.folder if isolation else held.enter_context(private_folder())
        process = Supervised(argv, variables, scratch, seconds, folder or Path.cwd(), _KEPT_BYTES)
        try:
            yield process
        finally:
            process.stop()
