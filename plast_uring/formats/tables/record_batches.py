"""The part of a table that is the same for all formats that a library reads into Arrow's record batches."""

import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError, RangeError
from ...files import File
from .table import ALL, Column, TokenRows, decoding

BATCH_ROWS = 512  # where a library lets us choose: documents may be long


class Records(NamedTuple):
    rows: Any  # a record batch
    entry: bool = True
    mapping: NDArray[np.uint8] | None = None  # of the whole file, if the batch may lie in it


@dataclass(frozen=True)
class RecordBatchTable(abc.ABC):
    file: File

    @abc.abstractmethod
    def schema(self) -> Any: ...

    @abc.abstractmethod
    def batches(self, column: str | None, start: int, stop: int) -> Iterator[Records]:
        """One column, or all, of exactly these rows."""

    @property
    def settings(self) -> Any:
        return None

    @property
    def hashes(self) -> Mapping[str, str]:
        return {}

    def outlined(self) -> None:
        return None

    def columns(self) -> dict[str, Column]:
        """A field of a struct is named by the way to it, with dots."""
        with decoding(self.file.path):
            fields = [(".".join(way), _column(kind)) for way, kind in _fields(self.schema(), ())]
            if len(dict(fields)) < len(fields):
                raise ValueError("two columns have the same name")
            return dict(fields)

    def count(self) -> int:
        with decoding(self.file.path):
            return sum(batch.rows.num_rows for batch in self.batches(self.schema().names[0], 0, ALL))

    def row(self, number: int) -> dict[str, Any]:
        with decoding(self.file.path):
            for batch in self.batches(None, number, number + 1) if 0 <= number < self.count() else ():
                batch.rows.validate(full=True)
                return dict(batch.rows.to_pylist()[0])
        raise RangeError(f"{self.file.path} has no row {number}")

    def tokens(self, column: str, dtype: np.dtype[Any] | None, start: int, stop: int) -> Iterator[TokenRows]:
        with decoding(self.file.path):
            for lists, batch in self._arrays(column, start, stop):
                if len(lists):
                    yield self._rows(lists, batch, column, start)
                start += len(lists)

    def texts(self, column: str, start: int, stop: int) -> Iterator[list[bytes | None]]:
        import pyarrow as pa

        with decoding(self.file.path):
            for texts, _ in self._arrays(column, start, stop):
                # As bytes, so that a row which is not UTF-8 is one bad row, and not a damaged file.
                kinds = {"string": pa.binary, "large_string": pa.large_binary, "string_view": pa.binary_view}
                texts = texts.view(kinds[str(texts.type)]())
                texts.validate(full=True)
                for first in range(0, len(texts), BATCH_ROWS):
                    yield texts[first : first + BATCH_ROWS].to_pylist()

    def _arrays(self, column: str, start: int, stop: int) -> Iterator[tuple[Any, Records]]:
        top, *inner = {".".join(way): way for way, _ in _fields(self.schema(), ())}[column]
        for batch in self.batches(top, start, stop):
            batch.rows.validate()
            array = batch.rows.column(0)
            for name in inner:
                array = array.flatten()[array.type.get_field_index(name)]  # a field of a null struct is null
            yield array, batch

    def _rows(self, lists: Any, batch: Records, column: str, first_row: int) -> TokenRows:
        lists.validate(full=True)
        if hasattr(lists, "sizes"):  # list views, which may lie in any order
            values, lengths = lists.flatten(), numbers(lists.sizes)
        elif hasattr(lists, "offsets"):
            offsets = numbers(lists.offsets)
            values, lengths = lists.values[offsets[0] : offsets[-1]], np.diff(offsets)
        else:
            size = lists.type.list_size
            values, lengths = lists.values.slice(lists.offset * size, len(lists) * size), np.full(len(lists), size)
        if lists.null_count or values.null_count:
            row = next(i for i, tokens in enumerate(lists.to_pylist()) if tokens is None or None in tokens)
            raise DataError(
                f"{self.file.path} has a null in column {column!r}, row {first_row + row} (from 0). Remove such rows."
            )
        tokens = numbers(values)
        lengths = lengths.astype(np.int64)
        base = None
        if batch.mapping is not None and 0 <= tokens.ctypes.data - batch.mapping.ctypes.data < len(batch.mapping):
            base = tokens.ctypes.data - batch.mapping.ctypes.data
        offsets = (np.cumsum(lengths) - lengths) * tokens.itemsize
        return TokenRows(tokens.view(np.uint8), offsets, lengths, tokens.dtype, base, batch.entry)


def numbers(array: Any) -> NDArray[Any]:
    """Unlike `to_numpy`, this never copies, and does not import pandas."""
    dtype = np.dtype(str(array.type))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _fields(parent: Any, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    import pyarrow as pa

    for field in parent:
        if pa.types.is_struct(field.type):
            yield from _fields(field.type, (*above, field.name))
        else:
            yield (*above, field.name), field.type


def _column(kind: Any) -> Column:
    import pyarrow as pa

    name = str(kind)
    if name.partition("<")[0] in ("list", "large_list", "fixed_size_list", "list_view", "large_list_view"):
        return Column(name, "tokens" if pa.types.is_integer(kind.value_type) else "other")
    return Column(name, "text" if name in ("string", "large_string", "string_view") else "other")


def trimmed(rows: Any, first: int, start: int, stop: int) -> Any:
    """The part from `start` up to `stop` of a record batch that begins at row `first`."""
    return rows[max(0, start - first) : max(0, min(stop - first, rows.num_rows))]
