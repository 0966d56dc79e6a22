"""pip's settings, as pip itself ranks them."""

import pytest

from kit.errors import InputError
from kit.host.stacks.model import Sources
from kit.host.stacks.settings import load_settings


@pytest.fixture
def configure(world, tmp_path, monkeypatch):
    """Writes the system's file and the one that outranks it, whose name sorts first."""

    def write(system, named):
        (tmp_path / "z/pip").mkdir(parents=True)
        (tmp_path / "z/pip/pip.conf").write_text(system)
        (tmp_path / "a.conf").write_text(named)

    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "z"))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "a.conf"))
    return write


def test_variables_outrank_the_install_section_which_outranks_later_files(configure, monkeypatch):
    configure(
        "[global]\nindex-url = https://system.invalid\n[install]\ntrusted-host = a\n  b\n",
        "[global]\nindex_url = https://named.invalid\ntrusted-host = c\ntimeout = 7\nquiet = 3\n"
        "[download]\nno-index = yes\n",
    )
    monkeypatch.setenv("PIP_TIMEOUT", "9.5")
    monkeypatch.setenv("PIP_INDEX_URL", "")
    settings = load_settings(Sources())
    assert (settings.index, settings.trusted_hosts) == ("https://named.invalid", ["a", "b"])
    assert (settings.variables["UV_HTTP_TIMEOUT"], settings.no_index) == ("9", False)


def test_malformed_settings_are_refused_without_quoting_them(configure):
    configure("", "index-url = https://me:secret@named.invalid")
    with pytest.raises(InputError, match="pip config list") as raised:
        load_settings(Sources())
    assert "secret" not in str(raised.value)
