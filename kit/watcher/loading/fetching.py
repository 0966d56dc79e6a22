"""Note what a loader's first fetches draw and return, in whichever process makes them.

Only the iterator is touched. Its collator gives way to a `Tap`, which the workers inherit or
unpickle, and which `create_fetcher` takes off again. Notes come back through a file with no name.
"""

from __future__ import annotations

import copy
import functools
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from kit.errors import headline
from kit.private.torch import DatasetKind, DisableTorchFunction, disable_current_modes
from kit.replay.operation import Operation
from kit.watcher.loading import generators, rows
from kit.watcher.loading.generators import Draw, State
from kit.watcher.loading.rows import Loss

MOST_PASSES = 4  # over one data set
_FETCHES = 3  # of each worker, whose draws are followed
_MOST_ROWS = 256  # of a stream, in each worker


@dataclass
class Fetch:
    """One batch in the making. For a stream, the first also covers its `__iter__`."""

    worker: int
    number: int  # from 0
    indices: list[Any] = field(default_factory=list)
    draws: dict[str, Draw] = field(default_factory=dict)  # by generator
    has_generator: bool = False  # of its own
    sets_up: bool = False  # it gave the data set new attributes
    size: int = 0  # how many rows the collator was given
    rows: list[int | None] = field(default_factory=list)  # a stream's, as digests
    only_row: int | None = None  # the digest of all, if different indices gave the same
    holds_different: bool = False  # although the data set's columns differ there
    loss: Loss | None = None
    failure: str = ""  # of the kit's own

    @property
    def is_followed(self) -> bool:
        return self.number < _FETCHES


@dataclass
class Tap:
    collate: Callable[[Any], Any]
    key: int  # of the iterator
    notes: Connection
    tries_collator: bool
    passes: int = 0  # in this process

    def __call__(self, given: Any) -> Any:
        return self.collate(given)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Arrive in a worker that was not forked, and so has none of the watcher's wrappers."""
        vars(self).update(state)
        create = DatasetKind.create_fetcher
        DatasetKind.create_fetcher = lambda *args: create_fetcher(Operation(create, args, {}))  # type: ignore[method-assign, assignment]


def create_fetcher(call: Operation) -> Any:
    tap = call.argument(3, "collate_fn")
    if not isinstance(tap, Tap) or call.kwargs:
        return call.run()
    create = functools.partial(call.func, *call.args[:3], tap.collate, *call.args[4:])
    tap.passes += 1
    if tap.passes > MOST_PASSES:
        return create()
    return _Listener(tap, call.args[1]).attached(create)


class _Listener:
    def __init__(self, tap: Tap, dataset: Any) -> None:
        self._tap, self._pass, self._dataset = tap, tap.passes, dataset
        self._is_stream = isinstance(dataset, IterableDataset)
        worker = get_worker_info()
        self._fetch = Fetch(worker.id if worker else 0, 0)
        self._states: dict[str, State] = {}
        self._early: dict[str, Draw] = {}
        self._rows = 0

    def attached(self, create: Callable[[], Any]) -> Any:
        with self._aside():
            self._note_states()
        fetcher = create()
        with self._aside():
            self._early = self._draws()
        # Weakly, or a stream would stay open after the loop has dropped its iterator.
        self._fetcher = weakref.ref(fetcher)
        fetcher.fetch, fetcher.collate_fn = self._fetched, self._collated
        return fetcher

    def _fetched(self, indices: Any) -> Any:
        fetcher: Any = self._fetcher()
        fetch = self._fetch
        with self._aside():
            if fetcher.auto_collation and not self._is_stream:
                fetch.indices = plain_indices(indices)
            if fetch.is_followed:
                self._note_states(getattr(fetcher, "dataset_iter", None))
        held = generators.attributes(self._dataset)
        batch = type(fetcher).fetch(fetcher, indices)
        with self._aside():
            now = generators.attributes(self._dataset)
            fetch.sets_up = any(value is not held.get(name) for name, value in now.items())
            if fetch.is_followed:
                fetch.draws = self._draws() | self._early
            if self._is_stream and not fetch.number:
                found = generators.find(self._dataset, fetcher.dataset_iter)
                fetch.has_generator = not found.keys() <= {*generators.GLOBAL}
        with suppress(OSError):  # the watcher has closed the file
            note = self._tap.key, self._pass, fetch
            os.write(self._tap.notes.fileno(), pickle.dumps(note))
        self._fetch, self._early = Fetch(fetch.worker, fetch.number + 1), {}
        wants_rows = self._is_stream and get_worker_info() and self._rows < _MOST_ROWS
        if fetch.failure or not (self._fetch.is_followed or wants_rows):
            del fetcher.fetch
            fetcher.collate_fn = self._tap.collate
        return batch

    def _collated(self, given: Any) -> Any:
        fetch, tap, kept = self._fetch, self._tap, []
        is_list = getattr(self._fetcher(), "auto_collation", False) and isinstance(given, list)
        with self._aside():
            fetch.size = len(given) if is_list else 0
            if self._is_stream:
                fetch.rows = list(map(rows.digest, given[:_MOST_ROWS] if is_list else [given]))
                self._rows += len(fetch.rows)
            elif fetch.size > 1 and len(set(fetch.indices)) > 1:
                fetch.only_row = rows.common_digest(given)
                if fetch.only_row is not None:
                    with suppress(Exception):  # an index need not be one of a column
                        fetch.holds_different = rows.holds_different(self._dataset, fetch.indices)
            is_first = self._pass == 1 and not (fetch.worker or fetch.number)
            if is_list and is_first and tap.tries_collator:
                # A collator may take entries out of its rows.
                kept = [copy.copy(row) if isinstance(row, dict) else row for row in given]
        batch = tap.collate(given)
        if kept:
            with self._aside():
                fetch.loss = rows.find_loss(tap.collate, kept, batch)
        return batch

    def _note_states(self, *others: Any) -> None:
        found = generators.find(self._dataset, self._tap.collate, *others)
        self._states = {name: State(generator) for name, generator in found.items()}

    def _draws(self) -> dict[str, Draw]:
        return {name: draw for name, state in self._states.items() if (draw := state.draw_since())}

    @contextmanager
    def _aside(self) -> Iterator[None]:
        try:
            with unobserved():
                yield
        except Exception as error:
            self._fetch.failure = headline(error)


def plain_indices(indices: Any) -> list[Any]:
    """Return a batch's indices in a form that can be hashed, and sent to another process."""
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    many = listed if isinstance(listed, list | tuple) else [listed]
    return [index if isinstance(index, int) else _plain(index) for index in many]


def _plain(index: Any) -> Any:
    is_number = getattr(index, "ndim", None) == 0
    return index.item() if is_number else rows.digest(index)


@contextmanager
def unobserved() -> Iterator[None]:
    with DisableTorchFunction(), disable_current_modes():
        yield
