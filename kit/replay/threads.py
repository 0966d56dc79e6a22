"""Keep apart the ranks that are threads of one process, as XLA's replicas are on its CPU runtime.

Each has its own patches of torch. Their loops run side by side, since they meet in the device's
collectives. Their replays change what a process has only once, such as the default type and the
generators, so those take turns. In any other thread, nothing here does anything.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import torch

from kit.private.torch import find_builtin, register_builtin
from kit.replay import draws

Result = TypeVar("Result")


class _Local(threading.local):
    rank: RankThread | None = None


_local = _Local()
_turns = threading.Condition()
_holding: set[RankThread] = set()  # all those that run their loops, or the one that runs alone
_asking: set[RankThread] = set()  # to run alone
_originals: dict[tuple[Any, str], Any] = {}  # of the attributes that a thread may patch


class RankThread:
    """Make the thread that enters it one rank of several in this process."""

    def __init__(self, is_first: bool) -> None:
        self.is_first = is_first
        self.is_alone = False
        self.views: dict[Any, _View] = {}

    def __enter__(self) -> None:
        _local.rank = self
        self.take_turn()

    def __exit__(self, *_: Any) -> None:
        self.give_way()
        _local.rank = None

    def take_turn(self) -> None:
        def may_run() -> bool:
            if self.is_alone:
                return not _holding
            # It may go on to a collective, and so must leave nobody waiting for a turn.
            return not (_asking or any(other.is_alone for other in _holding))

        with _turns:
            _asking.update([self] if self.is_alone else [])
            _turns.wait_for(may_run)
            _asking.discard(self)
            _holding.add(self)
        if self.is_alone:
            self.found = _process_state()

    def give_way(self) -> None:
        with _turns:
            _holding.discard(self)
            _turns.notify_all()


def current() -> RankThread | None:
    return _local.rank


def carried(work: Callable[[], Result]) -> Callable[[], Result]:
    """Return `work` for a new thread, which does it in this one's place."""
    rank = current()

    def as_rank() -> Result:
        _local.rank = rank
        return work()

    return as_rank


def only_here(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Return a global hook that does not hear the other ranks."""
    if not (rank := current()):
        return hook
    return lambda *args: hook(*args) if current() is rank else None


@contextmanager
def alone() -> Iterator[None]:
    """Run the block while the other ranks wait. It must not join a collective of the device's."""
    if not (rank := current()) or rank.is_alone:
        yield
        return
    _change_turn(rank, is_alone=True)
    try:
        yield
    finally:
        _change_turn(rank, is_alone=False)


@contextmanager
def waiting() -> Iterator[None]:
    """Let the other ranks run, while this one waits for them in the block."""
    if not (rank := current()):
        yield
        return
    if state := rank.is_alone and _process_state():
        _set_process_state(*rank.found)
    rank.give_way()
    try:
        yield
    finally:
        rank.take_turn()
        if state:
            _set_process_state(*state)


def own(owner: Any) -> Any:
    """Return what to patch in place of a module or a class, so that no other rank is affected."""
    if not ((rank := current()) and isinstance(owner, type | ModuleType)):
        return owner
    return rank.views.get(owner) or rank.views.setdefault(owner, _View(owner))


def original(owner: Any, name: str) -> Any:
    """Return an entry of a module or a class, without the patches of any rank's thread."""
    with _turns:
        return _originals.get((owner, name)) or inspect.getattr_static(owner, name)


def make_patchable(owner: Any, name: str) -> Any:
    """Have each thread get its own value of a function or method. Return the original."""
    with _turns:
        if (owner, name) not in _originals:
            usual = _originals[owner, name] = inspect.getattr_static(owner, name)
            by_thread = _ByThread(owner, name)
            setattr(owner, name, by_thread if isinstance(owner, type) else by_thread.function())
            if operator := find_builtin(usual):  # or TorchScript tries to compile the stand-in
                register_builtin(getattr(owner, name), operator)
        return _originals[owner, name]


class _View:
    """Hold one thread's patches of `_owner`, as its own attributes."""

    __slots__ = ("__dict__", "_owner")

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "_owner", owner)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", "__dict__", "_owner") or name in vars(self):
            return object.__getattribute__(self, name)
        usual = make_patchable(self._owner, name)
        return usual.__get__(None, self._owner) if isinstance(self._owner, type) else usual

    def __setattr__(self, name: str, value: Any) -> None:
        make_patchable(self._owner, name)
        vars(self)[name] = value


class _ByThread:
    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self._chosen().__get__(instance, kind)

    def function(self) -> Callable[..., Any]:
        @functools.wraps(_originals[self._owner, self._name], updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._chosen()(*args, **kwargs)

        return call

    def _chosen(self) -> Any:
        view = rank.views.get(self._owner) if (rank := current()) else None
        return (view and vars(view).get(self._name)) or _originals[self._owner, self._name]


def _change_turn(rank: RankThread, is_alone: bool) -> None:
    rank.give_way()
    rank.is_alone = is_alone
    rank.take_turn()


def _process_state() -> tuple[torch.dtype, torch.Tensor, Any]:
    return torch.get_default_dtype(), torch.get_rng_state(), draws.host_random_state()


def _set_process_state(dtype: torch.dtype, generator: torch.Tensor, host_random: Any) -> None:
    torch.set_default_dtype(dtype)
    torch.set_rng_state(generator)
    draws.set_host_random_state(host_random)
