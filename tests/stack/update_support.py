"""A loop's updates on a right device, and on one whose additions overshoot."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kit.results import Status
from tests.stack.script_support import check, watch, wrong

_ADDITIONS = re.compile(r"(_foreach_)?(add|sub|addcdiv|addcmul)_?")


class Overshooting(TorchDispatchMode):
    """With no gradient recorded, an addition moves its first argument too far by this share."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_addition = _ADDITIONS.fullmatch(func.overloadpacket.__name__)
        if not is_addition or tree_leaves(args[0])[0].is_sparse:
            return func(*args, **(kwargs or {}))
        before = tree_leaves(tree_map_only(torch.Tensor, torch.clone, args[0]))
        result = func(*args, **(kwargs or {}))
        for old, new in zip(
            before, tree_leaves(args[0] if result is None else result), strict=True
        ):
            if new.dtype is torch.float32 and new.dim() == 2 and new.shape == old.shape:
                new.add_(new - old, alpha=self.share)
        return result


def assert_right(device, loop):
    """It passes, and reaches the weights that it does when nobody watches."""
    states = []

    def run():
        torch.manual_seed(1)
        states.append(loop().state_dict())

    run()
    outcome = watch(run, device, checked_steps=2, to_end=True)
    assert not wrong(outcome), [check(outcome, name).detail for name in wrong(outcome)]
    statuses = {check(outcome, name).status for name in ("outputs", "gradients", "updates")}
    assert statuses == {Status.PASSED}
    torch.testing.assert_close(*states, rtol=0, atol=0)
    return outcome


def assert_sharp(device, loop, share):
    assert_right(device, loop)
    with Overshooting(share):
        assert wrong(watch(loop, device, checked_steps=2)).get("updates") == "failed"
