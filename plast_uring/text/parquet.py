"""Where Parquet is cut. A place is a row, and a piece may be a part of a row group: many files have only one."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ..files import File
from ..formats.tables.parquet import ParquetTable, RowGroup
from . import opening, tables
from .base import BATCH_BYTES, LazyBatch, Piece, TextFile

NAME = "parquet"
_MAX_BATCH_ROWS = 1024  # the footer understates the size of text that repeats


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    table = _table(file)
    way = tables.text_column(table, column)
    return dataclasses.replace(file, column=way, text_bytes=sum(group.size for group in table.groups(way)))


def pieces(file: TextFile, piece_bytes: int) -> list[Piece]:
    """Small groups in a row form one piece, so that the footer is not read again for each."""
    found: list[Piece] = []
    for group in _table(file).groups(file.column):
        first, step, last = group.first_row, _batch_rows(group), found[-1] if found else None
        if last and last.entry == last.start and last.size + group.size <= piece_bytes:
            found[-1] = last._replace(stop=first + group.rows, size=last.size + group.size)
            continue
        batches = -(-group.rows // step)
        count = min(batches, -(-group.size // piece_bytes))
        cuts = [first + min(group.rows, batches * i // count * step) for i in range(count + 1)]
        found += (Piece(file, first, cuts[i], cuts[i + 1], group.size // count) for i in range(count))
    return found


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    return Footer(piece.file).read(piece.entry, piece.stop, eager=False)


class Footer:
    """For a file whose row groups are read in any order, from any thread: its footer is parsed once, not for each."""

    def __init__(self, file: TextFile, scan_options: Any = None) -> None:
        self._file = file
        self._table = dataclasses.replace(_table(file), scan_options=scan_options)
        self.groups = self._table.groups(file.column)

    def read(self, first_row: int, stop: int, *, eager: bool) -> Iterator[LazyBatch]:
        """The row groups that begin in this range."""
        groups = {group: _batch_rows(group) for group in self.groups if first_row <= group.first_row < stop}
        for group, texts in self._table.texts_of_groups(self._file.column, groups, eager=eager):
            for row, _, parse in tables.cut(self._file, texts):
                yield LazyBatch(row, (texts.first_row - group.first_row) / group.rows, parse)


def _table(file: TextFile) -> ParquetTable:
    return ParquetTable(File.at(file.path), opener=_open).with_footer()


def _open(file: File) -> Any:
    return opening.open_stored(file.path)


def _batch_rows(group: RowGroup) -> int:
    """Pieces are cut at multiples of this, so it decides the shards."""
    return max(1, min(_MAX_BATCH_ROWS, BATCH_BYTES * group.rows // group.size))
