"""Rows from CSV, JSON Lines and text files, as people really save them.

`csv` and `json` do the parsing. pandas, which `datasets` reads CSV with, drops the quotes from
`"Three" four`, refuses a spreadsheet's empty last cells, and cannot name the line of an error.
"""

from __future__ import annotations

import csv
import io
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.data.columns import Wanted, candidates, find_columns
from kit.errors import InputError
from kit.textfiles import read_text

MAX_BYTES = 512 * 2**20
HEADER_WITHIN = 50  # lines

# Each row's file and place in it, and its value for each role.
Rows = Iterator[tuple[str, dict[str, Any]]]

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


def read_csv(path: Path, wanted: Wanted) -> Rows:
    lines = io.StringIO(read_text(path, MAX_BYTES)).readlines()
    start, separator, header = _find_header(lines, wanted)
    columns = find_columns(wanted, header, f"{path}, line {start + 1}")
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        records = _records(path, lines, start + 1, separator)
    finally:
        csv.field_size_limit(limit)
    for number, fields in records:
        if any(fields[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {len(fields)} fields, and the header has {len(header)}.",
                f"Put quotes around a text that holds {separator!r}.",
            )
        if fields != header:  # files that were joined repeat it
            row = dict(zip(header, fields, strict=False))
            yield f"{path}, line {number}", {role: row.get(name) for role, name in columns.items()}


def _find_header(lines: list[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """The first line that names the most of the wanted columns; else the first widest one."""
    splits = []
    for index, separator in itertools.product(range(min(len(lines), HEADER_WITHIN)), _SEPARATORS):
        with suppress(csv.Error):
            [fields] = csv.reader([lines[index]], delimiter=separator, skipinitialspace=True)
            names = [name.strip() for name in fields]
            splits.append((index, separator if len(names) > 1 else _NO_SEPARATOR, names))

    def fitness(split: tuple[int, str, list[str]]) -> tuple[int, int]:
        index, _, names = split
        named = sum(bool(candidates(role, name, names)) for role, name in wanted.items())
        return named, -index if named else sum(map(bool, names))

    return max(splits, key=fitness, default=(0, ",", []))


def _records(
    path: Path, lines: list[str], start: int, separator: str
) -> list[tuple[int, list[str]]]:
    # A file with tabs or one column needs no quotes, so those in it may belong to the text.
    may_be_unquoted = separator in ("\t", _NO_SEPARATOR)
    for quoted in [True, False] if may_be_unquoted else [True]:
        reader = csv.reader(
            lines[start:],
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        records, number = [], start + 1
        with suppress(csv.Error):
            for fields in reader:
                records.append((number, [field.strip() for field in fields]))
                number = start + reader.line_num + 1
            return records
    raise InputError(
        f"{path}, line {number}: a quoted field does not end where it should.",
        'Close the quote, and write a quote inside a text as "".',
    )


def read_json(path: Path, wanted: Wanted) -> Rows:
    """One object a line, or one list of objects."""
    objects = list(_json_objects(path))
    for place, item in objects:
        if not isinstance(item, dict):
            raise InputError(f"{place}: this is not a JSON object.", 'Use {"text": ...}.')
    keys = dict.fromkeys(key for _, item in objects for key in item)
    columns = find_columns(wanted, keys, str(path))
    for place, item in objects:
        yield place, {role: item.get(name) for role, name in columns.items()}


def _json_objects(path: Path) -> Iterator[tuple[str, Any]]:
    text, number = read_text(path, MAX_BYTES), 1
    try:
        if text.lstrip().startswith("["):
            yield from ((f"{path}, item {n}", item) for n, item in enumerate(json.loads(text), 1))
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"{path}, line {number}", json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {number + error.lineno - 1}: not valid JSON: {error.msg}.",
            "Give one object a line, or one list of objects.",
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {number}: this JSON is beyond all limits.") from None


def read_lines(path: Path, wanted: Wanted) -> Rows:
    if missing := [role for role in wanted if role != "text"]:
        raise InputError(f"{path} is plain text, with no {missing[0]}.", "Use CSV or JSON Lines.")
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):
        yield f"{path}, line {number}", {"text": line.strip()}
