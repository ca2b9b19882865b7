"""The text column of a table, which `formats.tables` reads.

As a reader, this serves the formats that can begin at any row, such as MDS, litData and Vortex. A place is a row.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from .. import formats
from ..errors import DataError
from ..files import paths, remote
from ..formats.tables import arrow, columns, parquet
from ..formats.tables.table import Table, Texts
from . import base
from .base import BATCH_BYTES, END, LazyBatch, Piece, RowProblem, TextBatch, TextFile

NAME = "shard"
_OWN_CUTS = (arrow.NAME, parquet.NAME)


def table_at(path: str) -> Table | None:
    return formats.table_at(path, but=_OWN_CUTS) if not remote.is_url(path) or paths.exists(path) else None


def text_column(table: Table, wanted: str | None) -> columns.Way:
    def sample(column: columns.Column) -> list[str]:
        parts = table.texts(column.way, 0, columns.SAMPLED_ROWS)
        cells = (own.content[start:end] for own in parts for start, end in zip(own.starts, own.ends, strict=True))
        return [str(cell, "utf-8", "replace") for cell in cells]

    return columns.choose_typed_text(table.file.path, table.all_columns(), wanted, sample).way


def examine(file: TextFile, table: Table, wanted: str | None) -> TextFile:
    return dataclasses.replace(file, column=text_column(table, wanted), dialect=(table.count(),))


def pieces(file: TextFile, piece_bytes: int) -> list[Piece]:
    rows = int(file.dialect[0])
    count = max(1, min(rows, -(-file.text_bytes // piece_bytes)))
    cuts = [*(rows * i // count for i in range(count)), END]
    return [Piece(file, start, start, stop, file.text_bytes // count) for start, stop in itertools.pairwise(cuts)]


def table_of(file: TextFile) -> Table:
    table = table_at(file.path)
    if table is None or table.file.path != file.path or table.file.status.st_mtime_ns != file.modified_ns:
        raise DataError(f"{file.path} changed while it was read. Run the job again once its folder stays as it is.")
    return table


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file = piece.file
    for texts in table_of(file).texts(file.column, piece.entry, piece.stop):
        for row, _, parse in cut(file, texts):
            yield LazyBatch(row, row / int(file.dialect[0]), parse)


def cut(file: TextFile, texts: Texts) -> Iterator[tuple[int, int, Callable[[], TextBatch]]]:
    """Cut rows into batches by the size of their text. Gives each one's first row, its bytes and its parser."""
    before, start = np.append(0, np.cumsum(texts.ends - texts.starts, dtype=np.int64)), 0
    while start < len(texts.starts):
        stop = min(len(texts.starts), int(np.searchsorted(before, before[start] + BATCH_BYTES)))
        parse = functools.partial(_parse, file, texts, start, stop)
        yield texts.first_row + start, int(before[stop] - before[start]), parse
        start = stop


def _parse(file: TextFile, texts: Texts, start: int, stop: int) -> TextBatch:
    batch, content = TextBatch([], [], []), texts.content
    bounds = zip(texts.starts[start:stop].tolist(), texts.ends[start:stop].tolist(), strict=True)
    for i, (first, end) in enumerate(bounds, start):
        try:
            if i in texts.nulls:
                raise RowProblem(f"its column {'.'.join(file.column)!r} is null")
            if end - first > base.MAX_DOCUMENT_BYTES:
                raise base.too_long()
            batch.texts.append(str(content[first:end], "utf-8"))  # a value, in which U+FEFF is a character
            batch.rows.append(texts.first_row + i + 1)
        except RowProblem as problem:
            batch.bad_rows.append(problem.at(texts.first_row + i + 1))
        except UnicodeDecodeError as error:
            reason = base.undecodable(error, "utf-8").reason
            batch.bad_rows.append(RowProblem(reason).at(texts.first_row + i + 1))
    return batch
