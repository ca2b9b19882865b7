"""Rows that are dicts, from JSON or from an iterable: their columns, and the text in each."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..formats.tables.columns import SAMPLED_ROWS, TEXT, Column, Way, choose_text, same_name
from .base import RowProblem, checked

_MAX_DEPTH = 16
_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


def text_column(path: str, rows: Iterable[Any], wanted: str | None) -> Way:
    """The first rows decide. Bad ones are left for the job to report."""
    named = (wanted or TEXT,)
    found: dict[Way, Column] = {}
    values: dict[Way, list[str]] = {}
    for row in itertools.islice(rows, SAMPLED_ROWS):
        for column in columns_of(row):
            if column.holds == "text":
                values.setdefault(column.way, []).append(_value_at(row, column.way))
            if column.way not in found or column.holds == "text":
                found[column.way] = column
        if named in found:
            break
    return choose_text(path, list(found.values()), wanted, lambda own: values[own.way]).way if found else named


def _value_at(row: Any, way: Way) -> str:
    for name in way:
        row = next(value for key, value in row.items() if str(key) == name)
    return str(row)[:1000]


def columns_of(row: Any, above: Way = ()) -> Iterator[Column]:
    if isinstance(row, Mapping) and len(above) < _MAX_DEPTH:
        for name, value in row.items():
            way = (*above, str(name))
            yield Column(way, _type_of(value), "text" if isinstance(value, str) else "other")
            yield from columns_of(value, way)


def _type_of(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return f"array of {{{', '.join(map(str, value[0]))}}}"
    return _TYPES.get(type(value), "null")


def text_of(row: Any, column: Way, encoding: str | None = None) -> str:
    for name in column:
        names = row if isinstance(row, Mapping) else ()
        alike = [name] if name in names else [other for other in names if same_name(str(other), name)]
        if len(alike) != 1:
            raise RowProblem(f"it has no field {'.'.join(column)!r}", "Fix or remove it, or pass text_column")
        row = row[alike[0]]
    if not isinstance(row, str):
        raise RowProblem(f"its field {'.'.join(column)!r} is {'null' if row is None else 'not a string'}")
    return checked(row, encoding)
