"""The watcher of a whole job. It records no step, and sets nothing."""

from __future__ import annotations

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import Self

from kit.job.parts import write_part
from kit.live.devices import adapter_for
from kit.live.job.digests import Digests
from kit.live.job.numbers import Numbers
from kit.live.job.reporting import Reporter, non_finite_buffers
from kit.live.job.surveys import Surveys
from kit.live.ranks import world
from kit.private.torch import DisableTorchFunction
from kit.replay import compiled, state
from kit.replay.choices import recomputing
from kit.replay.loop import operations
from kit.replay.loop.guard import guarded
from kit.replay.loop.step import LoopStep
from kit.replay.operation import Operation
from kit.watcher.plan import Plan
from kit.watcher.probes.clearing import Clearing
from kit.watcher.probes.clipping import Clipping
from kit.watcher.probes.evaluations import Evaluations
from kit.watcher.probes.listening import Listening
from kit.watcher.probes.modes import Modes
from kit.watcher.probes.schedules import Schedules
from kit.watcher.recorder import OPEN
from kit.watcher.watcher import Watcher

_CLOSE_STEPS = 3  # in which all of the loop's own calls are heard, to learn its habits
_SECONDS, _WRITING_SHARE = 2, 0.002  # between two writings at least; of the job's time


class JobWatcher(Watcher):
    """Follow every step with the cheap checks, and keep this process's part of `folder` current."""

    probe_kinds = (Numbers, Clearing, Clipping, Modes, Evaluations, Schedules)
    traces_handlers = False

    def __init__(self, folder: Path, written: Callable[[], object] = lambda: None) -> None:
        plan = Plan(to_end=True, checked_steps=0, timed_steps=0)
        super().__init__(plan, adapter_for(torch.device("cpu")), lambda: None)
        self.finish = lambda: self.device.synchronize()
        self.compiler.require = lambda _backend: None
        self.losses.on_suspect = self._suspect
        self.surveys, self.digests = Surveys(self.name_of), Digests(self.sharding)
        self.reporter = Reporter(self)
        self.is_urgent = False  # the folder is to be written at once
        self.has_compiled = False
        self._folder, self._written, self._write_at = folder, written, 0.0
        self._process, self._has_device = os.getpid(), False
        self._mode = Listening(self._heard)
        self._suspected: tuple[Tensor, float] | None = None
        self._paths = WeakIdKeyDictionary()
        self.masks = WeakIdKeyDictionary()  # by model: the buffers that never were finite

    def __enter__(self) -> Self:
        super().__enter__()
        self.numbers = self.probes.find(Numbers)
        self.callback(self._listen_to_loop, False)
        self.callback(self.surveys.pause)
        self.wrap(Tensor, "backward", self._past_mode)
        self.wrap(torch.autograd, "backward", self._past_mode)
        self.wrap(nn.parallel.DistributedDataParallel, "__init__", self._share)
        self._begin()
        return self

    def end_job(self) -> None:
        """Write the last part, and leave. It never raises."""
        if self._process == os.getpid() and not self.reporter.has_ended:
            with self.guard():
                self._settle_suspect()
                self._listen_to_loop(False)
                self.numbers.tell(self.numbers.check_loss)
                self.numbers.tell(self.numbers.read)
                self.surveys.end(self.number)
            self.reporter.has_ended = True
            self._write()
            with suppress(Exception):
                self.close()

    @property
    def may_listen(self) -> bool:
        """Whether a mode of torch's would change nothing. A compiler would trace it."""
        return not (self.has_compiled or self.device.is_lazy or self.is_deaf)

    @property
    def hears_loop(self) -> bool:
        return self.number <= _CLOSE_STEPS and self.may_listen

    def name_of(self, thing: nn.Module | Tensor) -> str:
        """Return its path in the model. The outermost module is always asked for first."""
        if isinstance(thing, nn.Module) and thing not in self._paths:
            model = self.sharding.inner(thing)
            is_main = next(model.parameters(), None) is not None and self.names.held() <= {
                *model.parameters()
            }
            prefix = "" if is_main else type(model).__name__
            for path, part in (("", thing), *model.named_modules(), *model.named_parameters()):
                path = ".".join(filter(None, [prefix, state.plain_name(path)]))
                kind = f" ({type(part).__name__})" * (isinstance(part, nn.Module) and bool(path))
                self._paths.setdefault(part, path + kind * (path != prefix))
        name: str = self._paths.get(thing, "of the model")
        return name

    def pause_sampling(self) -> None:
        self.surveys.pause()

    # The recorder's hooks.

    def guard(self) -> AbstractContextManager[None]:
        return guarded("follow the job", self._give_up)

    def wants(self, number: int) -> bool:
        return False

    def met_model(self, prefix: str, model: nn.Module) -> None:
        pass

    def begin_turn(self, optimizer: Optimizer) -> None:
        if not self._has_optimizer:  # it is older than the watcher
            self.met_optimizer(optimizer)
        super().begin_turn(optimizer)
        self._listen_to_loop(False)
        self._find_device(next(iter(self.names.held_by(optimizer)), None))

    def end_turn(self, optimizer: Optimizer) -> None:
        with self.guard():  # a library's step comes here past the hooks
            super().end_turn(optimizer)
        if self.hears_loop:
            self._listen_to_loop(True)

    def after_backward(self, call: Operation, gradients: Any) -> None:
        if self._in_backward:  # no update by hand is looked for, which would take a lasting mode
            super().after_backward(call, gradients)

    def ended(self, step: LoopStep | None) -> None:
        self.taken = self.number
        self.compiler.account.steps.clear()
        self.has_compiled |= compiled.was_used()
        self.numbers.end_step(self.number)
        self.is_urgent |= self.surveys.end(self.number)
        self.reporter.note_step()
        if self.digests.is_due(self.number) and world()[1] > 1 and not self.device.is_lazy:
            self.digests.take(self.number, self.names.held())
            self.is_urgent = True
        if self.is_urgent or time.monotonic() >= self._write_at:
            self._write()
        if self.may_listen and not recomputing():
            self.surveys.begin(self.number + 1, self.device, self._lasting)

    def _give_up(self, cause: str) -> None:
        if not self.failure:
            self.failure = cause
            self._leave_alone()
            with suppress(Exception):
                self.surveys.pause()
            self._write()

    def _call_module(self, call: Operation) -> Any:
        if self.is_busy or self._depth or not self._is_in_module or recomputing():
            return call.run()
        model, generators = call.args[0], None
        with self._aside():
            if not (kept := self.numbers.open) or self.sharding.inner(model) in kept.models:
                self._settle_suspect()
            self._listen_to_loop(False)
            self._find_device(None if self._has_device else next(model.parameters(), None))
            generators = self.numbers.before_model(self.sharding.inner(model))
            if model not in self.masks and not self.device.is_lazy:
                self.masks[model] = non_finite_buffers(model).keys()
        self._depth = 1
        self._calling.close()  # so that the layers inside cost nothing
        try:
            result = call.run()
        finally:
            self._depth = 0
            self._hear_modules()
        with self._aside():
            if generators:
                inner = Operation(self.sharding.inner(model), call.args[1:], call.kwargs)
                self.numbers.keep(inner, result, generators)
            self._listen_to_loop(bool(self.numbers.open) or self.hears_loop)
        return result

    _depth = 0

    def _hear_modules(self) -> None:
        if not self._depth:
            super()._hear_modules()

    def _call_compiled(self, *call: Any) -> Any:
        with self.guard():
            self.has_compiled, self.numbers.open = True, None
            self._listen_to_loop(False)
            self.surveys.pause()
        return super()._call_compiled(*call)

    def _before_backward(self, roots: Any) -> None:
        self._suspected = None
        self.surveys.before_backward()
        self.losses.backward(roots, keeps=False)

    def _clip(self, plain: Callable[..., Any], call: Operation) -> Any:
        with self.guard():
            self._listen_to_loop(False)
        norm = super()._clip(plain, call)
        if not self.is_busy and plain is nn.utils.clip_grad.clip_grad_norm_:
            self.numbers.tell(self.numbers.clipped, norm)
        with self.guard():
            self._listen_to_loop(self.hears_loop)
        return norm

    # Its own.

    @contextmanager
    def _aside(self) -> Iterator[None]:
        with self.guard(), self.busy(), DisableTorchFunction():
            yield

    def _listen_to_loop(self, is_on: bool) -> None:
        """Hear, or cease to hear, the torch functions that the loop calls outside its models."""
        if not (recomputing() or self.is_foreign_thread):
            (operations.put_below if is_on and self.may_listen else operations.take_off)(self._mode)

    def _heard(self, call: Operation, result: Any) -> None:
        if not self.is_busy:
            self.numbers.tell(self.numbers.keep, call, result)
            if self.hears_loop:
                self.probes.find(Clearing).tell(
                    self.probes.find(Clearing).after_function, call, result
                )

    def _past_mode(self, call: Operation) -> Any:
        """Take the mode off before torch hands it the call, since it cannot leave from inside."""
        if self.is_busy or self._depth:
            return call.run()
        self._listen_to_loop(False)
        self._depth = 1
        try:
            return call.run()
        finally:
            self._depth = 0
            self._listen_to_loop(self.hears_loop)

    def _share(self, call: Operation) -> None:
        call.run()
        self.digests.wrappers.add(call.args[0])

    def _suspect(self, loss: Tensor) -> None:
        self._suspected = self._suspected or (loss, sum(loss.detach().cpu().flatten().tolist()))

    def _settle_suspect(self) -> None:
        """Blame a loss that the loop saw was not finite, once it has gone on without training."""
        if self._suspected:
            (loss, value), self._suspected = self._suspected, None
            self._listen_to_loop(False)
            with self.numbers.aside():
                self.numbers.left_out(loss, value)

    def _find_device(self, weight: Tensor | None) -> None:
        if weight is not None and not self._has_device and weight.device.type != "meta":
            self._has_device = not weight.is_cpu
            if self._has_device:
                self.device = self.watched.device = adapter_for(weight.device)

    def _write(self) -> None:
        """Write this process's part. A full disk, say, costs only this writing."""
        began = time.monotonic()
        try:
            with self.busy(), DisableTorchFunction():
                write_part(self.reporter.part(), self._folder)
                self._written()
        except Exception as error:
            if self.reporter.has_ended or not self.taken > 1:
                print(
                    "kit watch: cannot write its run.",
                    *traceback.format_exception_only(error),
                    file=sys.stderr,
                )
        self.is_urgent = False
        self._write_at = began + max(
            _SECONDS, (time.monotonic() - began) / _WRITING_SHARE * (self.taken > 1)
        )


def watch_process(folder: Path) -> None:
    """Watch this process until it ends, unless a kit.watch block of its own does."""
    if not any(not recorder.is_deaf for recorder in OPEN):
        watcher = JobWatcher(folder).__enter__()
        atexit.register(watcher.end_job)
        Finalize(None, watcher.end_job, exitpriority=0)  # a forked worker skips `atexit`
