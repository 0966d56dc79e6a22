"""The download and compiler caches, which isolated code still writes to for real."""

from __future__ import annotations

import os
import pwd
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path


def folders(variables: Mapping[str, str]) -> Iterator[Path]:
    """Yield each cache's folder, as its library finds it."""

    def at(name: str, default: Path) -> Path:
        return Path(os.path.expanduser(variables.get(name) or default)).absolute()

    home, user = at("HOME", Path("~")), variables.get("LOGNAME") or variables.get("USER")
    with suppress(KeyError):
        user = user or pwd.getpwuid(os.getuid()).pw_name
    cache, temporary = at("XDG_CACHE_HOME", home / ".cache"), Path(tempfile.gettempdir())
    hub = at("HF_HOME", cache / "huggingface")  # not as a whole: it has the user's token
    found = [
        at("HF_HUB_CACHE", at("HUGGINGFACE_HUB_CACHE", hub / "hub")),
        at("HF_DATASETS_CACHE", hub / "datasets"),
        at("HF_XET_CACHE", hub / "xet"),
        at("HF_MODULES_CACHE", hub / "modules"),
        at("TORCH_HOME", cache / "torch") / "hub",
        at("TORCHINDUCTOR_CACHE_DIR", temporary / f"torchinductor_{user}"),
        at("TORCH_EXTENSIONS_DIR", cache / "torch_extensions"),
        at("TRITON_CACHE_DIR", at("TRITON_HOME", home) / ".triton/cache"),
        at("CUDA_CACHE_PATH", home / ".nv/ComputeCache"),
        at("MIOPEN_CUSTOM_CACHE_DIR", cache / "miopen"),
        at("MPLCONFIGDIR", cache / "matplotlib"),
    ]
    for name in ("TRANSFORMERS_CACHE", "XLA_PERSISTENT_CACHE_PATH", "PT_HPU_RECIPE_CACHE_CONFIG"):
        if folder := variables.get(name, "").partition(",")[0]:
            found.append(Path(folder))
    # A variable may name a folder that has the user's own files too.
    own = [path.resolve() for path in (Path.cwd(), home, temporary)]
    return (path for path in found if not any(o.is_relative_to(path.resolve()) for o in own))
