"""`kit.watch(whole_run=True)`: the job's watcher around a block, and its run's folder."""

from __future__ import annotations

import gc
import json
import time
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path
from types import TracebackType

from kit.errors import InputError, headline
from kit.job.merging import merged
from kit.job.parts import read_parts
from kit.live import display, saving
from kit.live.block import drop_own_frames, require_alone
from kit.live.compiled import EarlierCompiled
from kit.live.job.watcher import JobWatcher
from kit.live.options import Options
from kit.live.ranks import from_first_rank, world
from kit.live.run import Run
from kit.replay.compiling.regions import REGIONS
from kit.results import CaseResult, to_json
from kit.textfiles import write_atomically

_PATIENCE = 30  # seconds, for the other ranks' last parts


class JobBlock:
    def __init__(self, options: Options) -> None:
        self._options, self._open = options, ExitStack()

    def __enter__(self) -> Run:
        __tracebackhide__ = True
        require_alone()
        self._started, self._rank = datetime.now(timezone.utc), world()[0]
        self._folder = Path(from_first_rank(self._new_folder))
        self._run, self._watcher = Run(self._options), JobWatcher(self._folder, self._write)
        self._run.folder = self._folder
        self._open.callback(REGIONS.clear)
        self._open.callback(self._watcher.compiler.detach)
        self._open.callback(self._watcher.end_job)
        self._watcher.__enter__()
        earlier = EarlierCompiled(self._watcher.compiler)
        self._watcher.enter_context(earlier.listening(gc.get_objects()))
        return self._run

    def __exit__(
        self, _kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        drop_own_frames(frames)
        self._open.close()
        is_crash = error is not None and not (isinstance(error, SystemExit) and not error.code)
        crash = f"The block raised {headline(error).rstrip('.: ')}." if error and is_crash else None
        deadline = time.monotonic() + _PATIENCE * (not crash)
        while time.monotonic() < deadline and not all(
            p.has_ended for p in read_parts(self._folder)
        ):
            time.sleep(0.05)
        case = self._write(True, crash)
        self._run.finish(case, self._rank == 0, is_told=is_crash or display.is_notebook())
        if self._rank == 0:
            display.show(case, None)

    def _new_folder(self) -> str:
        stamp = self._started.strftime("%Y%m%d-%H%M%S-%f")
        folder = self._options.out or Path("outputs", stamp)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise InputError(f"{folder} is not an empty folder.", "Choose a new one.")
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder}: {error.strerror}.", "Name another folder in `out`."
            ) from None
        return str(folder.resolve())

    def _write(self, is_over: bool = False, crash: str | None = None) -> CaseResult:
        options, parts = self._options, read_parts(self._folder)
        if is_over and not parts:  # nothing could be written
            parts = [self._watcher.reporter.part()]
        case = merged(parts, options.name, options.allow, is_over, crash)
        if world()[0] == 0 == self._rank:
            try:
                text = json.dumps(to_json(saving.run_of(case, self._started)), indent=1)
                write_atomically(self._folder / "results.json", [text])
                write_atomically(self._folder / "index.html", [display.as_page(case)])
            except OSError as error:
                case.warnings.append(f"Cannot write to {self._folder}: {error.strerror}.")
        return case
