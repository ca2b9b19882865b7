"""The part of a table that is the same for all formats that a library reads into Arrow's record batches."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from .columns import Column, Holds, Way
from .table import ALL, BATCH_ROWS, LazyRows, Table, Texts, TokenRows, decoding

_LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
_HOLDS: dict[str, Holds] = {
    **dict.fromkeys(("string", "large_string", "string_view"), "text"),
    **dict.fromkeys(("binary", "large_binary", "binary_view", "null"), "binary"),
}
_OFFSETS = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}


class Records(NamedTuple):
    rows: Any  # a record batch
    entry: bool = True
    mapping: NDArray[np.uint8] | None = None  # of the whole file, if the batch may lie in it


class RecordBatchTable(Table):
    @abc.abstractmethod
    def schema(self) -> Any: ...

    @abc.abstractmethod
    def batches(self, column: str | None, start: int, stop: int) -> Iterator[Records]:
        """One column, or all, of exactly these rows."""

    def all_columns(self) -> list[Column]:
        with decoding(self.file.path):
            return list(_columns(self.schema(), ()))

    def count(self) -> int:
        with decoding(self.file.path):
            return sum(batch.rows.num_rows for batch in self.batches(self.schema().names[0], 0, ALL))

    def tokens(self, column: str, dtype: np.dtype[Any] | None, start: int, stop: int) -> Iterator[TokenRows]:
        with decoding(self.file.path):
            way = self.columns()[column].way
            for batch in self.batches(way[0], start, stop):
                if len(lists := array_at(batch.rows, way)):
                    yield self._token_rows(lists, batch, column, start)
                start += len(lists)

    def texts(self, way: Way, start: int, stop: int) -> Iterator[Texts]:
        with decoding(self.file.path):
            for batch in self.batches(way[0], start, stop):
                yield from texts_in(text_array(batch.rows, way), start, BATCH_ROWS)
                start += batch.rows.num_rows

    def rows(self, names: Sequence[str], start: int) -> Iterator[LazyRows]:
        with decoding(self.file.path, MemoryError):
            for batch in self.batches(None, start, ALL):
                (rows := batch.rows.select(names)).validate(full=True)
                yield from self._lazily(rows.num_rows, functools.partial(_as_dicts, rows))

    def check(self, columns: list[Column]) -> None:
        with decoding(self.file.path):
            for batch in self.batches(None, 0, ALL) if columns else ():
                batch.rows.validate(full=True)

    def _row(self, number: int) -> dict[str, Any]:
        rows = next(self.batches(None, number, number + 1)).rows
        rows.validate(full=True)
        return dict(rows.to_pylist()[0])

    def _token_rows(self, lists: Any, batch: Records, column: str, first_row: int) -> TokenRows:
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
        if not str(values.type).startswith(("int", "uint")):  # a mask
            values = values.cast("uint8" if str(values.type) == "bool" else "double")
        tokens = numbers(values)
        lengths = lengths.astype(np.int64)
        base = None
        if batch.mapping is not None and 0 <= tokens.ctypes.data - batch.mapping.ctypes.data < len(batch.mapping):
            base = tokens.ctypes.data - batch.mapping.ctypes.data
        offsets = (np.cumsum(lengths) - lengths) * tokens.itemsize
        return TokenRows(tokens.view(np.uint8), offsets, lengths, tokens.dtype, base, batch.entry)


def _as_dicts(rows: Any, start: int, stop: int) -> list[dict[str, Any]]:
    return list(rows[start:stop].to_pylist())


def numbers(array: Any) -> NDArray[Any]:
    """Unlike `to_numpy`, this never copies, and does not import pandas."""
    dtype = np.dtype(str(array.type))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def array_at(rows: Any, way: Way) -> Any:
    """A column of a record batch."""
    rows.validate()
    array = rows.column(way[0])
    for name in way[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # a field of a null struct is null
    return array


def text_array(rows: Any, way: Way) -> Any:
    """Views and dictionary indices that come straight from a file are checked before the library follows them."""
    import pyarrow as pa

    array = array_at(rows, way)
    if str(array.type) == "string_view":  # as bytes, so that a row which is not UTF-8 is one bad row, and not damage
        array = array.view(pa.binary_view())
    array.validate(full=str(array.type) not in _OFFSETS)
    return array


def texts_in(array: Any, first_row: int, step: int) -> Iterator[Texts]:
    """An array of strings, `step` rows at a time."""
    import pyarrow as pa

    for start in range(0, len(array), step):
        part = array[start : start + step]
        if str(part.type) not in _OFFSETS:
            part = part.cast(pa.large_binary())
        _, offset_buffer, data = part.buffers()
        offsets = np.frombuffer(offset_buffer, _OFFSETS[str(part.type)], part.offset + len(part) + 1)[part.offset :]
        content = memoryview(data or b"")
        if offsets[0] < 0 or offsets[-1] > len(content) or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"the offsets from row {first_row + start + 1} on are out of order")
        nulls = {i for i, null in enumerate(part.is_null().to_pylist()) if null} if part.null_count else ()
        yield Texts(content, offsets[:-1], offsets[1:], first_row + start, nulls)


def _columns(parent: Any, above: Way) -> Iterator[Column]:
    import pyarrow as pa

    for field in parent:
        way, kind = (*above, field.name), field.type
        if pa.types.is_struct(kind):
            yield Column(way, str(kind), "columns")
            yield from _columns(kind, way)
        elif str(kind).partition("<")[0] in _LISTS:
            yield Column(way, str(kind), "tokens" if pa.types.is_integer(kind.value_type) else "other")
        else:
            values = kind.value_type if pa.types.is_dictionary(kind) else kind
            yield Column(way, str(kind), _HOLDS.get(str(values), "other"))


def trimmed(rows: Any, first: int, start: int, stop: int) -> Any:
    """The part from `start` up to `stop` of a record batch that begins at row `first`."""
    return rows[max(0, start - first) : max(0, min(stop - first, rows.num_rows))]
