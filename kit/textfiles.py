"""Reads a user's text file as editors, shells and spreadsheets really save it."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path

from kit.errors import InputError

MAX_BYTES = 16 * 2**20

# Given a free choice, charset-normalizer takes a short "café" for Urdu's code page or for UTF-16.
_NARROW = ["utf_16", "utf_32", "cp1252"]  # it tries the first two only after a byte order mark
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# Nearly any bytes are valid Windows-1252. "¿Qué? ¡Sí!" has a mess of 0.4; misread Russian, 0.8.
_MOST_MESS = 0.5


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with no byte order mark and with LF line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > max_bytes:
        raise InputError(
            f"{path} is larger than the limit of {max_bytes:,} bytes.", "Is it the right file?"
        )
    text = _decode(data)
    if text is None:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8, UTF-16 or Windows-1252 text.",
            "Save the file as UTF-8.",
        )
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: this is binary data.", "Save the file as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    wide = data.count(0) > len(data) / 4
    if not wide:
        with suppress(UnicodeDecodeError):  # the library would pass over UTF-8 that looks odd
            return data.decode()
    # Not at the top: a stack has it only with `datasets`, which is added when `data` is set.
    from charset_normalizer import from_bytes

    match = from_bytes(data, threshold=math.inf, cp_isolation=_WIDE if wide else _NARROW).best()
    if match is None or (match.encoding == "cp1252" and match.chaos > _MOST_MESS):
        return None
    return str(match)
