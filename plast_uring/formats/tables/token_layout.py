"""From the tables of any format to a layout, by way of the scans."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import arguments
from ...errors import ArgumentError, DataError
from ...files import cache
from ...files.finder import indexes
from ..layout import Layout, Masks, Request, Shard, Shards, bare, made
from . import mask_columns, offline_index, token_scan
from .scan_cache import Documents, Scans, StoredScans, parsing, rises
from .table import Table

_SCAN_VERSION = 3  # in the cache's key. It rises when a scan finds more
_MASK_BLOCK_BYTES = 2**20


def describe(name: str, tables: Sequence[Table], request: Request) -> Layout:
    files = [table.file for table in tables]
    scans = Scans(
        files,
        [name, _SCAN_VERSION, request.column, request.mask, str(request.dtype), [table.settings for table in tables]],
        [functools.partial(token_scan.scan, table, request.column, request.dtype, request.mask) for table in tables],
        request.cache,
        functools.partial(_from_index, name, tables, request.column, request.mask, request.folder is not None),
    )
    results = scans.results
    with parsing(results.path):
        filled = [(file.path, facts) for file, facts in zip(files, results.entries, strict=True) if facts["tokens"]]
        if not filled:
            raise DataError(f"the dataset at {request.place} holds no tokens. Check the path, or write it again.")
        first_path, first = filled[0]
        for path, facts in filled:
            if facts["column"] != first["column"]:
                raise ArgumentError(
                    f"{first_path} and {path} differ in the column of their tokens ({first['column']!r} and "
                    f"{facts['column']!r}). Pass column=."
                )
            if (own := facts.get("loss_columns", [])) != first.get("loss_columns", []):
                raise ArgumentError(
                    f"{first_path} and {path} differ in their masks ({first['loss_columns']} and {own}). Open them "
                    "separately, or pass mask=None to ignore the masks."
                )
        names = {facts["dtype"] for _, facts in filled}
        types = {own: arguments.integer_dtype(f"the type in {results.path}", own) for own in names}
        dtype, shards = made.common_dtype(types.values()), []
        for number, table in enumerate(tables):
            stored = types.get(scans.facts(number)["dtype"], dtype)
            shard = made.widened(_shard(table, scans, number, stored), stored, dtype)
            shards.append(shard._replace(mask=_mask(shard, scans, number) if request.mask else None))
        masks = Masks(" & ".join(first["loss_columns"])) if any(shard.mask for shard in shards) else None
        padding = next((facts["padding"] for _, facts in filled if facts.get("padding")), None)
        for path, facts in [(path, facts) for path, facts in filled if facts.get("likelier_bits")][:1]:
            bare.warn_of_width(path, dtype, facts["likelier_bits"])
    return Layout(name, dtype, Shards.of(shards), column=first["column"], masks=masks, padding=padding)


def _from_index(
    name: str, tables: Sequence[Table], column: str | None, mask: str | None, whole: bool
) -> StoredScans | None:
    """An index of release 0.1 took each row for one document, and knew no masks. So it cannot serve all tables."""
    results = offline_index.for_tokens(name, [table.file for table in tables], column, whole)
    if results is None:
        return None
    if "mask" not in (first := results.entries[0]):
        is_plain = not token_scan.is_packed(tables[0]) and not any(mask_columns.find(tables[0], first["column"], mask))
        return results if is_plain else None
    has_padding = any(facts["padding"] for facts in results.entries)
    return results if mask == first["mask"] or (mask is None and not has_padding) else None


def _mask(shard: Shard, scans: Scans, number: int) -> Shard | None:
    if (place := scans.facts(number)["arrays"].get("mask")) is None:
        return None
    size, digest = -(-shard.tokens // 8), str(place[2])
    bits = _ScannedBits(scans, number, size, cache.key("mask", size, digest, shard.path, shard.file.stamp))
    return Shard(shard.path, shard.status, size, blocks=bits, digest=digest)


def _shard(table: Table, scans: Scans, number: int, dtype: np.dtype[Any]) -> Shard:
    facts, file = scans.facts(number), table.file
    tokens, rows = indexes.count(facts, "tokens", 2**48), indexes.count(facts, "rows", 2**48)
    count = indexes.count(facts, "documents", 2**48) if "documents" in facts else rows
    shard = Shard(*file, tokens, documents=Documents(scans, number, count, tokens), digest=str(facts["digest"]))
    size = tokens * dtype.itemsize
    if not tokens:
        return shard
    if "blocks" in facts["arrays"]:

        def fits(flat: NDArray[np.int64]) -> bool:
            first_rows, starts, _ = flat.reshape(3, -1)
            return rises(first_rows, 0, rows) and rises(starts, 0, size) and bool(np.diff(starts).all())

        blocks = scans.array(number, "blocks", fits).reshape(3, -1).copy()
        key = cache.key(file.path, file.stamp, facts["column"], dtype.name, blocks.tolist())
        return shard._replace(blocks=_Decoded(table, facts["column"], facts.get("padding"), dtype, key, blocks))
    offset, regular = indexes.count(facts, "offset"), None
    if "regular" in facts:
        run, stride = regular = indexes.count(facts["regular"], 0), indexes.count(facts["regular"], 1)
        if not run or tokens % run or stride < run * dtype.itemsize:
            raise ValueError(f"its runs do not fit {file.path}")
        size = (tokens // run - 1) * stride + run * dtype.itemsize
    if offset + size > file.size:
        raise ValueError(f"it has more tokens than {file.path} can hold")
    if regular or "runs" in facts["arrays"]:
        shard = shard._replace(runs=_Runs(regular, scans, number, tokens, dtype.itemsize, file.size))
    return shard._replace(offset=offset)


@dataclass(frozen=True, slots=True, eq=False)
class _ScannedBits:
    """A table's loss mask, as blocks that are copied from its scan."""

    scans: Scans
    number: int
    size: int
    key: str

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.append(np.arange(0, self.size, _MASK_BLOCK_BYTES), self.size)

    def make(self, block: int) -> Iterator[NDArray[np.uint8]]:
        words = self.scans.array(self.number, "mask", lambda found: len(found) == -(-self.size // 8))
        yield words.view(np.uint8)[self.starts[block] : self.starts[block + 1]]


@dataclass(frozen=True, slots=True)
class _Runs:
    regular: tuple[int, int] | None
    scans: Scans
    number: int
    tokens: int
    width: int
    file_size: int

    def table(self) -> NDArray[np.int64]:
        return self.scans.array(self.number, "runs", self._fits).reshape(2, -1)

    def _fits(self, flat: NDArray[np.int64]) -> bool:
        firsts, offsets = flat.reshape(2, -1)
        sizes = np.diff(firsts) * self.width
        in_file = 0 <= offsets.min() <= offsets.max() <= self.file_size
        return bool(rises(firsts, 0, self.tokens) and in_file and sizes.all() and (sizes <= np.diff(offsets)).all())


@dataclass(frozen=True, slots=True, eq=False)
class _Decoded:
    """The bare tokens of a table. Each block is compared with what the scan saw, so a stale index cannot shift any."""

    table: Table
    column: str
    padding: str | None
    dtype: np.dtype[Any]
    key: str
    blocks: NDArray[np.int64]

    @property
    def starts(self) -> NDArray[np.int64]:
        return self.blocks[1, :]

    def make(self, block: int) -> Iterator[NDArray[np.uint8]]:
        (start, stop), (byte, end), (expected, _) = self.blocks[:, block : block + 2].tolist()
        digest = token_scan.BlockHash()
        for rows in mask_columns.unpadded(self.table, self.column, self.dtype, self.padding, start, stop):
            tokens = digest.add(rows)
            if (byte := byte + len(tokens)) > end:
                break
            yield tokens
        if byte != end or digest.value != expected:
            raise DataError(
                f"rows {start} to {stop} of {self.table.file.path} have changed since it was indexed or opened. "
                "Restore the file, or run `plast-uring index` again if it has an index, and open the dataset again."
            )
