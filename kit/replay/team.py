"""The ranks of one job, as the kit's own code talks to them: on the host, apart from the loop's.

Each rank replays its own step, and the references meet here to average their gradients.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kit.errors import headline
from kit.private.torch import DisableTorchFunction, disable_current_modes
from kit.replay import threads
from kit.tensors import raw_bytes


class TeamError(Exception):
    """Another rank could not go on. Its message is the cause, as a sentence."""


class Team:
    """The ranks of one job.

    Every rank must make the same calls. With no `group` there is one rank.
    """

    def __init__(self, group: Any = None) -> None:
        self._connect: Callable[[], Any] = lambda: group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        # The ranks that compute one model together under tensor parallelism, this one included.
        self.peers: tuple[int, ...] = (self.rank,)
        self._told: BaseException | None = None  # which all ranks know of

    def join(self, rank: int, size: int, connect: Callable[[], Any]) -> None:
        """Become one of several ranks. `connect` makes their group, when they first meet."""
        self.rank, self.size, self.peers, self._connect = rank, size, (rank,), connect
        vars(self).pop("_group", None)

    @cached_property
    def _group(self) -> Any:
        return self._connect()

    def gather(self, value: Any, subject: str = "") -> list[Any]:
        """Return each rank's value. `subject` shows whether all have come to the same call."""
        messages = self._exchange((subject, value))
        causes = [f"Rank {n}: {cause}" for n, (kind, cause) in enumerate(messages) if kind is None]
        if causes or any(kind != subject for kind, _ in messages):
            self._told = TeamError(next(iter(causes), "The ranks take steps of different kinds."))
            raise self._told
        return [value for _, value in messages]

    def leave(self) -> None:
        """Close the connections, so that a rank that waits for this one raises."""
        self._group = None

    def of_peers(self, value: Any) -> list[Any]:
        """Return each peer's value, in the order of their shards."""
        if len(self.peers) == 1:
            return [value]
        values = self.gather(value, "the peers' parts")
        return [values[rank] for rank in self.peers]

    def any(self, holds: bool) -> bool:
        return any(self.gather(holds, "any"))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on all ranks an exception that one has raised, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            if error is not self._told:
                self._told = error
                self._exchange((None, headline(error)))
            raise
        self.gather(None, "end")

    def first(self, tensor: Tensor) -> Tensor:
        """Return rank 0's tensor, which must have this one's shape and type."""
        with _unobserved():
            copy = tensor.clone(memory_format=torch.contiguous_format)
            if self._group:
                _wait(self._group.broadcast(copy.view(-1).view(torch.uint8), 0))
        return copy

    def add_up(self, tensor: Tensor, divisor: int = 1) -> None:
        """Sum a tensor over the ranks in place, and divide it by `divisor`."""
        self.gather(None, f"sum of {tensor.shape}")
        self._add_up(tensor, divisor)

    def average_gradients(self, weights: dict[str, Tensor]) -> None:
        """Average the gradients over the ranks. One that only some have is zero on the others."""
        having = [name for name, weight in weights.items() if weight.grad is not None]
        answers = self.gather((set(weights), having), "gradients")
        for name in sorted({name for _, names in answers for name in names}):
            if any(name not in known for known, _ in answers):
                self._told = TeamError(f"Not every rank has the weight {name}.")
                raise self._told
            if (gradient := weights[name].grad) is None:
                gradient = weights[name].grad = torch.zeros_like(weights[name])
            self._add_up(gradient, self.size)

    def _add_up(self, tensor: Tensor, divisor: int) -> None:
        with _unobserved():
            total = tensor.detach().to_dense().double().contiguous()
            if self._group:
                _wait(self._group.allreduce([total]))
            total = total / divisor
            tensor.data.copy_(total.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else total)

    def _exchange(self, message: Any) -> Sequence[Any]:
        if not self._group:
            return [message]
        with _unobserved():
            mine = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
            longest = max(map(int, self._from_all(torch.tensor([len(mine)], device="cpu"))))
            padded = torch.nn.functional.pad(mine, (0, longest - len(mine)))
            return [pickle.loads(raw_bytes(part)) for part in self._from_all(padded)]

    def _from_all(self, mine: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        _wait(self._group.allgather([parts], [mine]))
        return parts


def _wait(collective: Any) -> None:
    with threads.waiting():
        collective.wait()


@contextmanager
def _unobserved() -> Iterator[None]:
    with DisableTorchFunction(), disable_current_modes():
        yield
