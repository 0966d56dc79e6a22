"""Which column holds the text, the label or the image."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from kit.errors import InputError, unknown_name

# Roles, each with the column that the user named for it, if any.
Wanted = Mapping[str, str | None]

_USUAL_NAMES = {
    "text": "text sentence review content document caption prompt body comment message tweet",
    "label": "label labels class category sentiment target rating stars intent topic",
    "image": "image img picture photo filename imagepath",
}


def candidates(role: str, named: str | None, columns: Iterable[str]) -> list[str]:
    """The role's own name outranks the other usual ones. Case and spacing do not count."""
    columns = list(columns)
    if columns.count(named or "") == 1 and named:
        return [named]
    for names in [[named]] if named else [[role], _USUAL_NAMES[role].split()]:
        if found := [column for column in columns if _plain(column) in map(_plain, names)]:
            return found
    return []


def find_columns(wanted: Wanted, columns: Iterable[str], place: str) -> dict[str, str]:
    """Each role's column."""
    columns, chosen = list(columns), {}
    if not any(columns):
        raise InputError(f"{place}: there is no data.", "Check the file.")
    for role, named in wanted.items():
        found = candidates(role, named, columns)
        if len(found) == 1:
            chosen[role] = found[0]
        elif found:
            raise InputError(
                f"{place}: the {role} could be in {' or '.join(map(repr, found))}.",
                f"Name one with -p {role}_column=NAME, or rename the other.",
            )
        elif named:
            error = unknown_name("column", named, columns)
            raise InputError(f"{place}: {error.cause}", error.remedy)
        else:
            raise InputError(
                f"{place}: no column looks like the {role}. It has: {', '.join(columns)[:300]}.",
                f"Name it with -p {role}_column=NAME.",
            )
    return chosen


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()
