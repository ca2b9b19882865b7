"""The blocks of many shards, numbered through, as entries of the cache."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError
from ...files.cache import CHECKSUM_BYTES, LEDGER_BYTES, Cache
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
        self.sizes: NDArray[np.int64] = self.bounds[1] - self.bounds[0] + CHECKSUM_BYTES
        self._seen_at = np.zeros(len(self.sizes))  # when each was last found in the cache; 0 until it is checked

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedBlocks, (self._sources, self.cache)

    def series(self) -> Iterator[tuple[str, NDArray[np.int64]]]:
        """The files, as an engine wants them."""
        for source, first, end in zip(self._sources, self.first_blocks, self.first_blocks[1:], strict=False):
            if source is not None:
                yield self.cache.path(_stem(source)), self.sizes[first:end]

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

    def fetch(self, block: int, cancelled: threading.Event | None = None) -> NDArray[np.uint8]:
        """A block's bytes. Its checksum is compared once in each process."""
        source, number = self._source(block)
        size = int(self.sizes[block]) - CHECKSUM_BYTES

        def until_cancelled(parts: Iterable[NDArray[Any]]) -> Iterator[Any]:
            for part in parts:
                if cancelled is not None and cancelled.is_set():
                    raise CancelledError
                yield part.data

        content = self.cache.fetch(
            f"{_stem(source)}{number}",
            make=lambda: (size, until_cancelled(source.make(number))),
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
