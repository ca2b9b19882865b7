"""The blocks of many shards, numbered through, as entries of the cache.

An entry has a block's bytes and then their checksums (see files/checksums.py), so each read of it can be checked.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._checksum import masked
from ..._gather import copy_ranges
from ...engine import Series
from ...errors import ArgumentError
from ...files import checksums
from ...files.cache import CHECKSUM_BYTES, LEDGER_BYTES, Cache, CacheError
from ...formats.layout import Blocks
from .ranges import Decoded, Ranges

_FRESH_S = 2.0  # for so long a block counts as still there. If it is not, reading it is only slower


class CachedBlocks:
    def __init__(self, sources: Sequence[Blocks | None], cache: Cache) -> None:
        self.cache = cache
        self._sources = sources
        starts = [np.zeros(1, np.int64) if source is None else source.starts for source in sources]
        self.first_blocks = np.cumsum([0, *(len(own) - 1 for own in starts)], dtype=np.int64)
        self.bounds = np.concatenate([np.stack([own[:-1], own[1:]]) for own in starts], 1)
        for source, first, end in zip(sources, self.first_blocks, self.first_blocks[1:], strict=False):
            if isinstance(source, Ranges):
                self.bounds[1, first:end] = source.ends
        self.any_fetched = any(isinstance(source, Ranges) for source in sources)
        self.any_remote = any(isinstance(source, Ranges | Decoded) for source in sources)
        lengths = self.bounds[1] - self.bounds[0]
        self.sizes: NDArray[np.int64] = lengths + checksums.size_for(lengths) + CHECKSUM_BYTES  # of the entries
        self._seen_at = np.zeros(len(self.sizes))  # when each was last found in the cache; 0 until it is checked

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedBlocks, (self._sources, self.cache)

    def series(self) -> Iterator[Series]:
        """The files, as an engine wants them."""
        for source, first, end in zip(self._sources, self.first_blocks, self.first_blocks[1:], strict=False):
            if source is not None:
                lengths = self.bounds[1, first:end] - self.bounds[0, first:end]
                salts = _salt(source, np.arange(end - first, dtype=np.uint64))
                yield Series(self.cache.path(_stem(source)), self.sizes[first:end], lengths, salts)

    def require(self, count: int, reason: str) -> None:
        """Refuse a limit under which any `count` blocks might not fit at once."""
        minimum = int(np.sort(self.sizes)[-count:].sum()) + LEDGER_BYTES
        if self.cache.limit < minimum:
            raise ArgumentError(
                f"cache_size is {self.cache.limit} bytes, too small for {reason}. "
                f"Raise it (PLAST_URING_CACHE_SIZE) to at least {minimum} bytes."
            )

    def doubtful(self, blocks: NDArray[np.int64]) -> NDArray[np.int64]:
        """Those that `ensure` should look at before they are read."""
        return blocks[self._seen_at[blocks] <= max(time.monotonic() - _FRESH_S, self.cache.evicted_at)]

    def ensure(self, block: int, cancelled: threading.Event) -> None:
        now = time.monotonic()
        source, number = self._source(block)
        if self._seen_at[block] and self.cache.touch(f"{_stem(source)}{number}"):
            self._seen_at[block] = now
        else:
            self.fetch(block, cancelled)

    def copy(self, block: int, extents: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """Carry out extents of one block. If its entry does not match its checksums, it is made again."""
        source, number = self._source(block)
        name, length = f"{_stem(source)}{number}", int(self.bounds[1, block] - self.bounds[0, block])
        _, offsets, lengths, places = extents.T
        start, stop = checksums.whole_blocks(int(offsets.min()), int((offsets + lengths).max()), length)
        for _ in range(2):
            entry = self.fetch(block)
            content, stored = (
                entry[start:stop].copy(),
                entry[length:][checksums.size_for(start) : checksums.size_for(stop)],
            )
            if not len(checksums.wrong_blocks(content, start, stored, _salt(source, number))):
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
            blocks, crcs = checksums.BlockCrcs(), []
            for part in parts:
                if cancelled is not None and cancelled.is_set():
                    raise CancelledError
                crcs.append(blocks.update(part.data))
                yield part.data
            yield masked(np.concatenate([*crcs, blocks.last()]), _salt(source, number), 0).data

        content = self.cache.fetch(
            f"{_stem(source)}{number}",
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


def _stem(source: Blocks) -> str:
    return f"{source.key}.block"


def _salt(source: Blocks, number: Any) -> Any:
    """For one block, or an array of them."""
    return int(source.key[:15], 16) + (number << 32)
