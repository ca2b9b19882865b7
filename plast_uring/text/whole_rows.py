"""Rows of which several fields are needed, such as conversations.

Each row is passed on as a JSON string, where a document's text would be. Every reader does that for a `TextFile` that
has `fields`. For formats with columns, this module is itself the reader. Its places count rows, and reading can begin
at the start of any of a table's sections.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import DataError
from ..files import File
from ..formats.tables import arrow, parquet
from ..formats.tables.record_batches import RecordBatchTable
from ..formats.tables.table import Table
from . import base, tables
from .base import LazyBatch, Piece, RowProblem, TextBatch, TextFile

NAME = "whole rows"
# A field that we add. Arrow gives a struct a null for each key that only other rows have, which the reader must know.
FROM_ARROW = "\0from Arrow"
_TABLES: dict[str, Callable[[File], Table]] = {arrow.NAME: arrow.ArrowTable, parquet.NAME: parquet.ParquetTable}
TABLE_FORMATS = (*_TABLES, tables.NAME)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    remedy = "Store messages and tools as JSON strings, or remove the value: only text is supported"
    raise RowProblem(f"it has a value of the type {type(value).__name__}, which JSON cannot hold", remedy)


_dumps = json.JSONEncoder(default=_plain).encode


def dump(row: Any, fields: tuple[str, ...], from_arrow: bool = False) -> str:
    if not isinstance(row, Mapping):
        raise RowProblem(f"it is {'None' if row is None else type(row).__name__}, not a row with fields")
    try:
        return base.checked(_dumps({name: row[name] for name in fields if name in row} | {FROM_ARROW: from_arrow}))
    except (TypeError, ValueError, RecursionError) as error:
        raise RowProblem(f"it cannot be written as JSON ({error})") from None


def examine(file: TextFile) -> TextFile:
    """Takes over a file of one of the `TABLE_FORMATS`."""
    file = dataclasses.replace(file, format=NAME, dialect=(file.format,))
    table = _table(file)
    names = [column.name for column in table.all_columns() if len(column.way) == 1]
    if not (fields := tuple(name for name in file.fields if name in names)):
        raise DataError(
            f"{file.path} has no conversations. If one of its columns has the messages, pass it as text_column: "
            f"{', '.join(map(repr, names))}."
        )
    return dataclasses.replace(file, fields=fields, text_bytes=sum(section.size for section in table.sections()))


def pieces(file: TextFile, piece_bytes: int) -> list[Piece]:
    found: list[Piece] = []
    for first, rows, size in _table(file).sections():
        if found and found[-1].size + size <= piece_bytes:
            found[-1] = found[-1]._replace(stop=first + rows, size=found[-1].size + size)
            continue
        count = max(1, -(-size // piece_bytes))
        cuts = [first + rows * i // count for i in range(count + 1)]
        found += (Piece(file, first, cuts[i], cuts[i + 1], size // count) for i in range(count))
    return found


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    table, first = _table(piece.file), piece.entry
    for count, decode in table.rows(piece.file.fields, first):
        parse = functools.partial(_parse, decode, first, piece.file.fields, isinstance(table, RecordBatchTable))
        yield LazyBatch(first, 0, parse)
        first += count


def _parse(decode: Callable[[], list[Any]], first: int, fields: tuple[str, ...], from_arrow: bool) -> TextBatch:
    batch = TextBatch([], [], [])
    for number, row in enumerate(decode(), first + 1):
        try:
            batch.texts.append(dump(row, fields, from_arrow))
            batch.rows.append(number)
        except RowProblem as problem:
            batch.bad_rows.append(problem.at(number))
    return batch


def _table(file: TextFile) -> Table:
    kind = _TABLES.get(str(file.dialect[0]))
    return kind(File.at(file.path)) if kind else tables.table_of(file)
