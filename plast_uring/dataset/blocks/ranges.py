"""A remote shard that needs no decoding, as blocks that are ranges of its bytes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...files.cache import key
from ...files.checksums import CheckedFile, size_for
from ...files.remote import Object
from ...files.remote.store import Range
from ...formats.layout import Blocks, Shard
from ..selection import Selection

_PART_BYTES = 2**20  # bounds the memory of a request. Shorter parts cost more, in hand-overs of the GIL
# Checksums are fetched for this many blocks at once: one request more for so many, and at worst a sixteenth more bytes.
_BLOCKS_PER_PAGE = 8
_PAGE_BYTES = (2**12, 2**18)


class Grid(NamedTuple):
    """Where a dataset is cut. Cuts that are those of the block shuffle keep ranks from fetching each other's tokens."""

    tokens: int
    part: Selection | None = None  # the tokens that are read, through which the cuts are counted. None: all
    overlap: int = 0  # tokens that a block shares with the next, since its last sample reads them
    parts: int = 1  # into which the tokens between two cuts are cut again
    shift: int = 0  # the tokens of the first block that lie before the dataset, in another source

    def cuts(self, start: int, stop: int) -> NDArray[np.int64]:
        """What lies outside the part is cut off from it, and cut small too, though it is never fetched."""
        plain = self._regular(start, stop)
        if (part := self.part) is None:
            return plain
        inside = part.outer_of(self._regular(part.count_before(start), part.count_before(stop)))
        near = slice(max(0, part.outer.searchsorted(start) - 1), part.outer.searchsorted(stop))
        cuts = np.concatenate(
            [plain[~part.has(plain)], inside, part.outer[near], part.outer[near] + part.lengths[near]]
        )
        return np.unique(cuts[(start <= cuts) & (cuts < stop)])

    def _regular(self, start: int, stop: int) -> NDArray[np.int64]:
        step = self.tokens // self.parts

        def first_from(token: int) -> int:
            run, within = divmod(token + self.shift, self.tokens)
            return run * self.parts + min(self.parts, -(-within // step))

        runs, parts = np.divmod(np.arange(first_from(start), first_from(stop)), self.parts)
        return np.asarray(runs * self.tokens + parts * step - self.shift, np.int64)


class Ranges:
    def __init__(self, shard: Shard, first_token: int, width: int, grid: Grid) -> None:
        assert isinstance(shard.status, Object)
        self._file = shard.status
        cuts = grid.cuts(first_token, first_token + shard.tokens) - first_token
        lead = grid.overlap if first_token and 0 in cuts[:1] else 0  # all that the shard before needs of this one
        cuts = np.unique(np.concatenate([[0, min(lead, shard.tokens - 1)], cuts]))
        lasts = np.minimum(np.append(cuts[1:] + grid.overlap, shard.tokens), shard.tokens) - 1
        self.ends = _bytes_of(shard, lasts, width) + width
        self.starts = np.append(_bytes_of(shard, cuts, width), self.ends[-1])
        self.ends = np.maximum(self.ends, self.starts[1:])
        self.key = key(self._file.key, xxhash.xxh3_128_hexdigest(self.starts.tobytes() + self.ends.tobytes()))
        self._checked = file if isinstance(file := shard.file, CheckedFile) else None
        if self._checked:  # so a block that was fetched unchecked is not taken for one of these
            self.key = key(self.key, self._checked.checksums.salt)
            wanted = _BLOCKS_PER_PAGE * int(size_for(grid.tokens // grid.parts * width))
            self._page_bytes = int(np.clip(1 << (wanted.bit_length() - 1), *_PAGE_BYTES))

    def make(self, block: int) -> Iterable[NDArray[Any]]:
        wanted = Range(int(self.starts[block]), int(self.ends[block]), _PART_BYTES)
        if self._checked:
            return self._checked.parts(wanted, self._page_bytes)
        return (np.frombuffer(part, np.uint8) for part in self._file.parts(wanted))


class Decoded:
    """Blocks that are decoded from a remote file. They ask for room only afterwards, as the file may need some too."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.key, self.starts = blocks.key, blocks.starts

    def make(self, block: int) -> Iterable[NDArray[Any]]:
        return list(self._blocks.make(block))


def blocks_of(shard: Shard, first_token: int, width: int, grid: Grid) -> Blocks | None:
    if not shard.is_remote or not shard.tokens:
        return shard.blocks
    return Ranges(shard, first_token, width, grid) if shard.blocks is None else Decoded(shard.blocks)


def _bytes_of(shard: Shard, tokens: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    if shard.runs is None:
        return shard.offset + tokens * width
    if shard.runs.regular:
        run, stride = shard.runs.regular
        return shard.offset + tokens // run * stride + tokens % run * width
    firsts, offsets = shard.runs.table()
    runs = np.searchsorted(firsts, tokens, "right") - 1
    return np.asarray(offsets[runs] + (tokens - firsts[runs]) * width, np.int64)
