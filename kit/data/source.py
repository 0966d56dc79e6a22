"""The user's own data, as a `datasets.Dataset` of texts, labels and images."""

from __future__ import annotations

import random
import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kit.data.tables import read_rows
from kit.errors import InputError

MAX_CLASSES = 50_000


@dataclass
class Source:
    """`columns` has the roles to read: text, label or image. A role's None means: find it."""

    name: str
    columns: dict[str, str | None] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Workers get their rows in batches, so the table stays here."""
        return {key: value for key, value in vars(self).items() if key != "table"}

    @cached_property
    def table(self) -> Any:
        from datasets import Dataset

        rows = [
            {"place": place} | {role: _checked(place, role, value) for role, value in row.items()}
            for place, row in read_rows(self.name, self.columns)
            if not all(map(_is_blank, row.values()))
        ]
        if not rows:
            raise InputError(f"{self.name} holds no {' with '.join(self.columns)}.", "Check it.")
        return Dataset.from_list(rows)

    @cached_property
    def classes(self) -> list[str]:
        """The labels in order: numbers by their value, and then words."""
        labels = self.table.unique("label")
        if not 2 <= len(labels) <= MAX_CLASSES:
            raise InputError(
                f"{self.name} has {len(labels):,} different label(s), such as {labels[0]!r}.",
                f"A classifier needs 2 to {MAX_CLASSES:,}. -p label_column=NAME picks the column.",
            )
        numbers = [label for label in labels if re.fullmatch(r"-?\d{1,18}", label)]
        return sorted(numbers, key=int) + sorted(set(labels) - set(numbers))

    def sample(self, count: int, seed: int) -> list[dict[str, Any]]:
        """Up to `count` rows. A label is its class's number; `open_picture` decodes an image."""
        order = list(range(len(self.table)))
        random.Random(seed).shuffle(order)
        rows: list[dict[str, Any]] = self.table.select(order[:count]).to_list()
        numbers = {c: n for n, c in enumerate(self.classes)} if "label" in self.columns else {}
        for row in rows:
            if "label" in row:
                row["label"] = numbers[row["label"]]
        return rows


def open_picture(row: dict[str, Any]) -> Any:
    from datasets import Image

    try:
        return Image().decode_example(row["image"])
    except (OSError, ValueError) as error:
        raise InputError(
            f"{row['place']}: cannot read the image: {error}.", "Repair or remove it."
        ) from None


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _checked(place: str, role: str, value: Any) -> Any:
    if _is_blank(value):
        raise InputError(f"{place}: the {role} is missing.", "Fill it in, or remove the row.")
    if not isinstance(value, dict if role == "image" else str | int | float):
        raise InputError(
            f"{place}: the {role} is a {type(value).__name__}.",
            f"-p {role}_column=NAME picks another column.",
        )
    return value if role == "image" else _class(place, value) if role == "label" else str(value)


def _class(place: str, label: Any) -> str:
    """One spelling for each class: `Good ` is `good`, and a spreadsheet's 1.0 is 1."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split()).casefold()
    if whole := re.fullmatch(r"(-?\d+)[.,]0+", text):
        return whole[1]
    if isinstance(label, float) or re.fullmatch(r"-?\d*[.,]\d+", text):
        raise InputError(
            f"{place}: the label {text} is no class.", "Use whole numbers or words as labels."
        )
    return text
