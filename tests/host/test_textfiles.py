"""Bytes to text. Short files are the hard ones: they give a detector little to go by."""

import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kit.errors import InputError
from kit.textfiles import read_text

WESTERN = ["café", "é ", "a\nbÿ", "¿Qué? ¡Sí!\n", "It’s “ok”…\n", "Größe;naïve\n5 €;£3 – ñ\n"]


def read(folder, data):
    (folder / "a.txt").write_bytes(data)
    return read_text(folder / "a.txt")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("Ã©")
@example("é" * 50)
@example("+AGE-")
@example("# coding: cp1252\né")
def test_unicode_is_never_misread(tmp_path_factory, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert read(tmp_path_factory.getbasetemp(), text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", WESTERN)
def test_a_file_from_windows_with_no_mark(tmp_path, text, encoding):
    text = f"text\n{text}" if encoding != "cp1252" else text
    assert read(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("text\nОчень хороший товар\n".encode("cp1251"), "line 2: this is not UTF-8"),
        ("text\nこんにちは世界\n".encode("shift_jis"), "line 2: this is not UTF-8"),
        ("text\n".encode("utf-16")[:-1], "this is not UTF-8"),
        (b"text\nab\0cd\n\n", "line 2: this is binary data"),
        (bytes(64), "line 1: this is binary data"),
    ],
    ids=["russian", "japanese", "cut", "stray-zero", "zeros"],
)
def test_other_bytes_are_refused_with_a_remedy(tmp_path, data, cause):
    with pytest.raises(InputError, match=f"a.txt.*{cause}.*Save the file as UTF-8"):
        read(tmp_path, data)


def test_a_file_past_the_size_limit_is_refused():
    with pytest.raises(InputError, match="larger than"):
        read_text(Path(__file__), max_bytes=10)


def test_a_stack_without_the_library_reads_unicode_and_says_what_to_add(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "charset_normalizer", None)
    assert [read(tmp_path, "café".encode(name)) for name in ("utf-8", "utf-16")] == ["café"] * 2
    with pytest.raises(InputError, match="--with charset-normalizer"):
        read(tmp_path, "café".encode("cp1252"))
