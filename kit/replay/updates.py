"""The optimizer's step in float64, from the device's own gradients and prior state.

Adam turns rounding in a tiny gradient into a whole step, so the reference's own would not do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from kit.replay import optimizers, state, update_limits
from kit.replay.parity import Parity
from kit.replay.recording import Recording
from kit.replay.state import State, Tensors
from kit.replay.twin import Twin, copy_for, empty
from kit.tensors import map_tensors, return_freed_memory

_SLICE = 4_000_000  # values; with their float64 gradients and moments they take 130 MB


def resolvable_rate(dtypes: Collection[torch.dtype]) -> float:
    """For weights of these types. At 1e-6, rounding a float32 one is already 68% of its update."""
    return 0.1 if {torch.bfloat16, torch.float16}.intersection(dtypes) else 1e-3


def compare_update(twin: Twin, recording: Recording) -> Parity:
    """Drops the optimizer's state and the new weights from the recording as it goes."""
    before, after, parity = recording.before, recording.after, Parity(twin.precision)
    gradients = {} if recording.skipped else recording.seen.gradients
    truths = true_updates(twin, before, gradients, recording.groups, recording.counters)
    for name, weight, moments in truths:
        dtype = twin.dtypes[name]
        error = update_limits.update_error(
            name, before.weights[name], after.weights.pop(name), weight, dtype
        )
        if name in gradients:
            parity.updates.append(error)
        else:
            error.blind = False
            parity.state.append(error)
        prior, now = (_numbers(side.optimizer.pop(name, {})) for side in (before, after))
        parity.state += [
            update_limits.optimizer_state_error(
                f"{name}: {key}", prior.get(key), now.get(key), true, dtype
            )
            for key, true in _numbers(moments).items()
        ]
    parity.learning_rates = [[group.get("lr") for group in recording.groups]]
    parity.altered_settings = recording.altered_settings
    return parity.at(recording.step)


def true_updates(
    twin: Twin,
    before: State,
    gradients: Tensors,
    groups: Sequence[dict[str, Any]] = (),
    counters: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
    """Each weight with its optimizer state, a slice at a time. No `groups`: the optimizer's own."""
    model = twin.hollow(exact=True)
    optimizer = twin.make_optimizer(model)
    groups = groups or [dict(group) for group in optimizer.param_groups]
    vars(optimizer).update(counters or {})
    whole = state.weights(model)
    for weights in _slices(whole) if optimizers.is_per_tensor(optimizer) else [whole]:
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            group |= settings | {key: False for key in optimizers.KERNELS if key in settings}
        for name, weight in weights.items():
            weight.data = _exact(before.weights[name])
            weight.grad = _exact(gradients.get(name))
            if prior := before.optimizer.get(name):
                optimizer.state[weight] = _exact(prior)
        optimizer.step()
        for name, weight in weights.items():
            stepped = weight.data
            empty(weight, exact=True)
            yield name, stepped, optimizer.state.pop(weight, {})


def _exact(value: Any) -> Any:
    return map_tensors(value, lambda tensor: copy_for(True, tensor))


def _slices(weights: Tensors) -> Iterator[Tensors]:
    """The largest come last, when the recording has given up the most."""
    part: Tensors = {}
    for name, weight in sorted(weights.items(), key=lambda item: item[1].numel() > _SLICE):
        if weight.numel() > _SLICE:
            return_freed_memory()
        part[name] = weight
        if sum(map(torch.numel, part.values())) > _SLICE:
            yield part
            part = {}
    yield part


def _numbers(values: dict[str, Any]) -> Tensors:
    numeric = torch.Tensor | int | float
    return {key: torch.as_tensor(v) for key, v in values.items() if isinstance(v, numeric)}
