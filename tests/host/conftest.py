import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from kit.host.stacks.model import Sources
from kit.host.stacks.resolving import BASE_NEEDS
from kit.host.stacks.settings import load_settings
from kit.host.stacks.tools import uv
from tests.host.report.browser import Browser
from tests.host.runner.project import Project

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def kernel_python(tmp_path_factory):
    """A real ipykernel, for notebooks that import no torch. The heavy needs are only named."""
    folder = tmp_path_factory.mktemp("kernel") / "env"
    python = folder / "bin" / "python"
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, folder], check=True)
    install = ["pip", "install", "--python", str(python), "ipykernel"]
    uv(install, load_settings(Sources(), ()), "install ipykernel", print)
    # Caches the bytecode that a kernel needs, and no more.
    subprocess.run([python, "-E", "-c", "import ipykernel.kernelapp"], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    for name in BASE_NEEDS:
        if not any(site.glob(f"{name}-*.dist-info")):
            (site / f"{name}-9.0.dist-info").mkdir()
            (site / f"{name}-9.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9.0\n")
    return python


@pytest.fixture
def project(tmp_path, kernel_python):
    return Project(tmp_path, kernel_python)


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if not (chromium := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("Chromium is not on PATH")
    browser = Browser(chromium, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()
