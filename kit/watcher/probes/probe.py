"""What a probe hears of a loop, and the dispatcher that tells it."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from kit.private.torch import DisableTorchFunction
from kit.replay.loop.guard import kits_failure
from kit.replay.operation import Operation
from kit.watcher.patching import wrapped

if TYPE_CHECKING:
    from kit.replay.loop.update import Update
    from kit.watcher.recorder import LoopRecorder


Kind = TypeVar("Kind")


class Probe(ExitStack):
    """Follow one aspect of a loop, and give it as one part of the evidence.

    A probe changes nothing. Outside the checked steps it reads no tensor's values either: those
    steps are timed, and a lazy device would compile another graph.
    """

    part: str  # of the evidence

    def __init__(self, loop: LoopRecorder) -> None:
        super().__init__()
        self.loop = loop
        self.failure = ""  # of the kit's own, after which it hears no more

    def start(self) -> None:
        """Put wrappers in place, with `wrap`."""

    def made_optimizer(self, optimizer: Optimizer) -> None:
        pass

    def before_call(self, call: Operation) -> None:
        """Hear of an outermost call of a module, which is its first argument."""

    def after_call(self, call: Operation, result: Any) -> None:
        pass

    def after_function(self, call: Operation, result: Any) -> None:
        """Hear of a torch function in a checked step, but for compiled code and backward passes."""

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        """Hear of an outermost backward pass that adds to `.grad`."""

    def after_backward(self) -> None:
        pass

    def before_clip(self, weights: list[Tensor] | None, limit: Any) -> None:
        """Hear of torch's clipping. There are no weights if it got a generator that is used up."""

    def before_update(self, optimizer: Optimizer) -> None:
        """Hear of an optimizer's step. With a closure, the backward pass comes after this."""

    def before_compare(self, update: Update) -> None:
        """Hear of a checked step's update, while it still has the optimizer's prior state."""

    def after_update(self, optimizer: Optimizer) -> None:
        """Hear of its end. Where a library steps on shards, this is all that is heard."""

    def replaying(self) -> AbstractContextManager[Any]:
        """Return the context in which the twins repeat the checked steps."""
        return nullcontext()

    def result(self) -> Any:
        """Return the part, once the loop has stopped. Raise `AbsentError` if there is none."""
        raise NotImplementedError

    @property
    def is_checked(self) -> bool:
        """Whether the step under way is a checked one."""
        return self.loop.step is not None

    def wrap(self, owner: Any, name: str, hear: Callable[[Operation], object]) -> None:
        """Have `hear` called before each of the loop's calls of `owner.name`."""

        def around(call: Operation) -> Any:
            self.tell(hear, call)
            return call.run()

        self.enter_context(wrapped(owner, name, around))

    def tell(self, hear: Callable[..., object], *details: Any) -> None:
        if not (self.loop.is_busy or self.failure):
            with self.aside():
                hear(*details)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Do the probe's own work: nothing records it, and its exception never reaches the loop."""
        was, self.loop.is_busy = self.loop.is_busy, True
        try:
            with DisableTorchFunction():
                yield
        except Exception as error:
            traceback.print_exception(error)
            self.failure = kits_failure("follow the loop", error)
        finally:
            self.loop.is_busy = was or self.loop.is_deaf


class Probes(list[Probe]):
    def find(self, kind: type[Kind]) -> Kind:
        return next(probe for probe in self if isinstance(probe, kind))

    def tell(self, event: str, *details: Any) -> None:
        for probe in self:
            if getattr(type(probe), event) is not getattr(Probe, event):
                probe.tell(getattr(probe, event), *details)
