"""Runs first in each Python process that the user's code starts, through PYTHONPATH."""

import os
import sys
from contextlib import suppress

from kit.isolation import commands, journal, renaming, uploads

_words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
if _words and os.path.basename(_words[0]).rstrip("0123456789.") in commands.INSTALLERS:
    commands.leave_out_install(_words[1:])
if journal.current():
    uploads.hold_back_uploads()
    renaming.move_between_overlays()

# Makes way for the environment's own module of this name.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    __import__(__name__)
sys.modules.setdefault(__name__, _this)
