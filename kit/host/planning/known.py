"""Documented faults of released packages, and the narrow rule by which one explains a finding."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from math import isfinite
from typing import Annotated, Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from kit.host.planning.tomlfile import TomlTable
from kit.results import Finding

# Labels of a release's builds for other hardware. Any other, such as +git1a2b, is not the release.
_RELEASE_LABEL = re.compile(r"cpu|cu\d|rocm|xpu|cxx11")


def is_among(name: str, patterns: Iterable[str]) -> bool:
    """Whatever the letter case, as on the command line."""
    return any(fnmatchcase(name.lower(), pattern.strip().lower()) for pattern in patterns)


def _version(text: str) -> str:
    return Version(text).public


def _regular_expression(text: str) -> str:
    try:
        matches_anything = re.search(text, "")
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if matches_anything:
        raise ValueError("this would match every exception")
    return text


def _interval(ends: list[float]) -> list[float]:
    if len(ends) != 2 or not ends[0] <= ends[1]:
        raise ValueError("write it as [low, high]")
    return ends


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


OneOrMore = Annotated[list[str], Field(min_length=1), BeforeValidator(_listed)]
Versions = Annotated[list[Annotated[str, AfterValidator(_version)]], Field(min_length=1)]


class KnownEntry(TomlTable):
    id: str
    title: str
    cause: str
    workaround: str = ""
    workloads: list[str]
    devices: list[str]
    check: OneOrMore
    packages: Annotated[dict[str, Versions], Field(min_length=1)]
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    sometimes: bool = False  # it depends on the model or data, so a pass is no news
    where: OneOrMore | None = None
    expect: dict[str, Annotated[list[float], AfterValidator(_interval)]] = Field(
        default_factory=dict
    )
    exception: Annotated[str, AfterValidator(_regular_expression)] | None = None

    @model_validator(mode="after")
    def _has_signature(self) -> KnownEntry:
        if self.exception is None and (self.where is None or not self.expect):
            raise ValueError("a known fault needs `where` with `expect`, or `exception`")
        return self

    def covers(
        self,
        workload: str | None,
        device: str,
        parameters: Mapping[str, Any],
        packages: Mapping[str, str],
        direct: Collection[str],
    ) -> bool:
        """Whether the fault is expected in this case. `direct` packages came from no index.

        With no `workload`: whether it can occur in any, on this device and with these packages.
        """
        unreleased = {canonicalize_name(name) for name in direct}
        released = {
            key: version
            for name, version in packages.items()
            if (key := canonicalize_name(name)) not in unreleased
        }
        return (
            (workload is None or is_among(workload, self.workloads))
            and is_among(device, self.devices)
            and all(item in parameters.items() for item in self.parameters.items())
            and all(
                _is_release(released.get(canonicalize_name(name), ""), versions)
                for name, versions in self.packages.items()
            )
        )

    def may_help(
        self, device: str, parameters: Mapping[str, Any], packages: Mapping[str, str]
    ) -> bool:
        """Whether its workaround is worth naming for these packages, whatever their releases."""
        own = {name: versions[0] for name, versions in self.packages.items()}
        has_them = set(map(canonicalize_name, own)) <= set(map(canonicalize_name, packages))
        return bool(self.workaround) and has_them and self.covers(None, device, parameters, own, ())

    @property
    def rows(self) -> list[str]:
        """Wildcards for the architectures that must show it: in a sweep, a place is "TYPE: ...".

        Not those that need a switch, since a sweep may leave the switches alone.
        """
        places = [pattern for pattern in self.where or () if " with " not in pattern]
        return [re.split(r":[ *]", pattern)[0] for pattern in places]

    def explains(self, finding: Finding) -> bool:
        if self.where and not any(fnmatchcase(finding.where, pattern) for pattern in self.where):
            return False
        if self.exception is None and finding.exception:
            return False
        if self.exception is not None and not re.search(self.exception, finding.exception or ""):
            return False
        values = finding.evidence | {"measured": finding.measured}
        if finding.limit is not None:  # results.json has null for NaN and infinity
            values["finite"] = float(finding.measured is not None and isfinite(finding.measured))
        return all(
            (value := values.get(name)) is not None and low <= value <= high
            for name, (low, high) in self.expect.items()
        )


def _is_release(installed: str, releases: list[str]) -> bool:
    try:
        version = Version(installed)
    except InvalidVersion:
        return False
    if version.local and not _RELEASE_LABEL.match(version.local):
        return False
    return Version(version.public) in map(Version, releases)
