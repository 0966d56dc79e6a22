"""These tests run inside a stack, with its torch."""

import importlib.util

import pytest

from kit.devices import open_device

HAS_XLA = importlib.util.find_spec("torch_xla") is not None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("xla") and not HAS_XLA:
            item.add_marker(pytest.mark.skip(reason="this stack has no torch_xla"))


@pytest.fixture(scope="session", autouse=True)
def xla():
    """Opened before any test, since XLA must start before the first backward pass."""
    return open_device("xla-cpu") if HAS_XLA else None


@pytest.fixture
def cpu(monkeypatch):
    # Opening the CPU hides torch_xla from Hugging Face's libraries; later tests need it back.
    monkeypatch.setenv("USE_TORCH_XLA", "0")
    return open_device("cpu")
