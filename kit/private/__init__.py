"""Other libraries' private names, in one module for each library. No other module imports any.

When a release moves one, mend it here. tests/stack/test_private_names.py resolves them all, and
also the private members that the kit reads from objects.
"""

import re
from importlib import metadata

from kit.errors import InputError

OLDEST_TORCH = (2, 5)  # that of the stack xla-2.5, in which the tests run too


def require_supported_torch() -> None:
    """Refuse a torch that lacks some of those names, without importing it."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:  # as in a build from source; its import will tell
        return
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise InputError(
            f"This is torch {version}, and the kit needs {oldest} or later.",
            f"Upgrade it, or check the same code in a newer one: --with 'torch>={oldest}'.",
        )
