"""Where packages come from. uv ignores pip's settings, so pip is asked for them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from kit.errors import InputError
from kit.host.stacks.model import Sources
from kit.textfiles import read_text

_TRUE = {"1", "true", "yes", "on", "y", "t"}
_PIP_OPTIONS = (
    "index-url", "extra-index-url", "find-links", "no-index", "constraint", "trusted-host", "cert",
    "client-cert", "proxy", "timeout", "default-timeout", "keyring-provider",
)  # fmt: skip
# These would send an install elsewhere, or change a resolution behind the pins' back.
_DROPPED = {
    "CONDA_PREFIX", "PYTHONHOME", "PYTHONOPTIMIZE", "PYTHONPATH", "PYTHONPYCACHEPREFIX",
    "UV_COMPILE_BYTECODE", "UV_EXCLUDE", "UV_OVERRIDE", "UV_PYTHON", "UV_REQUIRE_HASHES",
    "UV_SYSTEM_PYTHON", "UV_VENV_SEED", "VIRTUAL_ENV",
}  # fmt: skip
_UV_DEFAULT_INDEX = re.compile(r"^\s*(index-url\s*=|default\s*=\s*true)", re.MULTILINE)


@dataclass(frozen=True, repr=False)
class IndexSettings:
    index: str | None = None
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    constraints: list[Path] = field(default_factory=list)
    no_index: bool = False
    offline: bool = False
    variables: dict[str, str] = field(default_factory=dict)  # certificates, proxy, timeout

    def uv_environment(self) -> dict[str, str]:
        """Return uv's variables. Indexes go there, since any user can read a command line."""
        environment = clean_environment() | self.variables
        if self.index:
            environment.pop("UV_INDEX_URL", None)
            environment["UV_DEFAULT_INDEX"] = self.index
        if self.extra_indexes:  # pip takes the best match across indexes; uv, the first index
            environment.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        if self.offline:
            environment["UV_OFFLINE"] = "1"
        for name, separator, values in (
            ("UV_EXTRA_INDEX_URL", " ", self.extra_indexes),
            ("UV_FIND_LINKS", ",", self.find_links),
            ("UV_INSECURE_HOST", " ", self.trusted_hosts),
        ):
            if values:
                environment[name] = separator.join(filter(None, [environment.get(name), *values]))
        return environment

    def pip_environment(self) -> dict[str, str]:
        """Return the sources that uv resolved from, in pip's terms."""
        uv = self.uv_environment()
        extras = f"{uv.get('UV_INDEX', '')} {uv.get('UV_EXTRA_INDEX_URL', '')}".split()
        variables = {
            "PIP_INDEX_URL": uv.get("UV_DEFAULT_INDEX") or uv.get("UV_INDEX_URL"),
            # uv's indexes may be written NAME=URL.
            "PIP_EXTRA_INDEX_URL": " ".join(
                url.partition("=")[2] if "=" in url.partition("://")[0] else url for url in extras
            ),
            "PIP_FIND_LINKS": uv.get("UV_FIND_LINKS", "").replace(",", " "),
            "PIP_TRUSTED_HOST": uv.get("UV_INSECURE_HOST"),
            "PIP_NO_INDEX": "1" if self.no_index or self.offline else None,
            "PIP_CONSTRAINT": os.devnull,  # the resolution has met them
        }
        return clean_environment() | {name: value for name, value in variables.items() if value}

    def wheel_files(self) -> list[Path]:
        """Return the wheels in the local --find-links folders."""
        links = self.uv_environment().get("UV_FIND_LINKS", "").split(",")
        folders = filter(None, map(local_path, filter(None, links)))
        return [file for folder in folders for file in sorted(folder.glob("*")) if file.is_file()]

    def fingerprint(self) -> list[object]:
        """Return all that can change a resolution. It holds passwords: store only a hash."""
        uv = sorted(item for item in self.uv_environment().items() if item[0].startswith("UV_"))
        files = [(file.name, stamp(file)) for file in self.wheel_files()]
        return [uv, files, self.no_index, _uv_configuration()]


def stamp(file: Path) -> str:
    status = file.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _DROPPED}


def local_path(location: str) -> Path | None:
    """Return the path that a location names, or None for a remote URL."""
    if location.startswith("file:"):
        return Path(url2pathname(urlsplit(location).path))
    return None if "://" in location else Path(os.path.expanduser(location))


def load_settings(
    sources: Sources, options: Iterable[tuple[str, str]] = (), pip_links: bool = True
) -> IndexSettings:
    """Merge the command line, the user's files (`options`), uv's settings and pip's, by rank."""
    pip = _pip_configuration()
    given: dict[str, list[str]] = {}
    for name, value in options:
        given.setdefault(name, []).append(value)

    def listed(name: str) -> list[str]:
        return pip.get(name, "").split()

    links = [*sources.find_links, *given.get("find-links", [])]
    for link in links:
        if not _exists(link):
            raise InputError(f"The --find-links folder {link} does not exist.", "Check the path.")
    if pip_links:  # pip passes over a configured place that is absent; uv would stop
        links += filter(_exists, listed("find-links"))
    extras = [*given.get("extra-index-url", []), *filter(_exists, listed("extra-index-url"))]
    index = sources.index or given.get("index-url", [""])[-1]
    no_index = "no-index" in given or (pip.get("no-index", "").lower() in _TRUE and not index)
    if not index and not _uv_has_default_index():
        index = pip.get("index-url", "")
    return IndexSettings(
        index=_as_url(index) if index else None,
        extra_indexes=[_as_url(extra) for extra in extras],
        find_links=[_as_url(link) for link in links],
        trusted_hosts=[*given.get("trusted-host", []), *listed("trusted-host")],
        constraints=[path for name in listed("constraint") if (path := local_path(name))],
        # Offline, uv may know a release from its cache and yet lack the wheel.
        no_index=no_index or (sources.offline and bool(sources.find_links)),
        offline=sources.offline,
        variables=_connection_variables(pip),
    )


def _connection_variables(pip: dict[str, str]) -> dict[str, str]:
    seconds = pip.get("timeout", pip.get("default-timeout", "")).partition(".")[0]
    variables = {
        "SSL_CERT_FILE": os.path.expanduser(pip.get("cert", os.getenv("REQUESTS_CA_BUNDLE", ""))),
        "SSL_CLIENT_CERT": os.path.expanduser(pip.get("client-cert", "")),
        "HTTP_PROXY": pip.get("proxy", ""),
        "HTTPS_PROXY": pip.get("proxy", ""),
        "UV_HTTP_TIMEOUT": seconds if seconds.isdigit() and int(seconds) else "",
        "UV_KEYRING_PROVIDER": "subprocess" if pip.get("keyring-provider") == "subprocess" else "",
    }
    return {name: value for name, value in variables.items() if value and name not in os.environ}


def _exists(location: str) -> bool:
    path = local_path(location)
    return path is None or path.exists()


def _as_url(location: str) -> str:
    path = local_path(location)
    return path.resolve().as_uri() if path else location


def _pip_configuration() -> dict[str, str]:
    """Return the settings that `pip install` would go by."""
    # `pip config list` will not do: it orders the files by name, and not by which outranks which.
    from kit.private.pip import Configuration, ConfigurationError

    configuration = Configuration(isolated=False)
    try:
        configuration.load()
    except ConfigurationError:  # its message quotes the line, which may hold a password
        raise InputError(
            "pip cannot read its own settings.", "Correct them: `pip config list` names the file."
        ) from None
    values = {}
    for section, name in itertools.product(("global", "install", ":env:"), _PIP_OPTIONS):
        with suppress(ConfigurationError):  # it is not set
            if value := configuration.get_value(f"{section}.{name}"):
                values[name] = value
    return values


def _uv_configuration() -> str:
    if named := os.getenv("UV_CONFIG_FILE"):
        files = [Path(named)]
    elif os.getenv("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    else:
        system = (os.getenv("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
        user = os.getenv("XDG_CONFIG_HOME") or str(Path.home() / ".config")
        files = [Path(place, "uv/uv.toml") for place in ("/etc", *system, user)]
        files += [place / "uv.toml" for place in (Path.cwd(), *Path.cwd().parents)]
    return "\n".join(read_text(file) for file in files if os.path.isfile(file))


def _uv_has_default_index() -> bool:
    named = os.getenv("UV_DEFAULT_INDEX") or os.getenv("UV_INDEX_URL")
    return bool(named or _UV_DEFAULT_INDEX.search(_uv_configuration()))
