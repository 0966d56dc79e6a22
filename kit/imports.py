"""The user's own modules that a case imports. `--resume` must notice when one changes."""

from __future__ import annotations

import os
import site
import sys
from functools import cache
from importlib.machinery import SourceFileLoader
from typing import Any

from kit.records import write_record


def is_local(path: str | None) -> bool:
    """Whether a module's file belongs neither to Python, an installed package nor the kit."""
    return bool(path) and not os.path.abspath(path or "").startswith(_installed())


def report_local_imports() -> None:
    """From now on, also in forked workers, and for modules that never enter `sys.modules`."""
    load = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        if is_local(loader.path):
            write_record("module", os.path.abspath(loader.path))
        return load(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


@cache
def _installed() -> tuple[str, ...]:
    packages = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    homes = [*site.getsitepackages(), *packages, *map(os.path.dirname, (os.__file__, __file__))]
    return tuple(os.path.join(os.path.abspath(home), "") for home in homes)
