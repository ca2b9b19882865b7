"""The scan of one table: where its documents end, and either the runs of its tokens or blocks to decode."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...errors import DataError
from ...files import File, parallel, remote
from ..layout import AUTO, bare
from . import mask_columns
from .columns import PACKED_LENGTHS, choose_tokens
from .scan_file import Scan
from .table import ALL, Table, TokenRows

BLOCK_BYTES = 2**20  # smaller row groups, batches and frames are decoded several at a time
_SAMPLE_BYTES = 4096


class BlockHash:
    """A hash of a block's tokens and row lengths. It does not depend on how a library batches the rows."""

    def __init__(self) -> None:
        self._tokens, self._lengths = xxhash.xxh3_64(), xxhash.xxh3_64(seed=1)

    def add(self, rows: TokenRows) -> NDArray[np.uint8]:
        tokens = rows.joined()
        self._tokens.update(tokens.data)
        self._lengths.update(rows.lengths.tobytes())
        return tokens

    @property
    def value(self) -> int:
        return (self._tokens.intdigest() ^ self._lengths.intdigest()) >> 1


def scan(table: Table, column: str | None, dtype: np.dtype[Any] | None, mask: str | None = AUTO) -> Scan:
    column = choose_tokens(table.file.path, table.columns(), column, dtype)
    found = mask_columns.find(table, column, mask)
    if found.padding and not mask_columns.has_zeros(table, found.padding, dtype):
        found = found._replace(padding=None)
    facts, arrays = _scan_tokens(table, column, dtype, found.padding)
    if (bits := mask_columns.loss_bits(table, column, dtype, found)) is not None:
        arrays["mask"] = bits
    return Scan(facts | {"mask": mask, "padding": found.padding, "loss_columns": found.loss}, arrays)


def _scan_tokens(table: Table, column: str, dtype: np.dtype[Any] | None, padding: str | None) -> Scan:
    outline = table.outlined() if remote.is_url(table.file.path) and not padding else None  # it spares the download
    parts = (rows for rows in mask_columns.unpadded(outline or table, column, dtype, padding) if len(rows.lengths))
    first = next(parts, None)
    if first is None:
        facts = {"column": column, "dtype": None, "rows": 0, "tokens": 0, "digest": "empty"}
        return Scan(facts, {"documents": np.zeros(1, np.int64)})
    tally = _Tally(table.file.path, first.dtype, table.file if outline else None)
    counted = tally.count(itertools.chain([first], parts))
    where = _blocks(counted) if first.base is None else _runs(counted)
    if where is None:  # only some batches are compressed
        tally = _Tally(table.file.path, first.dtype)
        where = _blocks(tally.count(mask_columns.unpadded(table, column, dtype, padding)))
    documents = np.cumsum(np.concatenate(tally.lengths))
    tally.digest.update(documents.data)
    facts = {"column": column, "dtype": first.dtype.name, "rows": tally.rows, "tokens": int(documents[-1])}
    facts["digest"] = tally.digest.hexdigest()
    if table.columns()[column].holds == "bytes":
        facts["likelier_bits"] = bare.likelier_bits(first.joined()[: bare.SAMPLE_BYTES].tobytes(), first.dtype)
    if is_packed(table) and column != PACKED_LENGTHS:
        documents = _packed_documents(table, documents)
    facts["documents"] = len(documents) - 1
    return Scan(facts | where.facts, {"documents": documents, **where.arrays})


def is_packed(table: Table) -> bool:
    """Whether each row may hold several documents, whose lengths another column has."""
    return (column := table.columns().get(PACKED_LENGTHS)) is not None and column.holds == "tokens"


def _packed_documents(table: Table, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Split TRL's packed rows into documents. `rows` and the result list the first tokens, then the end."""
    parts = list(table.tokens(PACKED_LENGTHS, None, 0, ALL))
    lengths = np.concatenate([[0], *(part.joined().view(part.dtype).astype(np.int64) for part in parts)])
    documents, last_of_row = np.cumsum(lengths), np.cumsum(np.concatenate([[0], *(part.lengths for part in parts)]))
    wrong = (documents[last_of_row] != rows) | (np.minimum.accumulate(lengths)[last_of_row] < 0)
    if wrong.any():
        raise DataError(
            f"the {PACKED_LENGTHS} of row {int(wrong.argmax()) - 1} (from 0) of {table.file.path} do not add up to its "
            "tokens. Pack the data again, or remove that column to have one document for each row."
        )
    return documents


class _Tally:
    """Saved states depend on the digest, so it can never change. A packed and an unpacked shard have the same."""

    def __init__(self, path: str, dtype: np.dtype[Any], outlined: File | None = None) -> None:
        self._path, self._dtype, self._outlined = path, dtype, outlined
        self.rows = 0
        self.lengths = [np.zeros(1, np.int64)]
        self.digest = xxhash.xxh3_64()

    def count(self, parts: Iterable[TokenRows]) -> Iterator[TokenRows]:
        for rows in parts:
            if rows.dtype != self._dtype:
                raise DataError(f"{self._path} has both {self._dtype} and {rows.dtype} rows. Write it with one type.")
            numbers = np.arange(self.rows, self.rows + len(rows.lengths))
            chosen = (numbers & (numbers - 1) == 0) | (numbers % 1024 == 0)
            sizes = np.minimum(rows.lengths[chosen] * rows.dtype.itemsize, _SAMPLE_BYTES)
            for sample in self._samples(rows, list(zip(rows.offsets[chosen].tolist(), sizes.tolist(), strict=True))):
                self.digest.update(sample)
            self.rows += len(rows.lengths)
            self.lengths.append(rows.lengths)
            yield rows

    def _samples(self, rows: TokenRows, ranges: list[tuple[int, int]]) -> Iterator[Any]:
        if (file := self._outlined) is None:
            return (rows.content[offset : offset + size].data for offset, size in ranges)
        return parallel.in_order(lambda own: file.read(*own), ranges, remote=True)


def _runs(parts: Iterable[TokenRows]) -> Scan | None:
    found = []
    for rows in parts:
        if not (filled := rows.lengths > 0).any():
            continue
        if rows.base is None:
            return None
        found.append((rows.offsets[filled] + rows.base, rows.lengths[filled]))
        width = rows.dtype.itemsize
    if not found:
        return Scan({}, {})
    offsets, lengths = map(np.concatenate, zip(*found, strict=True))
    ends = offsets + lengths * width
    (heads,) = np.nonzero(np.append(True, offsets[1:] != ends[:-1]))
    firsts = np.append((np.cumsum(lengths) - lengths)[heads], lengths.sum())
    facts: dict[str, Any] = {"offset": int(offsets[0])}
    if len(heads) == 1:
        return Scan(facts, {})
    sizes, strides = np.diff(firsts), np.diff(offsets[heads])
    if (sizes == sizes[0]).all() and (strides == strides[0]).all():
        return Scan(facts | {"regular": [int(sizes[0]), int(strides[0])]}, {})
    return Scan(facts, {"runs": np.stack([firsts, np.append(offsets[heads], ends[-1])])})


def _blocks(parts: Iterable[TokenRows]) -> Scan:
    """The table has three rows: each block's first row, first byte and hash. A last column has the ends."""
    table, digest, row, byte = [[0, 0, 0]], BlockHash(), 0, 0
    for rows in parts:
        if rows.entry and byte - table[-1][1] >= BLOCK_BYTES and rows.lengths.any():
            table[-1][2], digest = digest.value, BlockHash()
            table.append([row, byte, 0])
        byte += len(digest.add(rows))
        row += len(rows.lengths)
    table[-1][2] = digest.value
    return Scan({}, {"blocks": np.array([*table, [row, byte, 0]], np.int64).T} if byte else {})
