"""What a loop computes between its models' calls: the loss, backward passes, and on gradients.

Each function gets the call, and `noted`, which runs it with its draws and branches noted.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kit.replay.choices import BACKWARDS
from kit.replay.loop import operations, tape
from kit.replay.loop.operations import any_gradient, tensors_in
from kit.replay.loop.writer import Writer
from kit.replay.operation import Operation
from kit.tensors import host_copy


def take(writer: Writer, call: Operation, noted: Callable[[], Any]) -> Any:
    if call.func in BACKWARDS:
        return backward(writer, call, noted)
    if call.func is Tensor.detach_:
        writer.labels.pop(call.args[0], None)
        return call.run()
    targets = []
    with writer.aside():
        targets = operations.targets(call)
    return _change(writer, call, noted, targets) if targets else _compute(writer, call, noted)


def _compute(writer: Writer, call: Operation, noted: Callable[[], Any]) -> Any:
    with writer.aside():
        tensors, attribute = operations.tensors_of(call), operations.attribute(call.func)
        followed = [tensor for tensor in tensors if tensor in writer.labels]
        carries = torch.is_grad_enabled() and any_gradient(tensors)
    if writer.problem:
        return call.run()
    choices = len(writer.seen.choices)
    result = noted() if carries or followed else call.run()
    with writer.aside():
        if writer.stage.budget and carries:
            writer.stage.budget.add_call(tensors, result)
        made = list(tensors_in(result))
        is_alias = attribute == "data" or call.func is Tensor.detach
        if not any_gradient(made) and (is_alias or any(tensor._is_view() for tensor in made)):
            writer.stage.touch(tensors)
        from_gradient = (
            call.func is torch.autograd.grad
            or any(not tensor.requires_grad for tensor in followed)
            or (bool(followed) and attribute in ("data", "grad"))
        )
        # A weight that comes back as it is, as from `.to()`, has not been used yet.
        is_new = any(all(tensor is not given for given in tensors) for tensor in made)
        if (
            (carries and any_gradient(made) and (is_new or followed))
            or (from_gradient and any(tensor.is_floating_point() for tensor in made))
            or len(writer.seen.choices) > choices
        ):
            writer.load(weights=any(map(writer.stage.holds, tensors)))
            writer.label(op := writer.add(call), result, from_gradient)
            is_scalar = writer.stage.is_outline and "" in op.results and not result.dim()
            if is_scalar and (addends := operations.addends(call)):
                writer.slopes.sums[op.results[""]] = addends
    return result


def _change(
    writer: Writer, call: Operation, noted: Callable[[], Any], targets: list[Tensor]
) -> Any:
    """Tape an operator that works in place, or the setting of an attribute."""
    attribute, first, op = operations.attribute(call.func), targets[0], None
    is_switch = attribute == "requires_grad" or call.func is Tensor.requires_grad_
    with writer.aside():
        if writer.stage.is_outline and writer.backwards:
            _before_change(writer, call, targets)
        if not (writer.stage.holds(first) or writer.is_weight(first)):
            tensors = operations.tensors_of(call)
            carries = torch.is_grad_enabled() and any_gradient(tensors)
            from_gradient = any(t in writer.labels and not t.requires_grad for t in tensors)
            is_followed = any(target in writer.labels for target in targets)
            if is_followed or ((carries or from_gradient) and not is_switch):
                _follow_base(writer, first)
                op = writer.add(call)
        elif attribute == "grad":
            _assign_gradient(writer, call)
        elif not is_switch:
            writer.stage.touch(targets)
        elif first in writer.stage:
            writer.add(call)
    if op is None:
        return call.run()
    is_hook = call.func is Tensor.register_hook
    writer.hooks += call.args[1:] if is_hook else ()
    result = call.func(first, partial(_run_hook, writer, call.args[1])) if is_hook else noted()
    with writer.aside():
        writer.label(op, targets, from_gradient=True, prefix="target ")
    return result


def _before_change(writer: Writer, call: Operation, targets: list[Tensor]) -> None:
    """Have an outline's gradients compared, if the loop is about to change one."""
    is_made_from_one = any(t in writer.labels and not t.requires_grad for t in targets)
    if operations.attribute(call.func) == "grad" or is_made_from_one or writer.sums.has(targets[0]):
        writer.sums.compare()
        if not ("zero_" in call.func.__name__ or any(value is None for value in call.args)):
            writer.sums.parity.unfollowed.add("the script's own changes")


def _follow_base(writer: Writer, view: Tensor) -> None:
    """Follow a constant that gets a gradient through this view of it, as in `out[i][j] = x`."""
    base = view._base
    if base is None or view in writer.labels or base.requires_grad or not base.is_contiguous():
        return
    # A lazy device's views have no real strides, and its tensors no memory.
    with suppress(RuntimeError):
        if base.untyped_storage().data_ptr() and not base.storage_offset():
            place = view.shape, view.stride(), view.storage_offset()
            writer.label(writer.add(Operation(Tensor.clone, (base,), {})), base, True)
            writer.label(writer.add(Operation(Tensor.as_strided, (base, *place), {})), view, True)


def _run_hook(writer: Writer, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
    writer.in_hook = True
    try:
        return hook(gradient)
    finally:
        writer.in_hook = False


def _assign_gradient(writer: Writer, call: Operation) -> None:
    weight, value = call.args
    if writer.stage.sharding.manages_gradient(weight):
        return
    is_followed = writer.stage.follows_gradient(weight)
    if value is not None and value in writer.labels:
        writer.set_gradients[writer.stage.admit(weight)] = value
        writer.load(gradients=True, weights=False)
    elif value is not None and is_followed and _has_own_gradient(writer, weight):
        # The backward pass's result is judged, and its replacement is taken on trust.
        name = writer.stage.names.of(weight)
        writer.keep_gradients([name], {name: host_copy(weight.grad)})
        writer.add(call)
        writer.label(writer.add(Operation(tape.gradients_of, ([weight],), {})), [value], True)
        return
    elif value is not None:
        writer.assigned.add(writer.stage.names.of(weight))
    if writer.stage.follows_gradient(weight):
        writer.add(call)


def _has_own_gradient(writer: Writer, weight: Tensor) -> bool:
    """Return whether a twin has it too. Ranks average theirs only once an optimizer steps."""
    is_alone = writer.stage.sharding.team.size == 1
    return (
        is_alone
        and not writer.stage.is_outline
        and weight.grad is not None
        and weight.grad in writer.labels
    )


def backward(writer: Writer, call: Operation, noted: Callable[[], Any]) -> Any:
    with writer.aside():
        writer.load(gradients=True)
        writer.settle()  # for checkpointed layers, which run again
        op = writer.slopes.backward = writer.add(call)
        writer.backwards += 1
        writer.sums.before_backward()
        writer.drivers.update(operations.callers())
        writer.assigned.clear()
        for root in tensors_in(call.args[0]):
            writer.seen.keep_loss(root)
        if writer.is_untraced(op):
            writer.gradient_problem = (
                "The loss depends on a tensor that was made where the kit cannot follow: in "
                "compiled code, in another thread, through a lazy view, or before this step."
            )
    result = noted()
    with writer.aside():
        writer.slopes.backward = None
        writer.sums.after_backward()
        writer.keep_to_budget(after_backward=True)
        live = writer.stage.live.weights.values()
        own = [weight for weight in live if not writer.stage.sharding.manages_gradient(weight)]
        weights = [w for w in own if w.grad is not None and w.grad not in writer.labels]
        writer.follow_gradients(weights)
        writer.after_backward = len(writer.events)
    return result


def gradients_by_hand(writer: Writer, place: int, roots: Any, seeds: Any) -> None:
    """Tape that an update takes the result of the torch.autograd.grad at this place.

    A twin gets those gradients in `.grad`, from a backward pass just before.
    """
    later, writer.events[place:] = writer.events[place:], []
    with writer.aside():
        writer.load(gradients=True)
        writer.on_weights(tape.drop_gradients)
    options = {"grad_tensors": list(seeds), "retain_graph": True}
    backward(writer, Operation(torch.autograd.backward, (list(roots),), options), lambda: None)
    writer.events += later


def all_reduce(writer: Writer, call: Operation) -> None:
    """Tape the loop's own all-reduce. Data, such as a count of labels, is taken on trust."""
    tensor, team = call.argument(0, "tensor"), writer.stage.sharding.team
    if tensor not in writer.labels:
        return
    kinds = torch.distributed.ReduceOp
    kind, group = call.argument(1, "op", kinds.SUM), call.argument(2, "group", None)
    if kind in (kinds.SUM, kinds.AVG) and torch.distributed.get_world_size(group) == team.size:
        writer.add(Operation(team.add_up, (tensor, team.size if kind == kinds.AVG else 1), {}))
        writer.sums_gradients |= kind == kinds.SUM and bool(tensor.dim()) and not tensor.grad_fn
    elif not tensor.requires_grad:
        del writer.labels[tensor]
