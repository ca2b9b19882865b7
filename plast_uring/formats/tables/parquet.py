"""Parquet, decoded a row group at a time."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...files import File, finder
from ...files.finder import indexes
from ..layout import Request
from .columns import Way
from .record_batches import RecordBatchTable, Records, array_at, texts_in, trimmed
from .table import BATCH_ROWS, Section, Table, Texts, decoding

NAME = "parquet"
RANK = 2
SUFFIXES = (".parquet", ".pq")
_BUFFER_BYTES = 2**20
_SMALL_GROUP_BYTES = 16 * 2**20


def recognises(request: Request) -> bool:
    return request.is_named(SUFFIXES, (b"PAR1",))


def tables(request: Request) -> list[Table]:
    files = indexes.in_zephon_order(request.folder, finder.shards(request, SUFFIXES))
    return [ParquetTable(File.at(path)) for path in files]


class RowGroup(NamedTuple):
    number: int
    first_row: int
    rows: int
    size: int  # the unpacked bytes of one column, and at least 1


@dataclass(frozen=True)
class ParquetTable(RecordBatchTable):
    opener: Callable[[File], Any] = File.for_arrow
    footer: Any = None
    scan_options: Any = None  # a `ParquetFragmentScanOptions`, to have pyarrow's scanner read the groups of text

    def with_footer(self) -> "ParquetTable":
        """The same table, which does not parse its footer again."""
        with decoding(self.file.path, MemoryError), self._open() as reader:
            return replace(self, footer=reader.metadata)

    def schema(self) -> Any:
        with self._open() as reader:
            return reader.schema_arrow

    def count(self) -> int:
        return int(self.with_footer().footer.num_rows)

    def groups(self, way: Way) -> list[RowGroup]:
        """The row groups that have rows, each with the size of this column."""
        with decoding(self.file.path, MemoryError), self._open() as reader:
            leaf = [column.path for column in reader.schema].index(".".join(way))
            return list(_groups(reader.metadata, leaf))

    def sections(self) -> list[Section]:
        footer = self.with_footer().footer
        return [Section(g.first_row, g.rows, footer.row_group(g.number).total_byte_size) for g in _groups(footer)]

    def batches(self, column: str | None, start: int, stop: int) -> Iterator[Records]:
        columns, end = None if column is None else [column], 0
        with self._open() as reader:
            for group in _groups(reader.metadata):
                end = group.first_row + group.rows
                if end <= start or group.first_row >= stop:
                    continue
                for at, rows in _numbered(group, _decode(reader, group, columns, BATCH_ROWS)):
                    if (wanted := trimmed(rows, at, start, stop)).num_rows:
                        yield Records(wanted.select(columns) if columns else wanted, entry=at == group.first_row)
                    if stop <= at + rows.num_rows < end:
                        return
            if end != reader.metadata.num_rows:
                raise ValueError(f"its row groups have {end} rows, and the footer says {reader.metadata.num_rows}")

    def texts_of_groups(
        self, way: Way, steps: Mapping[RowGroup, int], *, eager: bool
    ) -> Iterator[tuple[RowGroup, Texts]]:
        """Each group, so many rows at a time. `eager` is for a caller that keeps many files open, and reads all."""
        with decoding(self.file.path, MemoryError):
            groups = self._decoded(way, steps, eager) if self.scan_options is None else self._scanned(way, steps)
            for group, batches in groups:
                step = steps[group]
                for row, rows in _numbered(group, batches):
                    array = array_at(rows, way) if self.scan_options is None else rows.column(0)
                    rest = (group.first_row - row) % step  # of a step, where the library has cut its batches elsewhere
                    for part, first_row in ((array[:rest], row), (array[rest:], row + rest)):
                        yield from ((group, texts) for texts in texts_in(part, first_row, step))

    def _decoded(self, way: Way, steps: Mapping[RowGroup, int], eager: bool) -> Iterator[tuple[RowGroup, Any]]:
        at_once = eager and all(group.size <= _SMALL_GROUP_BYTES for group in steps)
        with self._open(0 if at_once else _BUFFER_BYTES) as reader:  # 0: a group in one read
            for group, step in steps.items():
                batches = _decode(reader, group, [".".join(way)], step)
                yield group, _at_once(batches) if at_once else batches

    def _scanned(self, way: Way, groups: Iterable[RowGroup]) -> Iterator[tuple[RowGroup, Any]]:
        import pyarrow.dataset as ds

        options = {"columns": {"text": ds.field(*way)}, "fragment_scan_options": self.scan_options}
        with self.opener(self.file) as source:
            fragment = ds.ParquetFileFormat().make_fragment(source)
            for group in groups:
                scanned = fragment.subset(row_group_ids=[group.number]).to_table(**options, use_threads=False)
                yield group, scanned.to_batches()

    @contextlib.contextmanager
    def _open(self, buffer_bytes: int = _BUFFER_BYTES) -> Iterator[Any]:
        import pyarrow.parquet as pq

        with self.opener(self.file) as source:
            yield pq.ParquetFile(
                source,
                metadata=self.footer,
                buffer_size=buffer_bytes,
                pre_buffer=False,
                page_checksum_verification=True,
            )


def _groups(footer: Any, leaf: int | None = None) -> Iterator[RowGroup]:
    first_row = 0
    for number in range(footer.num_row_groups):
        if (group := footer.row_group(number)).num_rows:
            size = 0 if leaf is None else group.column(leaf).total_uncompressed_size
            yield RowGroup(number, first_row, group.num_rows, max(1, size))
        first_row += group.num_rows


def _decode(reader: Any, group: RowGroup, columns: list[str] | None, step: int) -> Any:
    return reader.iter_batches(step, [group.number], columns, use_threads=False)


def _numbered(group: RowGroup, batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """The record batches of a group, each with its first row in the file."""
    count = 0
    for rows in batches:
        yield group.first_row + count, rows
        count += rows.num_rows
    if count != group.rows:
        raise ValueError(f"row group {group.number} has {count} rows, and the footer says {group.rows}")


def _at_once(batches: Iterator[Any]) -> Iterator[Any]:
    """Decode a small group to its end, which frees the decoder: its pages take several times the room of the text."""
    held: collections.deque[Any] = collections.deque()
    size = 0
    for rows in batches:
        held.append(rows)
        if (size := size + rows.nbytes) > _SMALL_GROUP_BYTES:
            break
    while held:
        yield held.popleft()
    if size > _SMALL_GROUP_BYTES:  # the text repeats, so the footer understated it
        yield from batches
