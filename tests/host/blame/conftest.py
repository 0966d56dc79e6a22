import pytest

from tests.host.blame.shop import Shop
from tests.host.stacks.conftest import world  # noqa: F401


@pytest.fixture
def shop(kernel_python, world, monkeypatch):  # noqa: F811
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return Shop(world, kernel_python)
