"""A project's indexes and uv's overrides, as the options of a file of pins."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kit.host.stacks.model import Sources
from kit.host.stacks.pins import Pin
from kit.host.stacks.projects.files import Project
from kit.host.stacks.settings import local_path

Options = list[tuple[str, str]]


def declared_indexes(project: Project) -> Options:
    settings = project.uv_settings
    options = [("index-url", settings["index-url"])] if "index-url" in settings else []
    for name in ("extra-index-url", "find-links"):
        options += [(name, url) for url in settings.get(name, ())]
    for index in settings.get("index", ()):
        name = "index-url" if index.get("default") else "extra-index-url"
        options.append(("find-links" if index.get("format") == "flat" else name, index["url"]))
    options = list(_located(options, project))
    return options + [("no-index", "")] * bool(settings.get("no-index"))


def locked_indexes(used: Iterable[str], project: Project, sources: Sources) -> Options:
    """Return the lock's indexes. They join the user's own, which stands for the public one.

    `used` has an entry for each package. --index replaces the index that most are from.
    """
    from kit.private.pip import PyPI

    indexes = [url for url, _ in Counter(url.rstrip("/") for url in used).most_common()]
    pages = {url.rstrip("/") for name, url in declared_indexes(project) if name == "find-links"}
    options = []
    for _, url in _located((("", url) for url in indexes[bool(sources.index) :]), project):
        folder = local_path(url)
        flat = any(folder.glob("*.whl")) if folder else url in pages
        if url != PyPI.simple_url:
            flat = flat or url.endswith(".html")
            options.append(("find-links" if flat else "extra-index-url", url))
    return options


def overrides(overridden: Iterable[Any], excluded: Iterable[Any], pins: list[Pin]) -> Options:
    """Return uv's overrides as options, since versions that were forced must resolve again."""
    present = {pin.name for pin in pins}
    options = [("exclude-dependency", name) for name, _ in _named(excluded)]
    for name, marked in _named(overridden):
        if name in present:
            options.append(("override-dependency", name))
        elif marked:  # a marker that is never true takes a package out
            options.append(("exclude-dependency", name))
    return options


def _named(entries: Iterable[Any]) -> Iterator[tuple[str, bool]]:
    """Yield each entry's package, and whether it has a marker. A lock has tables, not text."""
    for entry in entries:
        if isinstance(entry, str):
            parsed = Requirement(entry)
            yield canonicalize_name(parsed.name), bool(parsed.marker)
        elif "dependencies" in entry:  # those of one package
            yield from _named(entry["dependencies"])
        else:
            yield entry["name"], "marker" in entry


def _located(options: Iterable[tuple[str, str]], project: Project) -> Iterator[tuple[str, str]]:
    """Yield the sources, but for folders that only the machine which made the lock has."""
    for name, location in options:
        path = local_path(location)
        if path is None:
            yield name, location
        elif (project.folder / path).exists():
            yield name, os.path.abspath(project.folder / path)
