"""Parquet, decoded a row group at a time."""

from collections.abc import Iterator
from typing import Any

from ...files import File, finder
from ...files.finder import indexes
from ..layout import Request
from .record_batches import BATCH_ROWS, RecordBatchTable, Records, trimmed
from .table import Table, decoding

NAME = "parquet"
RANK = 2
SUFFIXES = (".parquet", ".pq")
_BUFFER_BYTES = 2**20


def recognises(request: Request) -> bool:
    return request.is_named(SUFFIXES, (b"PAR1",))


def tables(request: Request) -> list[Table]:
    files = indexes.in_zephon_order(request.folder, finder.shards(request, SUFFIXES))
    return [ParquetTable(File.at(path)) for path in files]


class ParquetTable(RecordBatchTable):
    def schema(self) -> Any:
        with self.file.for_arrow() as source:
            return _open(source).schema_arrow

    def count(self) -> int:
        with decoding(self.file.path), self.file.for_arrow() as source:
            return int(_open(source).metadata.num_rows)

    def batches(self, column: str | None, start: int, stop: int) -> Iterator[Records]:
        with self.file.for_arrow() as source:
            file, end = _open(source), 0
            columns = None if column is None else [column]
            for group in range(file.num_row_groups):
                at = first = end
                end += file.metadata.row_group(group).num_rows
                if end <= start or first >= stop:
                    continue
                for rows in file.iter_batches(BATCH_ROWS, [group], columns, use_threads=False):
                    if (wanted := trimmed(rows, at, start, stop)).num_rows:
                        yield Records(wanted.select(columns) if columns else wanted, entry=at == first)
                    if stop <= (at := at + rows.num_rows) < end:
                        return
                if at != end:
                    raise ValueError(f"row group {group} has {at - first} rows, and the footer says {end - first}")
            if end != file.metadata.num_rows:
                raise ValueError(f"its row groups have {end} rows, and the footer says {file.metadata.num_rows}")


def _open(source: Any) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
