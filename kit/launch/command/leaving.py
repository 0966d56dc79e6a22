"""Find a rank that waits for one whose script has ended. Its process stays, to be judged."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from kit.errors import ScriptError

_KEY = "kit/ended"
_PATIENCE = 6  # looks, since a rank that only sends or receives may be ahead for a moment


def ended_early(rank: int) -> ScriptError:
    return ScriptError(
        f"The script ended on rank {rank}, while other ranks went on training.",
        "Give every rank the same number of batches, and let all stop together.",
    )


class Departures:
    """Compare how many collectives the ranks have started, in each process group."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._counts: dict[str, int] = {}
        self._looks = 0
        self._is_ended = False

    def announce(self, store: Any) -> None:
        """Tell the others that this rank's script has ended, unless one has said so before."""
        self._is_ended = True
        store.compare_set(_KEY, "", json.dumps([self._rank, self.count()]))

    def awaited_in_vain(self, store: Any) -> ScriptError | None:
        """Return an error if this rank waits for one that has ended. Call it at each beat."""
        if self._is_ended or not store.check([_KEY]):
            return None
        (rank, theirs), before = json.loads(store.get(_KEY)), dict(self._counts)
        is_ahead = any(count > theirs.get(name, count) for name, count in self.count().items())
        self._looks = self._looks + 1 if is_ahead and before == self._counts else 0
        return ended_early(rank) if self._looks == _PATIENCE else None

    def count(self) -> dict[str, int]:
        """Return the counts. Call it also before a group is destroyed."""
        from kit.private.torch import collectives_of, process_groups

        for group, name in process_groups().items():
            with suppress(AttributeError, RuntimeError):  # a back end that does not count
                self._counts[name] = collectives_of(group)
        return self._counts
