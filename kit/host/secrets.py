"""Keeps tokens and passwords out of all that a run writes or prints."""

from __future__ import annotations

import dataclasses
import enum
import html
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, unquote

HIDDEN = "****"
# Shorter values are hidden where they are named. Replacing them everywhere would garble the text.
MIN_LENGTH = 6

_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|(api|access|private|secret)[_-]?key)"
    r"([_-]|\d|$)|[_-](pass|pat|auth)$|_pwd$|(^|[_-])key$",
    re.I,
)
_HARMLESS_NAME = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask)_token|(sort|cache|primary|column|label|text)_key$|_(file|path|dir|url|type|ids?)$",
    re.I,
)
_SWITCHES = {"", "0", "1", "true", "false", "yes", "no", "none", "enabled", "disabled"}
_USER_INFO = re.compile(r"(?<=://)(?!git@)([^\s/\"'<>]+)(?=@)")
_QUERY = re.compile(
    r"([?&][\w-]{0,40}(?:token|key|secret|password|signature|sig|credential)=)([^\s&#\"'<>]+)", re.I
)
_WELL_KNOWN = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})")
# What results and notebooks are addressed and typed by, and images, which are no text.
_STRUCTURE = {"id", "report", "notebook", "log", "cell_type", "output_type", "name"}
_STRUCTURE |= {"image/png", "image/jpeg", "image/gif"}

Value = TypeVar("Value")


def is_secret(name: str, value: object) -> bool:
    return (
        # A PIN that was typed for a parameter with no type arrives as a number.
        (isinstance(value, str) or (isinstance(value, int) and len(str(value)) >= MIN_LENGTH))
        and str(value).lower() not in _SWITCHES
        and bool(_SECRET_NAME.search(name))
        and not _HARMLESS_NAME.search(name)
    )


def hide_named(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, without the values of those whose names say that they are secret."""
    return {name: _hidden(name, value) for name, value in values.items()}


def hide_arguments(words: Sequence[Any]) -> list[Any]:
    """A command line, without the values of such options as `--hub_token`."""
    hidden = list(words)
    for place, value in _secret_arguments(words):
        hidden[place] = words[place].removesuffix(value) + HIDDEN
    return hidden


def _secret_arguments(words: Sequence[Any]) -> Iterator[tuple[int, str]]:
    for place, word in enumerate(words):
        if isinstance(word, str):
            name, equals, value = word.partition("=")
            before = str(words[place - 1]) if place else ""
            follows = before.startswith("-") and "=" not in before and not word.startswith("-")
            if follows and is_secret(before.lstrip("-").replace("-", "_"), word):
                yield place, word
            elif equals and is_secret(name.lstrip("-").replace("-", "_"), value):
                yield place, value


def _hidden(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_hidden(name, item) for item in hide_arguments(value)]
    if isinstance(value, dict):
        return hide_named(value)
    return HIDDEN if is_secret(name, value) else value


class Secrets:
    """Those of the environment, of the given named values, and of URLs in the given texts."""

    def __init__(self, named: Iterable[Mapping[str, Any]] = (), texts: Iterable[str] = ()) -> None:
        found = {secret for values in (os.environ, *named) for secret in _in_values(values)}
        found |= {secret for text in texts for secret in _in_urls(text)}
        spellings = {
            spelling
            for secret in found
            for spelling in _spellings(secret.strip())
            if len(spelling) >= MIN_LENGTH
        }
        self._spellings = sorted(spellings, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, HIDDEN)
        text = _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(HIDDEN, text))
        # A path or an argument may hold bytes that are not UTF-8, and those cannot be written.
        return _WELL_KNOWN.sub(HIDDEN, text).encode(errors="backslashreplace").decode()

    def hide_within(self, value: Value) -> Value:
        """A copy of a record, a notebook or plain data, with every text in it hidden."""
        return self._walk(value)

    def _walk(self, value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            return self.hide(value)
        if isinstance(value, list):
            return [self._walk(item) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {k: v for k, v in vars(value).items() if k not in _STRUCTURE}
            return dataclasses.replace(value, **{k: self._walk(v) for k, v in fields.items()})
        if isinstance(value, dict):
            kept = _STRUCTURE if type(value) is not dict else ()  # a notebook's nodes
            return type(value)({k: v if k in kept else self._walk(v) for k, v in value.items()})
        return value


def _in_values(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _in_values(value)
        elif isinstance(value, list):
            yield from (secret for _, secret in _secret_arguments(value))
            yield from (secret for item in value for secret in _in_values({name: item}))
        elif is_secret(name, value):
            yield from (str(value), *str(value).splitlines())
        elif isinstance(value, str):
            yield from _in_urls(value)


def _in_urls(text: str) -> Iterator[str]:
    for user_info in _USER_INFO.findall(text):
        user, _, password = user_info.partition(":")
        yield from (password or user, unquote(password or user))
    yield from (value for _, value in _QUERY.findall(text))


def _spellings(secret: str) -> set[str]:
    """As it appears in output, in source code, in JSON, in a URL and in HTML."""
    escaped = secret.encode("unicode_escape").decode().replace('"', r"\"")
    quoted = quote(secret, safe="", errors="replace")
    return {
        secret,
        escaped,
        repr(secret)[1:-1],
        json.dumps(secret)[1:-1],
        quoted,
        html.escape(secret),
    }
