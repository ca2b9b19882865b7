"""Parquet. A place is a row, and a piece may be a part of a row group: many files have only one."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from . import columnar, opening
from .base import BATCH_BYTES, LazyBatch, Piece, TextBatch, TextFile

NAME = "parquet"
_MAX_BATCH_ROWS = 1024  # the footer understates the size of text that repeats
_SMALL_GROUP_BYTES = 16 * 2**20


class _Group(NamedTuple):
    number: int
    first_row: int
    rows: int
    text_bytes: int

    @property
    def batch_rows(self) -> int:
        return max(1, min(_MAX_BATCH_ROWS, BATCH_BYTES * self.rows // self.text_bytes))


@contextmanager
def _open(path: str, metadata: Any = None, buffer_bytes: int = BATCH_BYTES) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with columnar.decoding(path), opening.open_stored(path) as stored:
        yield pq.ParquetFile(
            stored, metadata=metadata, buffer_size=buffer_bytes, pre_buffer=False, page_checksum_verification=True
        )


def _groups(reader: Any, column: tuple[str, ...]) -> Iterator[_Group]:
    """The row groups that have rows."""
    leaf = next(i for i in range(len(reader.schema)) if reader.schema.column(i).path == ".".join(column))
    first_row = 0
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        if group.num_rows:
            yield _Group(number, first_row, group.num_rows, max(1, group.column(leaf).total_uncompressed_size))
        first_row += group.num_rows


def examine(file: TextFile, text: opening.TextReader, column: str | None) -> TextFile:
    with _open(file.path) as reader:
        chosen = columnar.choose_column(file.path, reader.schema_arrow, column)
        return dataclasses.replace(file, column=chosen, text_bytes=sum(g.text_bytes for g in _groups(reader, chosen)))


def pieces(file: TextFile, piece_bytes: int) -> list[Piece]:
    """Small groups in a row form one piece, so that the footer is not read again for each."""
    found: list[Piece] = []
    with _open(file.path) as reader:
        for group in _groups(reader, file.column):
            first, last = group.first_row, found[-1] if found else None
            if last and last.entry == last.start and last.size + group.text_bytes <= piece_bytes:
                found[-1] = last._replace(stop=first + group.rows, size=last.size + group.text_bytes)
                continue
            batches = -(-group.rows // group.batch_rows)
            count = min(batches, -(-group.text_bytes // piece_bytes))
            cuts = [first + min(group.rows, batches * i // count * group.batch_rows) for i in range(count + 1)]
            found += (Piece(file, first, cuts[i], cuts[i + 1], group.text_bytes // count) for i in range(count))
    return found


def lazy_batches(piece: Piece) -> Iterator[LazyBatch]:
    file = piece.file
    with _open(file.path) as reader:
        for group in _groups(reader, file.column):
            if piece.entry <= group.first_row < piece.stop:
                yield from _lazy_batches(file, group, _record_batches(reader, group, file.column))


class Footer:
    """For a file whose row groups are read in any order, from any thread: its footer is parsed once, not for each.

    With `scan_options`, a `ParquetFragmentScanOptions`, they are read by pyarrow's scanner.
    """

    def __init__(self, file: TextFile, scan_options: Any = None) -> None:
        self._file = file
        self._scan_options = scan_options
        with _open(file.path) as reader:
            self.groups = list(_groups(reader, file.column))
            self._metadata = reader.metadata

    def batches(self, first_row: int, stop: int) -> Iterator[TextBatch]:
        """Of the row groups that begin in this range."""
        file, groups = self._file, [group for group in self.groups if first_row <= group.first_row < stop]
        if self._scan_options is None:
            is_small = all(group.text_bytes <= _SMALL_GROUP_BYTES for group in groups)
            with _open(file.path, self._metadata, 0 if is_small else BATCH_BYTES) as reader:  # 0: a group in one read
                for group in groups:
                    record_batches = _record_batches(reader, group, file.column)
                    decoded = _at_once(record_batches) if is_small else record_batches
                    yield from (lazy.parse() for lazy in _lazy_batches(file, group, decoded))
            return
        import pyarrow.dataset as ds

        with columnar.decoding(file.path), opening.open_stored(file.path) as stored:
            fragment = ds.ParquetFileFormat().make_fragment(stored)
            for group in groups:
                scanned = fragment.subset(row_group_ids=[group.number]).to_table(
                    columns={"text": ds.field(*file.column)},
                    fragment_scan_options=self._scan_options,
                    use_threads=False,
                )
                yield from (lazy.parse() for lazy in _lazy_batches(file, group, scanned.to_batches(), ("text",)))


def _record_batches(reader: Any, group: _Group, column: tuple[str, ...]) -> Any:
    return reader.iter_batches(group.batch_rows, [group.number], [".".join(column)], use_threads=False)


def _at_once(record_batches: Iterator[Any]) -> Iterator[Any]:
    """Decode a small group to its end, which frees the decoder: its pages take several times the room of the text."""
    held: collections.deque[Any] = collections.deque()
    size = 0
    for record_batch in record_batches:
        held.append(record_batch)
        if (size := size + record_batch.nbytes) > _SMALL_GROUP_BYTES:
            break
    while held:
        yield held.popleft()
    if size > _SMALL_GROUP_BYTES:  # the text repeats, so the footer understated it
        yield from record_batches


def _lazy_batches(
    file: TextFile, group: _Group, record_batches: Iterable[Any], column: tuple[str, ...] = ()
) -> Iterator[LazyBatch]:
    for row, array in _arrays(record_batches, group, column or file.column):
        for first, _, parse in columnar.batches(file, array, group.first_row + row):
            yield LazyBatch(first, row / group.rows, parse)


def _arrays(record_batches: Iterable[Any], group: _Group, column: tuple[str, ...]) -> Iterator[tuple[int, Any]]:
    """None spans a multiple of `batch_rows`, where pieces are cut, however the library batches."""
    row, step = 0, group.batch_rows
    for record_batch in record_batches:
        array = columnar.text_array(record_batch, column)
        while len(array):
            part = array[: step - row % step]
            yield row, part
            row, array = row + len(part), array[len(part) :]
    if row != group.rows:
        raise OSError(f"row group {group.number} has {row} rows, and the footer promises {group.rows}")
