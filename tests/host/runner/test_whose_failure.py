"""A failure of the kit's own is never put down to the user's code, or counted as a fault."""

from pathlib import Path

import pytest

from kit.host.execution import tracebacks
from kit.results import Frame

KIT, TORCH = "/cache/code/0a1b/kit", "/env/lib/python3.11/site-packages/torch"
OWN = Frame(str(Path.cwd() / "train.py"), 5, "forward", "x.unfold(1, 8, 4)")
MODE = Frame(f"{KIT}/replay/choices.py", 6, "__torch_function__", "return self._choose(call)")
PASSES = Frame(f"{KIT}/replay/branches.py", 7, "run", "return self.func(*self.args, **self.kwargs)")
SLIPS = Frame(f"{KIT}/replay/draws.py", 8, "sizes", "max([*map(Tensor.numel, tensors)])")
IN_TORCH = Frame(f"{TORCH}/_ops.py", 9, "__call__")


@pytest.mark.parametrize(
    ("frames", "package"),
    [
        ([OWN, MODE, SLIPS], "the kit"),
        ([OWN, MODE, SLIPS, IN_TORCH], "the kit"),
        ([OWN, MODE, PASSES, IN_TORCH, MODE, SLIPS], "the kit"),
        ([OWN, MODE, PASSES, IN_TORCH], "your code"),
        ([IN_TORCH, MODE, PASSES, OWN], "your code"),
    ],
)
def test_an_exception_is_placed_with_whoever_caused_it(frames, package):
    shown = tracebacks.last_frames(frames, {})
    assert shown[-1].package == package
    assert "train.py" in [frame.file for frame in shown]
