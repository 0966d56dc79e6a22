"""The user's files that a case read. A kept result holds only while they are unchanged."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from secrets import token_hex
from typing import Any

from kit.host.stacks.cache import key_of
from kit.imports import NATIVE
from kit.textfiles import write_atomically

FILE = "inputs.json"
_MOST_FILES = 200_000  # under one name. With more, no result is kept.
_NATIVE_SUFFIXES = (
    ".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".gguf", ".onnx", ".parquet", ".arrow", ".h5",
    ".hdf5", ".mdb", ".model", "tokenizer.json", ".jpg", ".jpeg", ".png", ".wav", ".flac", ".mp4",
)  # fmt: skip
_OF_RUNS = {".kit-run", ".kit-bisect"}


def keep_inputs(path: Path, parameters: Any, modules: Collection[str], began_ns: int) -> None:
    """Record the files that a case read. Call it afterwards: an argument may name an output."""
    stamps = {name: _stamp(name) for name in _named(parameters)}
    for name in modules:
        edited = os.path.isfile(name) and os.stat(name).st_mtime_ns > began_ns
        stamps[name] = token_hex() if edited else _stamp(name)
    if modules:
        stamps[NATIVE + os.getcwd()] = _stamp(NATIVE + os.getcwd())
    write_atomically(path, [json.dumps(stamps)])


def inputs_unchanged(path: Path) -> bool:
    try:
        return all(_stamp(name) == stamp for name, stamp in json.loads(path.read_bytes()).items())
    except (OSError, ValueError, AttributeError):
        return False


def _named(value: Any) -> Iterator[str]:
    """Yield whatever names a file or folder: a whole text, or a part of `--data=a.csv,b.csv`."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named(item)
    elif isinstance(value, str) and "\0" not in value:
        given = value.partition("=")[2]
        attached = value[2:] if value.startswith("-") else value.removeprefix("@")  # as -cfile
        for text in {value, attached, given, *(given or value).split(",")} - {""}:
            if _matches(path := os.path.join(os.getcwd(), os.path.expanduser(text))):
                yield os.path.abspath(path)


def _matches(pattern: str) -> list[str]:
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))


def _stamp(name: str) -> str:
    if name.endswith(os.sep) and os.path.isdir(name):  # it was only listed
        return key_of(sorted(set(os.listdir(name)) - {"__pycache__"}))
    paths = _matches(name.removeprefix(NATIVE))
    files = list(islice((file for path in paths for file in _files(path)), _MOST_FILES))
    if len(files) == _MOST_FILES:
        return token_hex()
    if name.startswith(NATIVE) and any(map(os.path.isdir, paths)):
        files = [file for file in files if file.lower().endswith(_NATIVE_SUFFIXES)]
    states = ((file, os.stat(file)) for file in files if os.path.isfile(file))
    return key_of([(file, state.st_size, state.st_mtime_ns) for file, state in states])


def _files(path: str) -> Iterator[str]:
    yield path
    for folder, inner, names in os.walk(path):
        if _OF_RUNS.intersection(names) or "pyvenv.cfg" in names:
            inner.clear()
            continue
        inner[:] = sorted(name for name in inner if name[0] != "." and name != "__pycache__")
        yield from (os.path.join(folder, name) for name in sorted(names))
