"""Parquet with a row for each document, laid out so that an edit changes only the pages around it.

Pages end where the content says, and so do row groups, since a group that moved would change a page at each of its
ends. There is no dictionary: one new id would renumber the rest of its group.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DependencyError
from ...formats.tables import parquet
from .reading import Conversion, Stretch

NAME = parquet.NAME
DTYPES = {"int32": 2**31 - 1}
writes = re.compile(r"data-[0-9]{5,}-of-[0-9]{5,}\.parquet").fullmatch
MAX_DOCUMENT = 2**28  # a row must be whole in memory
WINDOW = 8192
COLUMN = "input_ids"
GROUP_TOKENS = 2**21  # the mean distance between the ends that a row group may take
_FIRST_PYARROW = 21


def write(draft: Path, stretches: Iterable[Stretch], conversion: Conversion) -> str:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if int(pa.__version__.partition(".")[0]) < _FIRST_PYARROW:
        raise DependencyError(
            f"writing Parquet (with content-defined chunking) needs a newer pyarrow than {pa.__version__}. "
            f"Run `pip install 'pyarrow>={_FIRST_PYARROW}'`."
        )
    schema = pa.schema({COLUMN: pa.list_(pa.int32())})
    options = dict.fromkeys(("use_content_defined_chunking", "write_page_index", "write_page_checksum"), True)
    with (
        open(draft, "wb") as file,
        pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False, **options) as writer,
    ):
        for tokens, lengths in _groups(stretches):
            offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
            # From buffers, because `pa.array` would import pandas.
            values = pa.Array.from_buffers(pa.int32(), len(tokens), [None, pa.py_buffer(tokens)])
            rows = pa.Array.from_buffers(schema[0].type, len(lengths), [None, pa.py_buffer(offsets)], children=[values])
            writer.write_table(pa.Table.from_arrays([rows], schema=schema), len(lengths))
    return draft.name


def finish(work: Path, shards: list[str], conversion: Conversion) -> dict[str, str]:
    return {draft: f"data-{number:05d}-of-{len(shards):05d}.parquet" for number, draft in enumerate(shards)}


def _groups(stretches: Iterable[Stretch]) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int64]]]:
    """The row groups. One ends at the first marked document after `GROUP_TOKENS // 4`, or at `8 * GROUP_TOKENS`."""
    held: list[tuple[NDArray[np.int32], NDArray[np.int64]]] = []
    start = 0  # of the group, counted from that of the stretch
    for stretch in stretches:
        tokens, ends = np.concatenate([np.empty(0, np.int32), *stretch.tokens]), np.cumsum(stretch.lengths)
        marked, first = _marked(tokens, stretch.lengths, ends), 0
        while first < len(ends):
            sizes = ends[first:] - start
            (cuts,) = np.nonzero((marked[first:] & (sizes >= GROUP_TOKENS // 4)) | (sizes >= 8 * GROUP_TOKENS))
            stop = first + int(cuts[0]) + 1 if len(cuts) else len(ends)
            held.append((tokens[max(0, start) : ends[stop - 1]], stretch.lengths[first:stop]))
            if len(cuts):
                yield np.concatenate([own for own, _ in held]), np.concatenate([own for _, own in held])
                held, start = [], int(ends[stop - 1])
            first = stop
        start -= len(tokens)
    if held:
        yield np.concatenate([own for own, _ in held]), np.concatenate([own for _, own in held])


def _marked(tokens: NDArray[np.int32], lengths: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Documents picked by a hash of their content alone, each with a chance in proportion to its length."""
    sums: NDArray[Any] = np.zeros(len(lengths), np.int64)
    if (filled := lengths > 0).any():
        sums[filled] = np.add.reduceat(tokens, (ends - lengths)[filled], dtype=np.int64)
    mixed = (sums + (lengths << 32)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    draws: NDArray[np.int64] = ((mixed >> np.uint64(32)).astype(np.int64) * GROUP_TOKENS) >> 32
    return draws < lengths
