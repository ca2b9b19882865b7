"""Two kinds of `Blocks` for any format: ids converted to a wider type, and a document that spans two files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._gather import copy_ranges
from ...files import File, cache
from .shards import Shard

_BLOCK_TOKENS = 2**19


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The narrowest that holds the ids of all."""
    common = np.result_type(*set(dtypes))
    return common if common.kind in "iu" else np.dtype("int64")


def widened(shard: Shard, stored: np.dtype[Any], dtype: np.dtype[Any]) -> Shard:
    """A shard that is `stored` in one type, as part of a dataset of another."""
    if stored.itemsize == dtype.itemsize or not shard.tokens:
        return shard
    return shard._replace(offset=0, runs=None, blocks=_Widened(shard, stored, dtype))


@dataclass(frozen=True, eq=False)
class _Widened:
    shard: Shard
    stored: np.dtype[Any]
    dtype: np.dtype[Any]

    @property
    def key(self) -> str:
        shard = self.shard
        own = shard.blocks.key if shard.blocks else [shard.path, shard.file.stamp, shard.offset, shard.digest]
        return cache.key("widened", own, self.stored.name, self.dtype.name, _BLOCK_TOKENS)

    @property
    def starts(self) -> NDArray[np.int64]:
        if self.shard.blocks:
            return self.shard.blocks.starts // self.stored.itemsize * self.dtype.itemsize
        size = self.shard.tokens * self.dtype.itemsize
        return np.append(np.arange(0, size, _BLOCK_TOKENS * self.dtype.itemsize), size)

    def make(self, block: int) -> Iterator[NDArray[Any]]:
        for part in self.shard.blocks.make(block) if self.shard.blocks else [self._read(block * _BLOCK_TOKENS)]:
            yield part.view(self.stored).astype(self.dtype)

    def _read(self, start: int) -> NDArray[np.uint8]:
        shard, width = self.shard, self.stored.itemsize
        stop = min(start + _BLOCK_TOKENS, shard.tokens)
        if shard.runs is None or shard.runs.regular:
            tokens, stride = (shard.runs and shard.runs.regular) or (shard.tokens, 0)
            runs = np.arange(start // tokens, (stop - 1) // tokens + 2)
            firsts, offsets = runs * tokens, shard.offset + runs * stride
        else:
            table = shard.runs.table()
            firsts, offsets = table[
                :, np.searchsorted(table[0], start, "right") - 1 : np.searchsorted(table[0], stop) + 1
            ]
        cuts = np.clip(firsts, start, stop)
        offsets, sizes = (offsets + (cuts - firsts) * width)[:-1], np.diff(cuts) * width
        content, out = np.empty(offsets[-1] + sizes[-1] - offsets[0], np.uint8), np.empty(sizes.sum(), np.uint8)
        shard.file.read_into(int(offsets[0]), content.data)
        copy_ranges(content, offsets - offsets[0], sizes, out, (cuts[:-1] - start) * width)
        return out


@dataclass(frozen=True)
class Seam:
    """A document that was cut where one file ends. It is joined in the cache, and all others stay in place."""

    ranges: Sequence[tuple[File, int, int]]  # each with its first byte and its size; none is empty

    @property
    def key(self) -> str:
        return cache.key("seam", [(file.path, file.stamp, *place) for file, *place in self.ranges])

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.array([0, sum(size for *_, size in self.ranges)], np.int64)

    def make(self, block: int) -> Iterator[NDArray[Any]]:
        return (np.frombuffer(file.read(offset, size), np.uint8) for file, offset, size in self.ranges)
