"""The blocks of many shards, numbered through, as entries of the cache.

An entry has a block's bytes and then their checksums (see files/crc.py), so each read of it can be checked.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._checksum import masked
from ..._gather import copy_ranges
from ..._memory import sparse_zeros
from ...engine import BlockRoom, Series
from ...errors import ArgumentError
from ...files import crc
from ...files.cache import CHECKSUM_BYTES, LEDGER_BYTES, Cache, CacheError, key
from ...formats.layout import Blocks
from .ranges import Decoded, Ranges

_FRESH_S = 2.0  # for so long a block counts as still there. If it is not, reading it is only slower


class CachedBlocks:
    """A remote dataset may have millions of blocks, of which a rank reads few. So a shard is cut only once it is used.

    Until then it has more numbers set aside than it needs. Those left over stand for empty blocks at its end.
    """

    def __init__(self, sources: Sequence[Blocks | None], shard_bytes: NDArray[np.int64], cache: Cache) -> None:
        self.cache = cache
        self._sources = sources
        counts = np.array([_most_blocks(source) for source in sources], np.int64)
        self._shard_bytes = np.where(counts, shard_bytes, 0)
        self._is_cut = counts == 0
        self.first_blocks = np.append(0, np.cumsum(counts))
        self.any_fetched = any(isinstance(source, Ranges) for source in sources)
        self.any_remote = any(isinstance(source, Ranges | Decoded) for source in sources)
        total = int(self.first_blocks[-1])
        self.bounds: NDArray[np.int64] = sparse_zeros((2, total), np.int64)  # of each block in its shard
        self.sizes: NDArray[np.int64] = sparse_zeros(total, np.int64)  # of the entries
        self._seen_at = sparse_zeros(total, float)  # when each was last found in the cache; 0 until it is checked
        self.cut(np.flatnonzero([not isinstance(source, Ranges) for source in sources]))

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedBlocks, (self._sources, self._shard_bytes, self.cache)

    def cut(self, shards: NDArray[np.int64]) -> None:
        """Fill in `bounds` and `sizes` for these shards. Threads that do so at once write the same values."""
        for shard in np.unique(shards[~self._is_cut[shards]]).tolist():
            source, (first, end) = self._sources[shard], self.first_blocks[shard : shard + 2].tolist()
            assert source is not None
            starts, ends = source.starts[:-1], source.ends if isinstance(source, Ranges) else source.starts[1:]
            used, lengths = first + len(starts), ends - starts
            assert used <= end
            self.bounds[:, first:used], self.bounds[:, used:end] = (starts, ends), source.starts[-1]
            self.sizes[first:used] = lengths + crc.size_for(lengths) + CHECKSUM_BYTES
            self._is_cut[shard] = True

    def room(self) -> BlockRoom:
        """The room that an engine's `Files` must set aside for these blocks."""
        stem_bytes = len(os.fsencode(self.cache.path(_stem(key()))))
        return BlockRoom(len(self.sizes), len(self._sources), stem_bytes, int(self._shard_bytes.sum()))

    def series(self, blocks: NDArray[np.int64]) -> Iterator[Series]:
        """These blocks, which are in rising order, as an engine wants them described."""
        shards, firsts = np.unique(np.searchsorted(self.first_blocks, blocks, "right") - 1, return_index=True)
        for shard, own in zip(shards.tolist(), np.split(blocks, firsts[1:]), strict=False):
            source, places = self._source(int(own[0]))[0], own - self.first_blocks[shard]
            stem, lengths = self.cache.path(_stem(source.key)), self.bounds[1, own] - self.bounds[0, own]
            yield Series(shard, stem, own, places, self.sizes[own], lengths, _salt(source, places.astype(np.uint64)))

    def require(self, count: int, reason: str) -> None:
        """Raise if the cache could not hold `count` blocks at once. Only the largest shards are looked at."""
        self.cut(np.argsort(-self._shard_bytes, kind="stable")[:count])
        known = [self.sizes[slice(*self.first_blocks[shard : shard + 2])] for shard in np.flatnonzero(self._is_cut)]
        minimum = int(np.sort(np.concatenate(known))[-count:].sum()) + LEDGER_BYTES
        if self.cache.limit < minimum:
            raise ArgumentError(
                f"cache_size is {self.cache.limit} bytes, too small for {reason}. "
                f"Raise it (PLAST_URING_CACHE_SIZE) to at least {minimum} bytes."
            )

    def doubtful(self, blocks: NDArray[np.int64]) -> NDArray[np.int64]:
        """The blocks that may be missing from the cache, and so need `ensure` before they are read."""
        return blocks[self._seen_at[blocks] <= max(time.monotonic() - _FRESH_S, self.cache.evicted_at)]

    def ensure(self, block: int, cancelled: threading.Event) -> None:
        now = time.monotonic()
        source, number = self._source(block)
        if self._seen_at[block] and self.cache.touch(f"{_stem(source.key)}{number}"):
            self._seen_at[block] = now
        else:
            self.fetch(block, cancelled)

    def copy(self, block: int, extents: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """Carry out extents of one block. If its entry does not match its checksums, it is made again."""
        source, number = self._source(block)
        name, length = f"{_stem(source.key)}{number}", int(self.bounds[1, block] - self.bounds[0, block])
        _, offsets, lengths, places = extents.T
        start, stop = crc.whole_blocks(int(offsets.min()), int((offsets + lengths).max()), length)
        for _ in range(2):
            entry = self.fetch(block)
            content, stored = (
                entry[start:stop].copy(),
                entry[length:][crc.size_for(start) : crc.size_for(stop)],
            )
            if not len(crc.wrong_blocks(content, start, stored, _salt(source, number))):
                copy_ranges(content, offsets - start, lengths, out, places)
                return
            self.cache.discard(name)
        raise CacheError(
            f"bytes {start} to {stop} of {self.cache.path(name)} are damaged, though it was just made again. "
            "Check the disk (dmesg), or set cache_dir to another."
        )

    def fetch(self, block: int, cancelled: threading.Event | None = None) -> NDArray[np.uint8]:
        """A block's entry. Its checksum is compared once in each process."""
        source, number = self._source(block)
        size = int(self.sizes[block]) - CHECKSUM_BYTES

        def with_checksums(parts: Iterable[NDArray[Any]]) -> Iterator[Any]:
            blocks, crcs = crc.BlockCrcs(), []
            for part in parts:
                if cancelled is not None and cancelled.is_set():
                    raise CancelledError
                crcs.append(blocks.update(part.data))
                yield part.data
            yield masked(np.concatenate([*crcs, blocks.last()]), _salt(source, number), 0).data

        content = self.cache.fetch(
            f"{_stem(source.key)}{number}",
            make=lambda: (size, with_checksums(source.make(number))),
            accept=lambda found: len(found) == size,
            verify=not self._seen_at[block],
        )
        self._seen_at[block] = time.monotonic()
        return content

    def _source(self, block: int) -> tuple[Blocks, int]:
        shard = int(np.searchsorted(self.first_blocks, block, "right")) - 1
        source = self._sources[shard]
        assert source is not None
        return source, block - int(self.first_blocks[shard])


def _most_blocks(source: Blocks | None) -> int:
    if isinstance(source, Ranges):
        return source.most_blocks
    return 0 if source is None else len(source.starts) - 1


def _stem(source_key: str) -> str:
    return f"{source_key}.block"


def _salt(source: Blocks, number: Any) -> Any:
    """The salt of a block's checksums. `number` may be an array."""
    return int(source.key[:15], 16) + (number << 32)
