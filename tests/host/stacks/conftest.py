import os

import pytest

from tests.host.stacks.world import World


@pytest.fixture
def world(tmp_path, monkeypatch):
    """Tiny wheels, a private cache, and none of this machine's settings."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    world = World(tmp_path / "my {stacks} é")
    monkeypatch.setenv("KIT_CACHE_DIR", str(world.root / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", world.index.as_uri())
    # Sources are rewritten here within a second, which cached bytecode would not notice.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.chdir(tmp_path)
    return world
