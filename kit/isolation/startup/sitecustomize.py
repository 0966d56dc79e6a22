"""Run first in each Python process that the user's code starts, through PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _enter_kit() -> None:
    from kit.isolation import ENTER_VARIABLE, commands, journal, renaming, uploads

    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
    is_real_job = os.environ.get(ENTER_VARIABLE) == "kit.job.entering"
    if (
        not is_real_job
        and words
        and os.path.basename(words[0]).rstrip("0123456789.") in commands.INSTALLERS
    ):
        commands.leave_out_install(words[1:])
    if journal.current():
        uploads.hold_back_uploads()
        renaming.move_between_overlays()
    if module := os.environ.get(ENTER_VARIABLE):
        import_module(module).enter()


if sys.version_info >= (3, 10):  # noqa: UP036  A tool of the system's may have an older one.
    _enter_kit()

# Makes way for the environment's own module of this name.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
try:
    if find_spec(__name__):
        import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
