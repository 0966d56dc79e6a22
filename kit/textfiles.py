"""Reads a user's text file as editors, shells and spreadsheets really save it."""

from __future__ import annotations

import codecs
import io
import math
import uuid
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from kit.errors import InputError

MAX_BYTES = 16 * 2**20
CHUNK = 2**20

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {"utf-32": (BOM_UTF32_LE, BOM_UTF32_BE), "utf-16": (BOM_UTF16_LE, BOM_UTF16_BE)}
# Nearly any bytes are valid Windows-1252. "¿Qué? ¡Sí!" has a mess of 0.4; misread Russian, 0.8.
_MOST_MESS = 0.5


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Return the file's text, with no byte order mark and with LF line ends."""
    with _open(path) as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(
            f"{path} is larger than the limit of {max_bytes:,} bytes.", "Is it the right file?"
        )
    return _as_text(path, io.BytesIO(data)).read().lstrip("\ufeff")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file of any size. Byte order marks stay in: joined files have several."""
    with _open(path) as file, _as_text(path, file) as text:
        yield text


def _open(path: Path) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None


def _as_text(path: Path, file: BinaryIO) -> TextIO:
    """Decode a file, guessing its encoding only if it is neither UTF-8 nor marked.

    The library misreads some UTF-8, such as "Ã©".
    """
    head = file.read(CHUNK)
    marked = next((name for name, marks in _MARKS.items() if head.startswith(marks)), None)
    wide = head.count(0) > len(head) / 4
    encoding = marked or "utf-8"
    fault = (1, head) if wide and not marked else _undecodable(path, file, encoding)
    if fault:
        line, chunk = fault
        # A mark can stand before other bytes, where files were joined or cut off.
        is_marked = marked or head.startswith(codecs.BOM_UTF8)
        encoding = "" if is_marked else _guess(path, head if wide else chunk, wide)
        if not encoding or _undecodable(path, file, encoding):
            raise InputError(
                f"{path}, line {line}: this is not UTF-8, UTF-16 or Windows-1252 text.",
                "Save the file as UTF-8.",
            )
    file.seek(0)
    return io.TextIOWrapper(file, encoding)


def _undecodable(path: Path, file: BinaryIO, encoding: str) -> tuple[int, bytes] | None:
    """Return the first line that is not in this encoding, and the chunk that holds it."""
    file.seek(0)
    decoder, line, chunk = codecs.getincrementaldecoder(encoding)(), 1, b""
    try:
        for chunk in iter(partial(file.read, CHUNK), b""):
            text, zero, _ = decoder.decode(chunk).partition("\0")
            line += text.count("\n")
            if zero:
                raise InputError(
                    f"{path}, line {line}: this is binary data.", "Save the file as UTF-8."
                )
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start), chunk
    return None


def _guess(path: Path, sample: bytes, wide: bool) -> str:
    try:
        from charset_normalizer import from_bytes
    except ImportError:  # the host and every shipped stack have it
        raise InputError(
            f"{path} is not UTF-8 text.", "Save it as UTF-8, or add --with charset-normalizer."
        ) from None
    # Given a free choice, it takes a short "café" for Urdu's code page or for UTF-16.
    choice = ["utf_16_le", "utf_16_be"] if wide else ["cp1252"]
    mess = math.inf if wide else _MOST_MESS
    match = from_bytes(sample, threshold=mess, cp_isolation=choice).best()
    return match.encoding if match else ""


def write_atomically(path: Path, parts: Iterable[str]) -> None:
    """Write a file so that a reader, or a full disk, meets the old one or the new, never half."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
