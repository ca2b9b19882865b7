"""What Parquet and Arrow share: a schema, and arrays of text."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import DataError, PlastError
from . import base, columns
from .base import BATCH_BYTES, BadRow, RowProblem, TextBatch, TextFile

_STRINGS = ("string", "large_string", "string_view")
_OFFSETS = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}


@contextmanager
def decoding(path: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, PlastError | MemoryError) or getattr(error, "errno", None):
            raise
        reason = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"{path} is damaged or cut off: {reason}. Fetch or write it again.") from None


def _fields(parent: Any, above: columns.Column) -> Iterator[tuple[columns.Column, str]]:
    import pyarrow as pa

    for field in parent:
        column, kind = (*above, field.name), field.type
        yield column, str(kind.value_type if pa.types.is_dictionary(kind) else kind)
        if pa.types.is_struct(kind):
            yield from _fields(kind, column)


def choose_column(path: str, schema: Any, wanted: str | None) -> columns.Column:
    fields = list(_fields(schema, ()))
    column = columns.choose(path, {column: kind in _STRINGS for column, kind in fields}, wanted)
    kind, *others = (kind for other, kind in fields if other == column)
    if others:
        raise DataError(f"{path} has several columns named {'.'.join(column)!r}. Write it again with one.")
    if kind not in (*_STRINGS, "binary", "large_binary", "binary_view", "null"):
        raise DataError(f"column {'.'.join(column)!r} of {path} holds {kind}, not text. Pass another as text_column.")
    return column


def text_array(record_batch: Any, column: columns.Column) -> Any:
    array = record_batch.column(column[0])
    for name in column[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # a field of a null struct is null
    return array


def validate_references(array: Any) -> None:
    """Views and dictionary indices from a file must be checked before the library follows them."""
    if str(array.type) not in _OFFSETS:
        array.validate(full=True)


def batches(file: TextFile, array: Any, first_row: int) -> Iterator[tuple[int, int, Callable[[], TextBatch]]]:
    """Cut an array by the size of its text. Gives each part's first row, counted from 0, its bytes and its parser."""
    import pyarrow as pa

    if str(array.type) not in _OFFSETS:
        array = array.cast(pa.large_binary())
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, _OFFSETS[str(array.type)], array.offset + len(array) + 1)[array.offset :]
    content = memoryview(data or b"")
    if offsets[0] < 0 or offsets[-1] > len(content) or (offsets[1:] < offsets[:-1]).any():
        raise OSError(f"the offsets from row {first_row + 1} on are out of order")
    start = 0
    while start < len(array):
        stop = min(len(array), int(np.searchsorted(offsets, np.int64(offsets[start]) + BATCH_BYTES)))
        parse = functools.partial(
            _parse, file, array[start:stop], content, offsets[start : stop + 1], first_row + start
        )
        yield first_row + start, int(offsets[stop] - offsets[start]), parse
        start = stop


def _parse(file: TextFile, array: Any, content: memoryview, offsets: Any, first_row: int) -> TextBatch:
    batch, bounds, name = TextBatch([], []), offsets.tolist(), ".".join(file.column)
    nulls = array.is_null().to_pylist() if array.null_count else [False] * len(array)
    for i, null in enumerate(nulls):
        if null:
            batch.bad_rows.append(RowProblem(f"its column {name!r} is null").at(first_row + i + 1))
            continue
        try:
            batch.texts.append(base.decoded(content[bounds[i] : bounds[i + 1]], "utf-8"))
        except RowProblem as problem:
            batch.bad_rows.append(BadRow(first_row + i + 1, problem.reason, "Mend, split or remove it"))
    return batch
