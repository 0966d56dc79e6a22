"""Lets Python rename what it could without the overlays, which take some of it for two disks."""

from __future__ import annotations

import errno
import functools
import os
import shutil
from collections.abc import Callable
from typing import Any


def move_between_overlays() -> None:
    os.rename, os.replace = _or_move(os.rename), _or_move(os.replace)


def _or_move(rename: Callable[..., None]) -> Callable[..., None]:
    def renaming(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options:
                raise
            if os.path.isdir(src) and not os.path.islink(src):
                if os.path.lexists(dst):
                    os.rmdir(dst)  # raises unless it is empty, as renaming does
                shutil.copytree(src, dst, symlinks=True)
                shutil.rmtree(src)
            else:
                if os.path.lexists(dst):
                    os.unlink(dst)
                shutil.copy2(src, dst, follow_symlinks=False)
                os.unlink(src)

    # A class that keeps it as an attribute, as Python 3.10's pathlib does, must not bind it.
    return functools.update_wrapper(functools.partial(renaming), rename)
