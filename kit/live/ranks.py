"""Brings together the blocks on the ranks of the user's own process group."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from kit.errors import InputError, headline
from kit.launch.rank import join_group
from kit.private.torch import default_store

PATIENCE = timedelta(minutes=2)  # for the other ranks to come to the block
_blocks = itertools.count()


def world() -> tuple[int, int]:
    """Return this process's rank, and how many there are."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def refuse_xla_replica() -> None:
    xla = sys.modules.get("torch_xla")
    if not xla:
        return
    from kit.private.xla import bindings

    if bindings._xla_runtime_is_initialized() and xla.runtime.world_size() > 1:
        raise InputError(
            "kit.watch cannot judge a replica of torch_xla.launch.",
            "Remove the block, and check the script with `kit run`.",
        )


def from_first_rank(make: Callable[[], str]) -> str:
    """Return on every rank what the first one makes. A rank that is left alone makes its own."""
    rank, size = world()
    if size == 1:
        return make()
    store, key = default_store(), f"kit.watch {next(_blocks)}"
    if rank == 0:
        store.set(key, text := make())
        return text
    try:
        store.wait([key], PATIENCE)
        return str(store.get(key).decode())
    except RuntimeError:
        return make()


def meet_ranks(rank: int, size: int) -> Any:
    """Return the kit's own process group, once all ranks have called this."""
    try:
        shared = default_store()
        store = distributed.PrefixStore(f"kit.watch {next(_blocks)}", shared)
        if store.add("entered", 1) == size:
            store.compare_set("who", "", "all")
        with suppress(RuntimeError):
            store.wait(["who"], PATIENCE)
        # Whoever writes first decides for all, so a late rank does not wait for those that left.
        if store.compare_set("who", "", "some") == b"all":
            return join_group(store, rank, size)
    except (RuntimeError, AttributeError) as error:
        raise InputError(
            f"The kit cannot reach the other ranks through gloo: {headline(error)}",
            "Name a network interface in GLOO_SOCKET_IFNAME, or use `kit run`.",
        ) from error
    raise InputError(
        f"Not all {size} ranks came to the block within {PATIENCE.seconds} s.",
        "Enter it on every rank, after a barrier: a rank's gradients depend on the others' data.",
    )
