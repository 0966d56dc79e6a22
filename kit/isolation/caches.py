"""The download and compiler caches, which isolated code still writes to for real."""

from __future__ import annotations

import os
import pwd
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_OF_THE_HUB = re.compile(r"[a-z]+s--.+|\.locks|blobs|version.*\.txt|CACHEDIR\.TAG")
_OF_A_COMPILER = re.compile(
    r"[0-9A-Za-z_=-]{32,}(\.\w+)?|[0-9a-z]{1,2}|py\d+_\w+|fxgraph|aotautograd|triton|locks|index"
    r"|cache|precompiled_headers"
)


def folders(variables: Mapping[str, str]) -> Iterator[Path]:
    """Yield each cache's folder, as its library finds it."""

    def named(name: str) -> Path | None:
        text = variables.get(name, "")
        text = text.partition(",")[0] if name.endswith("_CONFIG") else text  # Gaudi's options
        return Path(os.path.expanduser(text)).absolute() if text else None

    home, user = named("HOME") or Path.home(), variables.get("LOGNAME") or variables.get("USER")
    with suppress(KeyError):
        user = user or pwd.getpwuid(os.getuid()).pw_name
    cache = named("XDG_CACHE_HOME") or home / ".cache"
    hub = named("HF_HOME") or cache / "huggingface"  # not as a whole: it has the user's token
    yield from (hub / "hub", hub / "xet", (named("TORCH_HOME") or cache / "torch") / "hub")
    yield Path(tempfile.gettempdir(), f"torchinductor_{user}")
    yield from (cache / name for name in ("torch_extensions", "miopen", "matplotlib"))
    yield from ((named("TRITON_HOME") or home) / ".triton/cache", home / ".nv/ComputeCache")

    yield from _own_part(named("HF_DATASETS_CACHE") or hub / "datasets", _is_data_set)
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"):
        yield from _own_part(named(name), lambda entry: _OF_THE_HUB.fullmatch(entry.name))
    for name in (
        "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH",
        "XLA_PERSISTENT_CACHE_PATH", "PT_HPU_RECIPE_CACHE_CONFIG",
    ):  # fmt: skip
        yield from _own_part(named(name), lambda entry: _OF_A_COMPILER.fullmatch(entry.name))


def _own_part(folder: Path | None, is_cached: Callable[[Path], object]) -> list[Path]:
    """A variable may name a folder that has the user's files too, such as a cluster's scratch."""
    if folder is None:
        return []
    try:
        entries = list(folder.iterdir()) if folder.exists() else []
        cached = [entry for entry in entries if is_cached(entry)]
    except OSError:
        return []
    if cached == entries and not Path.cwd().is_relative_to(folder.resolve()):
        return [folder]
    # Among the user's files, only a long name is surely the cache's.
    return [entry for entry in cached if entry.is_dir() and len(entry.name) > 5]


def _is_data_set(entry: Path) -> bool:
    marks = ("*/*/*/dataset_info.json", "*/*/*.lock")
    is_built = entry.is_dir() and any(next(entry.glob(mark), None) for mark in marks)
    return is_built or entry.name == "downloads" or entry.suffix == ".lock"
