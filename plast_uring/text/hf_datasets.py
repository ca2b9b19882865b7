"""Recognising the objects of the `datasets` library, without importing it."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

_ROWS_AT_ONCE = 256


class Digests(NamedTuple):
    content_xxh3: str  # of all rows
    first_row_xxh3: str


def is_hf_object(inputs: Any) -> bool:
    """Whether it is a `datasets.Dataset`, an `IterableDataset`, or a column of either."""
    return hasattr(inputs, "features")


def digests(inputs: Any) -> Digests | None:
    """Hashes of the rows in a `datasets.Dataset` or in its column. None for anything else.

    The library's own fingerprint describes how a dataset was made. It can stay the same when the rows change, as when
    a function given to `map` reads a file, so we read the rows instead.
    """
    dataset, column_path = inputs, list[str]()
    while is_hf_object(dataset) and hasattr(dataset, "column_name"):
        dataset, column_path = dataset.source, [dataset.column_name, *column_path]
    is_stored = is_hf_object(dataset) and hasattr(dataset, "cache_files")
    if not is_stored or dataset.format["type"] == "custom":  # a transform makes the rows as they are read
        return None
    if column_path:
        dataset = dataset.select_columns(column_path[0])
    columns, tables = repr((column_path, dataset.format["columns"])), dataset.with_format("arrow")
    return Digests(_digest(columns, tables.iter(_ROWS_AT_ONCE)), _digest(columns, itertools.islice(tables.iter(1), 1)))


def _digest(columns: str, tables: Iterable[Any]) -> str:
    import pyarrow

    digest = xxhash.xxh3_64(columns.encode())
    for table in tables:
        # `take` copies the rows into fresh buffers, so that how they were stored leaves no trace.
        table = table.take(pyarrow.array(range(len(table)))).replace_schema_metadata()
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        digest.update(stream.getvalue())
    return digest.hexdigest()
