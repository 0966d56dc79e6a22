"""Follow each pass of the loop over a DataLoader, however a library has wrapped it."""

from __future__ import annotations

import math
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from kit.private.torch import BaseDataLoaderIter, DatasetKind
from kit.replay.loop.guard import kits_failure
from kit.replay.operation import Operation
from kit.tensors import raw_bytes
from kit.watcher.loading import generators
from kit.watcher.loading.fetching import Fetch, create_fetcher, plain_indices, unobserved
from kit.watcher.loading.shuffling import Shuffler, find_shuffler, layers
from kit.watcher.loading.taps import Taps
from kit.watcher.patching import wrapped
from kit.watcher.probes.probe import Probe
from kit.watcher.probes.sites import Site

if TYPE_CHECKING:
    from kit.watcher.recorder import LoopRecorder

_MOST_EPOCHS, _MOST_INDICES = 32, 256  # that are kept
NOT_SEEN = (
    "No second epoch over a DataLoader was seen. To check one, give the script fewer rows, or let "
    "the kit watch more steps, as with -p timed_steps=500."
)


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. It is an epoch if steps train on its batches."""

    site: Site
    name: str  # of the data set's class
    dataset: object  # equal for passes over one
    iterator: Callable[[], Any]
    is_stream: bool
    workers: int
    taken: int = 0  # batches
    is_exhausted: bool = False
    trained: int = 0  # how often a backward pass followed its batches
    evaluated: int = 0  # and how often only an evaluation did
    steps: range = range(0)  # from the first that trained on it to the last
    optimizers: set[int] = field(default_factory=set)

    restarts_workers: bool = False  # for each pass, from copies of this process's data set
    is_sized: bool = False
    shuffler: Shuffler | None = None
    order: list[Any] = field(default_factory=list)  # its first indices
    inherited: set[bytes] = field(default_factory=set)  # the states that its workers were given
    # The seed and a digest of torch's generator, at its first two backward passes.
    states: list[tuple[int, int]] = field(default_factory=list)
    tap: tuple[int, int] = (0, 0)  # its key, and which of the iterator's passes this is
    fetches: list[Fetch] = field(default_factory=list)  # each worker's first

    @property
    def is_finite(self) -> bool:
        return self.is_exhausted or self.is_sized

    def follows(self, earlier: Pass) -> bool:
        """Return whether it is a later epoch of one training, and not a trial's or a neighbour."""
        is_again = (self.site, self.name) == (earlier.site, earlier.name)
        is_again = is_again or (earlier.is_exhausted and self.dataset == earlier.dataset)
        return is_again and earlier.steps[-1] <= self.steps[0] > earlier.steps[0]

    def batches_left(self) -> int | None:
        """Return None if it has no length. This runs the user's `__len__`."""
        if self.is_exhausted or (iterator := self.iterator()) is None:
            return 0
        with suppress(Exception):
            sampler = iterator._index_sampler
            if not self.is_stream:
                return max(len(sampler) - self.taken, 0)
            left = math.ceil(len(iterator._dataset) / getattr(sampler, "batch_size", 1))
            return left - self.taken if left >= self.taken else None
        return None


class Loaders(Probe):
    """Find the epochs. A loader may be read in any thread, so its hooks avoid `tell`."""

    part = "epochs"

    def __init__(self, loop: LoopRecorder) -> None:
        super().__init__(loop)
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._trained: list[Pass] = []
        self._taps = Taps()
        self._tokens: dict[int, object] = {}
        self._waiting: set[Pass] = set()  # whose latest batch has yet to be used
        self._stepping: set[Pass] = set()
        self._was_called = self._may_train = False  # a model, since the latest batch

    def start(self) -> None:
        hooks = {"__init__": self._make, "_reset": self._reset, "__next__": self._next}
        for name, around in (hooks | {"_next_index": self._next_index}).items():
            self.enter_context(wrapped(BaseDataLoaderIter, name, around))
        self.enter_context(wrapped(DatasetKind, "create_fetcher", create_fetcher))
        self.callback(self._taps.close)

    @property
    def epochs(self) -> list[Pass]:
        return [one for one in self._trained if one.trained > one.evaluated]

    @property
    def second_epoch(self) -> Pass | None:
        epochs = self.epochs
        return next((one for one in epochs if any(map(one.follows, epochs))), None)

    def result(self) -> list[Pass]:
        self._taps.close()
        for epoch in self.epochs:
            epoch.fetches = self._taps.fetches[epoch.tap]
        return self.epochs

    def before_call(self, call: Operation) -> None:
        self._was_called = True
        self._may_train |= torch.is_grad_enabled() and call.args[0].training

    def before_backward(self, roots: Any) -> None:
        waiting, self._waiting = self._waiting, set()
        for one in list(waiting):
            if not one.trained and len(self._trained) < _MOST_EPOCHS:
                self._trained.append(one)
            one.steps = range(one.steps.start or self.loop.number, self.loop.number + 1)
            if one.trained < 2:
                with unobserved():
                    state = zlib.crc32(raw_bytes(torch.get_rng_state()))
                one.states.append((torch.initial_seed(), state))
            one.trained += 1
            self._stepping.add(one)

    def after_update(self, optimizer: Optimizer) -> None:
        while self._stepping:
            self._stepping.pop().optimizers.add(id(optimizer))

    def _make(self, call: Operation) -> None:
        call.run()
        with self._guarded(), unobserved():
            one = self._begin(iterator := call.args[0])
            roots = iterator._dataset, iterator._collate_fn
            if not self.loop.is_deaf and (key := self._taps.attach(iterator, one.dataset)):
                one.tap = key, 1
                found = generators.find(*roots).values() if one.restarts_workers else ()
                one.inherited = {generators.State(generator).mark for generator in found}

    def _reset(self, call: Operation) -> None:
        call.run()
        with self._guarded(), unobserved():
            if not call.argument(2, "first_iter", False):  # persistent workers begin again
                key, number = getattr(self._passes.get(call.args[0]), "tap", (0, 0))
                self._begin(call.args[0]).tap = key, number + 1

    def _next_index(self, call: Operation) -> Any:
        indices = call.run()
        one = self._passes.get(call.args[0])
        if one and one.shuffler and not one.is_stream and len(one.order) < _MOST_INDICES:
            with self._guarded(), unobserved():
                one.order += plain_indices(indices)
        return indices

    def _begin(self, iterator: Any) -> Pass:
        dataset = iterator._dataset
        identity = self._identity(dataset)
        kind = isinstance(dataset, IterableDataset), iterator._num_workers
        name = type([*layers(dataset, "dataset")][-1]).__name__
        one = Pass(Site.here(), name, identity, weakref.ref(iterator), *kind)
        one.restarts_workers = bool(one.workers) and not iterator._persistent_workers
        one.is_sized = isinstance(dataset, Sized)
        one.shuffler = find_shuffler(dataset if one.is_stream else iterator._index_sampler)
        # A look at one batch, or a pass for the data's mean, trained nothing.
        self._waiting -= {o for o in list(self._waiting) if o.is_exhausted or o.dataset == identity}
        self._passes[iterator] = one
        return one

    def _identity(self, dataset: Any) -> object:
        """Return a token that outlives the data set, whose id a later one may get."""
        if (key := id(dataset)) not in self._tokens:
            self._tokens[key] = object()
            with suppress(TypeError):  # a list has no weak reference
                weakref.finalize(dataset, self._tokens.pop, key, None)
        return self._tokens[key]

    def _next(self, call: Operation) -> Any:
        one = None
        with self._guarded():
            one = self._passes.get(call.args[0]) or self._begin(call.args[0])
            if self._was_called:
                unused, self._waiting = self._waiting, set()
                for other in list(unused):
                    other.evaluated += not self._may_train
            self._was_called = self._may_train = False
        if one is None:
            return call.run()
        try:
            batch = call.run()
        except StopIteration:
            one.is_exhausted = True
            raise
        one.taken += 1
        self._waiting.add(one)
        return batch

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failure:
                traceback.print_exception(error)
                self.failure = kits_failure("follow the loader", error)
