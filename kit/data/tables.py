"""Rows from wherever `data=` points: a file, a folder of images, or a data set on the hub."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kit.data.columns import Wanted, find_columns
from kit.data.files import Rows, read_csv, read_json, read_lines
from kit.data.hub import hub_stream
from kit.errors import InputError

MAX_ROWS = 100_000  # read from Parquet or a saved data set; a run trains on far fewer
MAX_FETCHED_ROWS = 2_000  # from the hub, or with their images inside

_PICTURES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_KINDS = "CSV, TSV, JSON Lines, Parquet or text, a folder of images, or a name on the hub"


def read_rows(name: str, wanted: Wanted) -> Rows:
    """An image comes as `datasets` stores one: its `path` or its `bytes`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _read_folder(path, wanted)
    if path.suffix.lower() in _READERS or path.exists():
        return _read_file(path, wanted)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", name):
        raise InputError(f"There is no {name}.", f"data takes {_KINDS}.")
    repository, _, config = name.partition(":")
    stream = hub_stream(repository, config or None)
    shuffled = stream.shuffle(seed=0, buffer_size=MAX_FETCHED_ROWS)
    return _read_dataset(shuffled, wanted, name, MAX_FETCHED_ROWS)


def _read_file(path: Path, wanted: Wanted) -> Rows:
    if not (reader := _READERS.get(path.suffix.lower())):
        raise InputError(f"The kit cannot read {path}.", f"data takes {_KINDS}.")
    for place, row in reader(path, wanted):
        if isinstance(image := row.get("image"), str) and image:
            row["image"] = {"path": str(path.parent / image.replace("\\", "/")), "bytes": None}
        yield place, row


def _read_parquet(path: Path, wanted: Wanted) -> Rows:
    import pyarrow
    from datasets import Dataset
    from pyarrow.dataset import dataset

    try:
        table = dataset(path, format="parquet").head(_most_rows(wanted))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}", "Check the file.") from None
    # pandas saves a column of few words as a dictionary, which `datasets` refuses.
    for number, column in enumerate(table.schema):
        if pyarrow.types.is_dictionary(column.type):
            plain = table.column(number).cast(column.type.value_type)
            table = table.set_column(number, column.name, plain)
    return _read_dataset(Dataset(table), wanted, str(path), _most_rows(wanted))


def _read_folder(folder: Path, wanted: Wanted) -> Rows:
    if (folder / "train").is_dir():
        folder = folder / "train"
    if (folder / "state.json").is_file():
        from datasets import Dataset

        saved = Dataset.load_from_disk(str(folder))
        return _read_dataset(saved, wanted, str(folder), _most_rows(wanted))
    for file in sorted(folder.iterdir()):
        if file.name.lower() in ("metadata.csv", "metadata.jsonl", "metadata.parquet"):
            return _read_file(file, wanted)
    if "image" not in wanted:
        raise InputError(f"{folder} is a folder, and this workload reads text.", "Name a file.")
    return _read_pictures(folder, wanted)


def _read_pictures(folder: Path, wanted: Wanted) -> Rows:
    """A picture's folder is its label, and its caption unless a text file has its name."""
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.suffix.lower() not in _PICTURES or any(part.startswith(".") for part in parts):
            continue
        row = {"image": {"path": str(path), "bytes": None}, "label": "/".join(parts[:-1])}
        row["text"] = row["label"] or path.stem
        if "text" in wanted and (caption := path.with_suffix(".txt")).is_file():
            lines = read_lines(caption, {"text": None})
            row["text"] = " ".join(line["text"] for _, line in lines).strip()
        yield str(path), {role: row[role] for role in wanted}


def _read_dataset(dataset: Any, wanted: Wanted, name: str, most: int) -> Rows:
    from datasets import ClassLabel, Image

    features = dataset.features or {}
    present: Iterable[str] = features or next(iter(dataset), {})
    columns = find_columns(wanted, present, name)
    if isinstance(features.get(columns.get("image")), Image):
        dataset = dataset.cast_column(columns["image"], Image(decode=False))
    classes = features.get(columns.get("label"))
    for number, found in enumerate(itertools.islice(dataset, most), 1):
        row = {role: found[column] for role, column in columns.items()}
        if isinstance(classes, ClassLabel):
            row["label"] = None if row["label"] in (None, -1) else classes.int2str(row["label"])
        yield f"{name}, row {number}", row


def _most_rows(wanted: Wanted) -> int:
    return MAX_FETCHED_ROWS if "image" in wanted else MAX_ROWS


_READERS = {
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    ".txt": read_lines,
    ".parquet": _read_parquet,
}
