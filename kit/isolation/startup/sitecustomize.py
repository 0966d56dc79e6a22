"""Runs first in each Python process that the user's code starts, through PYTHONPATH."""

import os
import sys
from contextlib import suppress

from kit.isolation import commands, journal, renaming, uploads

_words = [os.path.basename(word) for word in sys.orig_argv[1:]]
_program = _words[_words.index("-m") + 1 :] if "-m" in _words[:3] else _words
if _program and _program[0].partition(".")[0] in commands.INSTALLERS and ".py" not in _program[0]:
    commands.leave_out_install(_program[1:])
if journal.current():
    uploads.hold_back_uploads()
    renaming.move_between_overlays()

# Makes way for the environment's own module of this name.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    __import__(__name__)
sys.modules.setdefault(__name__, _this)
