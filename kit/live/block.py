"""The `with` block: it starts the watcher, and at its end turns what that saw into a run."""

from __future__ import annotations

import gc
import linecache
import sys
import weakref
from contextlib import ExitStack
from types import TracebackType

from kit.checks.outcome import Outcome
from kit.errors import InputError, KitError, headline, passes_on
from kit.live import display
from kit.live.case import case_of
from kit.live.concluding import Concluded, conclude
from kit.live.options import Options
from kit.live.ranks import refuse_xla_replica
from kit.live.run import Run
from kit.live.watcher import BlockWatcher
from kit.replay.compiling.regions import REGIONS
from kit.watcher.recorder import OPEN


class Block:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._open: list[tuple[Run, BlockWatcher]] = []  # at most one

    def __enter__(self) -> Run:
        __tracebackhide__ = True
        require_alone()
        run, watcher = Run(self._options), BlockWatcher(self._options.plan, self._options.device)
        with ExitStack() as on_failure:
            on_failure.callback(watcher.close)
            self._open.append((run, watcher.__enter__()))
            on_failure.pop_all()
        return run

    def __exit__(
        self, _kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        run, watcher = self._open.pop()
        is_first = watcher.rank == 0
        crash = None if isinstance(error, SystemExit) and not error.code else error
        drop_own_frames(frames)
        try:
            found = self._conclude(watcher, crash)
        except KeyboardInterrupt as interrupt:
            found, crash = Concluded(Outcome()), interrupt
        finally:
            left = weakref.ref(watcher)
            del watcher
            REGIONS.clear()  # whose values may hold their keys
            gc.collect()  # the copies of the weights are large, and in cycles
            if left():  # as when native code held it, for something that has only now gone
                gc.collect()
        if crash is not None:
            found.outcome.error = KitError(f"The block raised {headline(crash).rstrip('.: ')}.")
        case = case_of(found, self._options, run.seconds)
        is_told = crash is not None or display.is_notebook()
        run.finish(case, is_first, is_told, found.files, found.excerpts)
        if is_first:
            display.show(case, found.files)
        if crash is not None and error is None:  # the replay was interrupted
            raise crash

    def _conclude(self, watcher: BlockWatcher, crash: BaseException | None) -> Concluded:
        with ExitStack() as undo:
            undo.callback(watcher.compiler.detach)
            with ExitStack() as closing:
                closing.callback(watcher.close)
                if crash is None:
                    watcher.finish_last_step()
            if crash is not None and watcher.sharding.team.size > 1:
                watcher.sharding.team.leave()  # the others may be in the loop, or wait for this one
                return Concluded(Outcome())
            if isinstance(crash, KeyboardInterrupt) and watcher.has_evidence:
                print("kit.watch: replaying. Interrupt again to skip that.", file=sys.stderr)
            return conclude(watcher, self._options)


def require_alone() -> None:
    __tracebackhide__ = True
    refuse_xla_replica()
    if OPEN:  # torch's hooks are the whole process's
        raise InputError(
            "The kit is already watching this process, in an outer kit.watch block or under "
            "`kit run` or `kit watch`.",
            "That checks all that trains here: remove the inner block, or put it after the "
            "outer one.",
        )


def drop_own_frames(frames: TracebackType | None) -> None:
    """Make a traceback read as it would unwatched, unless the kit itself has raised."""
    entries = []
    while frames:
        entries.append(frames)
        frames = frames.tb_next
    own = [e for e in entries[1:] if e.tb_frame.f_globals.get("__name__", "").startswith("kit.")]
    if own:
        code = own[-1].tb_frame.f_code
        if passes_on(code.co_name, linecache.getline(code.co_filename, own[-1].tb_lineno)):
            kept = [entry for entry in entries if entry not in own]
            for entry, following in zip(kept, [*kept[1:], None], strict=True):
                entry.tb_next = following
