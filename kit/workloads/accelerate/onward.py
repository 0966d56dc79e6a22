"""Run accelerate's own test script, but go on past a stage that raises.

`accelerate test` stops at the first, so one known fault would hide every later stage.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

from kit.workloads.accelerate.stages import FINISHED


def main() -> None:
    from accelerate.test_utils.scripts import test_script

    # The script's own main, over a copy of its names: the library itself is left as it is.
    names = dict(vars(test_script))
    for name in test_script.main.__code__.co_names:
        if getattr(names.get(name), "__module__", None) == test_script.__name__:
            names[name] = _going_on(names[name])
    FunctionType(test_script.main.__code__, names)()
    print(FINISHED)


def _going_on(stage: Callable[..., Any]) -> Callable[..., None]:
    from accelerate import Accelerator

    from kit.private.accelerate import reset_state

    def call(*arguments: Any, **options: Any) -> None:
        try:
            stage(*arguments, **options)
        except Exception:
            print(traceback.format_exc())
            # As the script does between precisions. One that was refused would stay in force.
            reset_state()
            Accelerator()

    return call


if __name__ == "__main__":
    main()
