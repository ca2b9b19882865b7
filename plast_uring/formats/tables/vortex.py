"""Vortex, decoded by its own library."""

from collections.abc import Iterator
from typing import Any

from ...errors import DependencyError
from ...files import File, finder
from ...files.finder import indexes
from ..layout import Request
from .record_batches import RecordBatchTable, Records
from .table import BATCH_ROWS, Table, decoding

NAME = "vortex"
RANK = 2
SUFFIXES = (".vortex",)


def recognises(request: Request) -> bool:
    return request.is_named(SUFFIXES, (b"VTXF",))


def tables(request: Request) -> list[Table]:
    files = indexes.in_zephon_order(request.folder, finder.shards(request, SUFFIXES))
    return [VortexTable(File.at(path)) for path in files]


class VortexTable(RecordBatchTable):
    def schema(self) -> Any:
        return self._open().dtype.to_arrow_schema()

    def count(self) -> int:
        with decoding(self.file.path):
            return len(self._open())

    def batches(self, column: str | None, start: int, stop: int) -> Iterator[Records]:
        file = self._open()
        scan = file.to_repeated_scan(None if column is None else [column], batch_size=BATCH_ROWS)
        if start < (stop := min(stop, len(file))):
            yield from map(Records, scan.execute(row_range=(start, stop)).to_arrow())

    def _open(self) -> Any:
        try:
            import vortex
        except ImportError:
            raise DependencyError(
                f"{self.file.path} is a Vortex file, which needs Vortex's library. Run `pip install vortex-data`, "
                "or `pip install '.[vortex]'` in the checkout."
            ) from None
        return vortex.open(self.file.local_path(), without_segment_cache=True)
