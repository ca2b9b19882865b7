"""Which column has the text, and which has the tokens. Every format and every command asks here."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...errors import ArgumentError, DataError

Way = tuple[str, ...]  # to a column, through nested fields
# "tokens" is any array of integers. "bytes" may be either tokens or text, and "binary" only text.
Holds = Literal["tokens", "text", "bytes", "binary", "columns", "other"]
TEXT = "text"  # the name of the column that is taken unasked
PACKED_LENGTHS = "seq_lengths"  # TRL's column with the documents of each packed row
_NEVER_TOKENS = ("token_type_ids", "position_ids", "segment_ids", PACKED_LENGTHS)  # nor is any mask
_MAX_LISTED = 30


class Column(NamedTuple):
    way: Way
    type: str  # as the format spells it
    holds: Holds

    @property
    def name(self) -> str:
        return ".".join(self.way)


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def choose_text(path: str, columns: Sequence[Column], wanted: str | None) -> Column:
    """The wanted column, else `text` in any letter case, else the only one that holds strings."""
    name = wanted or TEXT
    fitting = (
        [column for column in columns if column.way == (name,)]
        or [column for column in columns if column.name == name]
        or [column for column in columns if same_name(column.name, name)]
        or [column for column in columns if column.holds == "text" and wanted is None]
    )
    if len({column.way for column in fitting}) != 1:
        listed = _listing([repr(column.name) for column in columns])
        if wanted is not None:
            raise DataError(f"{path} has no column {wanted!r}. Pass one of its columns as text_column: {listed}.")
        raise DataError(f"cannot tell which column of {path} has the text. Pass one of them as text_column: {listed}.")
    chosen = fitting[0]
    if sum(column.way == chosen.way for column in columns) > 1:
        raise DataError(f"{path} has several columns named {chosen.name!r}. Write it again with one.")
    return chosen


def choose_typed_text(path: str, columns: Sequence[Column], wanted: str | None) -> Column:
    """For a file that records its types, so that no row need be read to refuse a column."""
    column = choose_text(path, columns, wanted)
    if column.holds not in ("text", "bytes", "binary"):
        raise DataError(f"column {column.name!r} of {path} holds {column.type}, not text. Pass another as text_column.")
    return column


def choose_tokens(path: str, columns: Mapping[str, Column], wanted: str | None, dtype: np.dtype[Any] | None) -> str:
    """The wanted column, else the only one of integer arrays that could be ids, else the only one of bytes."""
    listing = _listing([f"{name!r} ({column.type})" for name, column in columns.items()])
    if wanted is None:
        fitting = [name for name, column in columns.items() if column.holds == "tokens"]
        fitting = [name for name in fitting if name not in _NEVER_TOKENS and not name.endswith("mask")]
        fitting = fitting or [name for name, column in columns.items() if column.holds == "bytes"]
        if len(fitting) > 1:
            raise ArgumentError(f"several columns of {path} could hold the tokens. Pass column=. It has {listing}.")
        if not fitting:
            raise ArgumentError(
                f"{path} has no column of tokens. It has {listing}. Text must go through pretokenize first, and a "
                "pickle is never loaded."
            )
        wanted = fitting[0]
    if wanted not in columns or columns[wanted].holds not in ("tokens", "bytes"):
        problem = "does not hold arrays of integers" if wanted in columns else "is not there"
        raise ArgumentError(f"column {wanted!r} of {path} {problem}. Pass another column=. It has {listing}.")
    if columns[wanted].holds == "bytes" and dtype is None:
        raise ArgumentError(
            f"column {wanted!r} of {path} holds bytes, and their type is not recorded. If they are tokens, pass "
            "dtype=; older releases of llm-foundry wrote 'int64'."
        )
    return wanted


def means_tokens(columns: Mapping[str, Column], wanted: str | None) -> bool:
    """For a command that takes both: whether to look for tokens, or to treat the table as rows of text."""
    if wanted is None:
        return any(column.holds == "tokens" for column in columns.values())
    return wanted not in columns or columns[wanted].holds != "text"


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "") or "no columns"
