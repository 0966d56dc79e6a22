"""Hooks around imports. They report the user's own files that a case reads, for `--resume`."""

from __future__ import annotations

import os
import site
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import CodeType
from typing import Any

from kit.records import write_record

NATIVE = "native:"  # before a file or folder that native code may have read, unseen
_READING = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect", "exec"})
_IMPORTING = ("importlib._", "_frozen_importlib", "importlib.metadata", "importlib_metadata")
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_reported: set[str] = set()


def is_local(path: str | None) -> bool:
    """Return whether a file belongs neither to Python, an installed package nor the kit."""
    return bool(path) and not (os.path.abspath(path or "") + os.sep).startswith(_installed())


@cache
def is_users(file: str) -> bool:
    """Return whether code of this file is the user's, and neither installed nor generated."""
    return not file.startswith(("<frozen", "<eval_with_key", "<string")) and is_local(file)


def is_own_module(name: str) -> bool:
    """Return whether it is the running script, or a loaded module in a file of the user's."""
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return name == "__main__" or is_local(path)


def report_local_imports() -> None:
    """Report the user's modules from now on, also those that never enter `sys.modules`."""
    load = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        if is_local(loader.path):
            _report(loader.path)
        return load(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def report_files_read() -> None:
    """Report, from now on, the files that Python reads, and the folders that it lists.

    Native code opens files unseen, so those that the user's code spells out count too.
    """

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event not in _READING:
            return
        if event == "exec":
            if isinstance(code := details[0], CodeType) and is_users(code.co_filename):
                report_named_files([code.co_filename], prefix="")  # a script is not imported
                report_named_files(_texts(code))
        elif isinstance(path := details[0] or ".", str | bytes | os.PathLike):
            caller = sys._getframe().f_back  # none, where Python opens its script
            # The search for modules and for packages' metadata lists the script's folder.
            is_import = caller and caller.f_globals.get("__name__", "").startswith(_IMPORTING)
            # Opening a folder reads none of its files. TemporaryFile does it, to write there.
            is_folder = event.startswith("os.") or os.path.isdir(path)
            writes = os.O_WRONLY | os.O_TRUNC | os.O_RDWR * is_folder
            if not (is_import or (event == "open" and details[2] & writes)):
                _report(os.fsdecode(path), suffix=os.sep * is_folder)

    sys.addaudithook(hear)


def report_named_files(texts: Iterable[str], prefix: str = NATIVE) -> None:
    """Report the texts that name a file, which a shell or native code may read unseen."""
    for text in filter(os.path.isfile, texts):
        _report(text, prefix)


def _texts(code: CodeType | tuple[Any, ...]) -> Iterator[str]:
    for value in code.co_consts if isinstance(code, CodeType) else code:
        if isinstance(value, CodeType | tuple):
            yield from _texts(value)
        elif isinstance(value, str):
            yield value


def _report(path: str, prefix: str = "", suffix: str = "") -> None:
    """Record it once. A folder's name ends in a slash."""
    path = os.path.abspath(path) + suffix
    if prefix + path not in _reported and is_local(path) and not path.startswith(_SYSTEM):
        _reported.add(prefix + path)
        write_record("module", prefix + path)


@contextmanager
def after_import(name: str, act: Callable[[Any], object]) -> Iterator[None]:
    """Call `act` with the module now, or once somebody has imported it."""

    class Finder(MetaPathFinder):
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            spec = find_spec(name)
            sys.meta_path.insert(0, self)
            if spec and spec.loader:
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (load(module), act(module))  # type: ignore[method-assign, assignment, return-value]
            return spec

    if is_being_imported(name):  # as when `import deepspeed` has only come as far as torch
        _at_end_of_import(sys.modules[name], act)
    elif name in sys.modules:
        act(sys.modules[name])
    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        if sys.meta_path:  # or Python is shutting down
            sys.meta_path.remove(finder)


def is_being_imported(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))


def _at_end_of_import(module: Any, act: Callable[[Any], object]) -> None:
    """Call `act` once importlib marks the module's spec as done, unless the import has failed."""

    class Spec(type(module.__spec__)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value and self.name in sys.modules:
                act(module)

    module.__spec__.__class__ = Spec


@cache
def _installed() -> tuple[str, ...]:
    packages = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    beside = map(os.path.dirname, (os.__file__, __file__, sys.executable))  # console scripts too
    homes = [*site.getsitepackages(), *packages, *beside]
    return tuple(os.path.join(os.path.abspath(home), "") for home in homes)


def import_meanwhile(name: str) -> None:
    """Import a slow module in a thread, while this one waits for another process."""

    def load() -> None:
        with suppress(Exception):  # the import that needs it raises again
            import_module(name)

    threading.Thread(target=load).start()
