"""Does this set of pinned packages train models correctly on this device?

with kit.watch() as run:
    trainer.train()
run.assert_ok()
"""

# Imported on the host and inside every stack, so it loads nothing more until `watch` is used.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.live import watch

__version__ = "0.1.0"
__all__ = ["watch"]


def __getattr__(name: str) -> Any:
    if name != "watch":
        raise AttributeError(f"module 'kit' has no attribute {name!r}")
    import_module("kit.private").require_supported_torch()
    return import_module("kit.live").watch
