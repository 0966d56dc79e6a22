"""Chooses which modules of a step are recorded as blocks, as they are called."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kit.replay import compiled
from kit.replay.budget import Budget, Cost
from kit.replay.choices import recomputing
from kit.replay.loop import operations
from kit.replay.loop.step import LoopStep
from kit.replay.operation import Operation
from kit.watcher.blocks.block import Block

_MOST_CALLS = 64  # of one block, as of a recurrent cell


class Blocks:
    """Take the largest modules that fit the budget, and of equal ones the first and the last.

    Each is taken in one step. Where a step has several backward passes, the first of a kind is
    taken in the first pass that calls it. The last, or the only one again, is taken in the last.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._step: LoopStep | None = None
        self._open: dict[nn.Module, Block] = {}
        self._kinds: dict[nn.Module, tuple[Any, int, int]] = {}  # with its place, and their count
        self._tied: set[Tensor] = set()
        self._taken = Counter[Any]()  # in how many steps, by kind
        self._spent = Cost()  # in this step
        self._entered: set[Any] = set()  # likewise: repeated kinds, of which parts were taken
        self._is_passing = False  # over all that is inside a module
        self._barren: set[nn.Module] = set()  # which showed no gradient as blocks
        # How many backward passes came before each of a module's calls: in this step, and earlier.
        self._calls: dict[nn.Module, set[int]] = defaultdict(set)
        self._earlier: dict[nn.Module, set[int]] = {}
        self._root: set[Tensor] = set()  # the weights of the outermost call

    def around(self, step: LoopStep, call: Operation, run: Callable[[], Any], is_root: bool) -> Any:
        """Make a module's call, through `run`."""
        module = call.args[0]
        if not step.stage.is_outline:
            return run()
        if step is not self._step:
            self.close()  # the last may have been dropped, with the calls that built the model
            self._step, self._spent, self._entered = step, Cost(), set()
        if recomputing():
            return self._open[module].recompute(call, run) if module in self._open else run()
        if self._is_passing or step.writer.is_off:
            return run()
        descends = False
        with step.writer.aside():
            descends = self._consider(step, call, is_root)
        if descends:
            return run()
        self._is_passing, block = True, self._open.get(module)
        try:
            return block.record(call, run) if block and self._trains(step) else run()
        finally:
            self._is_passing = False

    def before_backward(self, roots: Sequence[Any]) -> None:
        for block in self._open.values():
            block.before_backward(roots)

    def after_backward(self) -> None:
        for module, block in list(self._open.items()):
            block.after_backward()
            if block.is_done and self._step:
                del self._open[module]
                if block.has_overflowed:  # so it is taken again
                    self._spent = Cost()
                    continue
                self._step.parity.shared |= block.left_out
                if block.is_barren:
                    self._barren.add(module)
                else:
                    self._step.blocks.append(block)

    def end_step(self, step: LoopStep) -> None:
        self._barren.update(self._open)
        step.parity.shared.update(*(block.left_out for block in self._open.values()))
        self._earlier |= self._calls
        self.close()
        self._taken.update(self._kinds_of(step))
        for block in step.blocks:
            block.bring_to_host()

    def forget(self, step: LoopStep) -> None:
        """Take back a step that turns out not to be checked."""
        self._taken.subtract(self._kinds_of(step))

    def close(self) -> None:
        for block in self._open.values():
            block.close()
        self._open, self._step, self._calls = {}, None, defaultdict(set)

    def _kinds_of(self, step: LoopStep) -> set[Any]:
        return self._entered | {self._kinds[block.module][0] for block in step.blocks}

    def _trains(self, step: LoopStep) -> bool:
        """Return whether a gradient may come back, also through a reentrant checkpoint."""
        whole = step.writer.open
        return torch.is_grad_enabled() or bool(whole and whole.with_gradient)

    def _consider(self, step: LoopStep, call: Operation, is_root: bool) -> bool:
        """Open a block for the module if it is due. Return whether to look inside it instead."""
        module, sharding = call.args[0], step.stage.sharding
        if self._trains(step):
            self._calls[module].add(step.writer.backwards)
        if block := self._open.get(module):
            if block.calls >= _MOST_CALLS:
                self._open.pop(module).close()
            return False
        if module not in self._kinds:
            self._survey(module, sharding.shape)
        weights = sharding.weights(module.parameters())
        if not (self._trains(step) and any(weight.requires_grad for weight in weights)):
            return False
        is_parent = any(next(child.parameters(), None) is not None for child in module.children())
        self._root = set(weights) if is_root else self._root
        if is_parent and (self._root.issubset(weights) or sharding.is_wrapper(module)):
            return True  # whose loss the outline reads
        kind, place, count = self._kinds[module]
        turn = self._taken[kind]
        if place != (count - 1) * bool(turn) or any(b.module is module for b in step.blocks):
            return False
        passes = self._earlier.get(module, {0})
        if turn >= min(count * len(passes), 2) or self._tied.issuperset(weights):
            return False
        if turn and step.writer.backwards < max(passes):
            return False
        cost = _cost(weights, call, sharding)
        if not self._fits(cost) or module in self._barren or compiled.has_compiled_parts(module):
            self._entered |= {kind} if count > 1 else set()
            return True
        self._open[module] = Block(module, step)
        self._spent = Cost(
            *(a + b for a, b in zip(vars(self._spent).values(), vars(cost).values(), strict=True))
        )
        return False

    def _fits(self, cost: Cost) -> bool:
        """Leave room for others: the first to be called is seldom the most telling."""
        budget, spent = self._budget, self._spent
        kept = 8 * (spent.weights + cost.weights) + 2 * spent.tape
        has_memory = (
            cost.memory(1) <= budget.memory / 2 and kept <= budget.memory / 2 / budget.steps
        )
        return has_memory and spent.seconds(1) + cost.seconds(1) <= budget.seconds / min(
            budget.steps, 2
        )

    def _survey(self, model: nn.Module, shape_of: Callable[[Tensor], Any]) -> None:
        """Sort the modules into kinds. Those within equal parents are no repeats of each other."""
        counts = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        self._tied |= {weight for weight, count in counts.items() if count > 1}

        def visit(parent: nn.Module, path: Any) -> None:
            groups: dict[Any, list[nn.Module]] = defaultdict(list)
            for name, child in parent.named_children():
                shapes = tuple(map(shape_of, child.parameters()))
                groups[path, type(child), shapes, "" if name.isdecimal() else name].append(child)
            for kind, children in groups.items():
                for place, child in enumerate(children):
                    self._kinds.setdefault(child, (kind, place, len(children)))
                    visit(child, (kind, place))

        self._kinds[model] = id(model), 0, 1
        visit(model, id(model))


def _cost(weights: list[Tensor], call: Operation, sharding: Any) -> Cost:
    """Guess it from the weights and the largest input, whose rows they all meet."""
    sizes = [sharding.shape(weight).numel() for weight in weights]
    frozen = sum(size for size, w in zip(sizes, weights, strict=True) if not w.requires_grad)
    real = [t for t in operations.tensors_of(call) if t.is_floating_point() and t.dim() > 1]
    if not real or any(map(sharding.is_sharded, weights)):  # every rank must choose the same
        return Cost(sum(sizes), frozen)
    inputs = real[0]
    is_image = inputs.dim() > 3 or any(weight.dim() > 2 for weight in weights[:1])
    rows = inputs.numel() // max(inputs.shape[1 if is_image else -1], 1)
    sides = sum(sharding.shape(weight)[0] for weight in weights if weight.dim() > 1)
    values = 2 * rows * sides + inputs.numel()
    tape = sum(tensor.numel() * tensor.element_size() for tensor in real)
    return Cost(sum(sizes), frozen, values, 4 * tape, rows * sum(sizes), values)
