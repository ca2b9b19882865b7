"""Telling the user which column was guessed, where a file has none named `text`."""

import collections
from collections.abc import Iterable

from ..files import finder
from ..formats.tables import columns


def count(taken: Iterable[columns.Way], wanted: str | None) -> dict[str, int]:
    """For each column name that was guessed, the number of files. `taken` has each file's column."""
    names = (".".join(way) for way in taken if way and not wanted)
    return dict(collections.Counter(name for name in names if not columns.same_name(name, columns.TEXT)))


def warn(place: str, names: Iterable[str]) -> None:
    """Warn of the guessed columns, for a caller that shows no summary."""
    if listed := [repr(name) for name in names]:
        finder.warn(
            f"{place} has rows without a column 'text', so {finder.some_of(listed)} was used. Pass text_column to "
            "confirm or change that."
        )
