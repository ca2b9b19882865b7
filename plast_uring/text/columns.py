"""Finding the text among the columns of a file, and among the fields of a row."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import DataError
from .base import RowProblem, checked

Column = tuple[str, ...]  # the way to it, through nested fields
DEFAULT = "text"
_SAMPLED_ROWS = 100
_MAX_DEPTH = 16


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def choose(path: str, columns: Mapping[Column, bool], wanted: str | None) -> Column:
    """The wanted column, else `text` in any letter case, else the only one that holds strings (True in `columns`)."""
    name = wanted or DEFAULT
    if (name,) in columns:
        return (name,)
    names = {column: ".".join(column) for column in columns}
    alike = [c for c in columns if names[c] == name] or [c for c in columns if same_name(names[c], name)]
    if len(alike) == 1:
        return alike[0]
    listed = ", ".join(map(repr, list(names.values())[:30])) or "none"
    if wanted is not None:
        raise DataError(f"{path} has no column {wanted!r}. Pass one of its columns as text_column: {listed}.")
    strings = [column for column, holds_strings in columns.items() if holds_strings]
    if not alike and len(strings) == 1:
        return strings[0]
    raise DataError(f"cannot tell which column of {path} has the text. Pass one of them as text_column: {listed}.")


def choose_by_rows(path: str, rows: Iterable[Any], wanted: str | None) -> Column:
    """For formats without a schema, the first rows decide. Bad ones are left for the job to report."""
    name = wanted or DEFAULT
    columns: dict[Column, bool] = {}
    for _, row in zip(range(_SAMPLED_ROWS), rows, strict=False):
        for column, value in _fields(row, ()):
            columns[column] = columns.get(column, False) or isinstance(value, str)
        if (name,) in columns:
            break
    return choose(path, columns, wanted) if columns else (name,)


def _fields(row: Any, above: Column) -> Iterator[tuple[Column, Any]]:
    if isinstance(row, Mapping) and len(above) < _MAX_DEPTH:
        for name, value in row.items():
            yield (*above, str(name)), value
            yield from _fields(value, (*above, str(name)))


def text_of(row: Any, column: Column, encoding: str | None = None) -> str:
    for name in column:
        names = row if isinstance(row, Mapping) else ()
        alike = [name] if name in names else [other for other in names if same_name(str(other), name)]
        if len(alike) != 1:
            raise RowProblem(f"it has no field {'.'.join(column)!r}", "Mend or remove it, or pass text_column")
        row = row[alike[0]]
    if not isinstance(row, str):
        raise RowProblem(f"its field {'.'.join(column)!r} is {'null' if row is None else 'not a string'}")
    return checked(row, encoding)
