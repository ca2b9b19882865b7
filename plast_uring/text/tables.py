"""Text columns of the formats that `formats` parses, such as MDS, litData and Vortex. A place is a row."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from .. import formats
from ..errors import DataError
from ..files import paths, remote
from ..formats.tables.table import Table
from . import arrow, base, columns, parquet
from .base import BATCH_BYTES, END, LazyBatch, Piece, RowProblem, TextBatch, TextFile

NAME = "shard"
_OWN_READERS = (arrow.NAME, parquet.NAME)


def table_at(path: str) -> Table | None:
    return formats.table_at(path, but=_OWN_READERS) if not remote.is_url(path) or paths.exists(path) else None


def examine(file: TextFile, table: Table, wanted: str | None) -> TextFile:
    own = table.columns()
    (name,) = columns.choose(file.path, {(name,): column.holds == "text" for name, column in own.items()}, wanted)
    if own[name].holds not in ("text", "bytes"):
        raise DataError(
            f"column {name!r} of {file.path} holds {own[name].type}, not text. Pass another as text_column."
        )
    return dataclasses.replace(file, column=(name,), dialect=(table.count(),))


def pieces(file: TextFile, piece_bytes: int) -> list[Piece]:
    rows = int(file.dialect[0])
    count = max(1, min(rows, -(-file.text_bytes // piece_bytes)))
    cuts = [*(rows * i // count for i in range(count)), END]
    return [Piece(file, start, start, stop, file.text_bytes // count) for start, stop in itertools.pairwise(cuts)]


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file, row = piece.file, piece.entry
    table = table_at(file.path)
    if table is None or table.file.path != file.path or table.file.status.st_mtime_ns != file.modified_ns:
        raise DataError(f"{file.path} changed while it was read. Run the job again once its folder stays as it is.")
    for texts in table.texts(file.column[0], piece.entry, piece.stop):
        start = size = 0
        for stop, text in enumerate(texts, 1):
            if (size := size + len(text or b"")) >= BATCH_BYTES or stop == len(texts):
                parse = functools.partial(_parse, file, texts[start:stop], row + start)
                yield LazyBatch(row + start, (row + stop) / max(1, int(file.dialect[0])), parse)
                start, size = stop, 0
        row += len(texts)


def _parse(file: TextFile, texts: list[bytes | None], first_row: int) -> TextBatch:
    batch = TextBatch([], [])
    for row, text in enumerate(texts, first_row + 1):
        try:
            if text is None:
                raise RowProblem(f"its column {file.column[0]!r} is null")
            batch.texts.append(base.decoded(text, "utf-8"))
        except RowProblem as problem:
            batch.bad_rows.append(base.BadRow(row, problem.reason, "Mend, split or remove it"))
    return batch
