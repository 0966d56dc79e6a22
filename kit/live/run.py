"""What a watched block showed."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from kit.errors import InputError
from kit.live import display, saving
from kit.live.options import Options
from kit.records import RECORDS_VARIABLE
from kit.results import CaseResult, Check, Status
from kit.secrets import Secrets
from kit.wording.text import marked_row


class Run:
    """Hold the checks of a block, once it has ended. It is true only if the block passed.

    with kit.watch() as run:
        train()
    print(run)  # the table
    """

    def __init__(self, options: Options) -> None:
        self.folder: Path | None = None  # that a whole run has kept current
        self._options = options
        self._started, self._began = datetime.now(timezone.utc), time.monotonic()
        self._case: CaseResult | None = None
        self._files: Path | None = None
        self._excerpts: list[str] = []
        self._is_first_rank = True
        self._unasked: weakref.finalize[..., Run] | None = None

    def assert_ok(self) -> None:
        """Raise an AssertionError if a check failed or is an error, or too little was checked."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(display.failure(self._read(), self._files))

    @property
    def checks(self) -> dict[str, Check]:
        """Every row of the table, as in `run.checks["gradients"].measured`."""
        case = self._read()
        return _Checks(case, {check.name: check for check in case.checks})

    @property
    def error(self) -> str | None:
        """Why the checks are not the whole story, as when the block raised or took no step."""
        return self._read().crash

    @property
    def warnings(self) -> list[str]:
        """What right programs show too, and so fails no check."""
        return self._read().warnings

    @property
    def caveats(self) -> list[str]:
        """What the checks do not cover, and where watching changed the training."""
        return scope.caveats if (scope := self._read().scope) else []

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run for `kit report`, `compare` and `history`, into a new or empty folder.

        Of several ranks, the first one writes.
        """
        __tracebackhide__ = True
        case, path = self._read(), Path(folder).expanduser()
        if self._is_first_rank:
            saving.save(case, self._started, self._files, path)
        return path

    def __bool__(self) -> bool:
        return self._read().status is Status.PASSED

    def __repr__(self) -> str:
        return display.as_text(self._read(), self._files) if self._case else "<kit.watch: watching>"

    def __str__(self) -> str:
        """Add the row that `labels` found, unless the output is kept, as a notebook's is."""
        is_kept = display.is_notebook() or RECORDS_VARIABLE in os.environ
        rows = [] if is_kept else [marked_row(Secrets().hide(row)) for row in self._excerpts]
        return "\n".join([repr(self), *rows])

    def _repr_html_(self) -> str | None:
        return display.as_html(self._read(), self._files) if self._case else None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def finish(
        self,
        case: CaseResult,
        is_first_rank: bool,
        is_told: bool,
        files: Path | None = None,
        excerpts: Sequence[str] = (),
    ) -> None:
        """Take the block's results. Unless the user `is_told` of a failure, it must be read."""
        self._case, self._files, self._is_first_rank = case, files, is_first_rank
        self._excerpts = list(excerpts)
        if case.status is not Status.PASSED and is_first_rank and not is_told:
            text = f"Nobody looked at this run, which did not pass. {case.reason} Call assert_ok()."
            where = self._options.file, self._options.line
            self._unasked = weakref.finalize(
                self, warnings.warn_explicit, text, UserWarning, *where
            )

    def _read(self) -> CaseResult:
        __tracebackhide__ = True
        if not self._case:
            raise InputError("The block has not ended, so nothing is judged.", "Ask after it.")
        if self._unasked:
            self._unasked.detach()
        return self._case


class _Checks(dict[str, Check]):
    def __init__(self, case: CaseResult, checks: dict[str, Check]) -> None:
        super().__init__(checks)
        self._why = f"There are: {', '.join(checks)}." if checks else case.reason

    def __missing__(self, name: str) -> Check:
        __tracebackhide__ = True
        raise KeyError(f"The run has no check {name!r}. {self._why}")
