"""Reads a user's text file as editors, shells and spreadsheets really save it."""

from __future__ import annotations

import math
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from contextlib import suppress
from pathlib import Path

from kit.errors import InputError

MAX_BYTES = 16 * 2**20

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {"utf-32": (BOM_UTF32_LE, BOM_UTF32_BE), "utf-16": (BOM_UTF16_LE, BOM_UTF16_BE)}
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
    text = _decode(path, data)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: this is binary data.", "Save the file as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(path: Path, data: bytes) -> str:
    """Nothing is guessed of UTF-8 or a marked file: the library misreads some, such as "Ã©"."""
    marked = next((name for name, marks in _MARKS.items() if data.startswith(marks)), None)
    wide = data.count(0) > len(data) / 4
    if marked or not wide:
        with suppress(UnicodeDecodeError):
            return data.decode(marked or "utf-8")
    try:
        from charset_normalizer import from_bytes
    except ImportError:  # the host and every shipped stack have it
        raise InputError(
            f"{path} is not UTF-8 text.", "Save it as UTF-8, or add --with charset-normalizer."
        ) from None
    # Given a free choice, it takes a short "café" for Urdu's code page or for UTF-16.
    choice = ["utf_16_le", "utf_16_be"] if wide else ["cp1252"]
    match = from_bytes(data, threshold=math.inf if wide else _MOST_MESS, cp_isolation=choice).best()
    if match is None:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8, UTF-16 or Windows-1252 text.",
            "Save the file as UTF-8.",
        )
    return str(match)
