"""A remote shard that needs no decoding, as blocks that are ranges of its bytes."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...errors import DataError, MissingError
from ...files.cache import key
from ...files.checksums import CheckedFile
from ...files.crc import size_for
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
        """The cuts within a range of tokens. Tokens outside `part` get blocks of their own, which are never fetched."""
        plain = self._regular(start, stop)
        if (part := self.part) is None:
            return plain
        inside = part.outer_of(self._regular(part.count_before(start), part.count_before(stop)))
        near = slice(max(0, part.outer.searchsorted(start) - 1), part.outer.searchsorted(stop))
        cuts = np.concatenate(
            [plain[~part.has(plain)], inside, part.outer[near], part.outer[near] + part.lengths[near]]
        )
        return np.unique(cuts[(start <= cuts) & (cuts < stop)])

    def most_cuts(self, start: int, stop: int) -> int:
        regular = (stop - start) // (self.tokens // self.parts) + 1
        if (part := self.part) is None:
            return regular
        return 2 * (regular + int(part.outer.searchsorted(stop) - part.outer.searchsorted(start)) + 1)

    def _regular(self, start: int, stop: int) -> NDArray[np.int64]:
        step = self.tokens // self.parts

        def first_from(token: int) -> int:
            run, within = divmod(token + self.shift, self.tokens)
            return run * self.parts + min(self.parts, -(-within // step))

        runs, parts = np.divmod(np.arange(first_from(start), first_from(stop)), self.parts)
        return np.asarray(runs * self.tokens + parts * step - self.shift, np.int64)


class Ranges:
    """The blocks of one remote shard. Their bounds are worked out lazily, when the shard is first used."""

    def __init__(self, shard: Shard, first_token: int, width: int, grid: Grid) -> None:
        self._shard = shard
        self._first_token = first_token
        self._width = width
        self._grid = grid
        self.most_blocks = grid.most_cuts(first_token, first_token + shard.tokens) + 2

    @property
    def starts(self) -> NDArray[np.int64]:
        return self._bounds[0]

    @property
    def ends(self) -> NDArray[np.int64]:
        return self._bounds[1]

    @functools.cached_property
    def key(self) -> str:
        file = self._shard.file
        assert isinstance(file.status, Object)
        plain = key(file.status.key, xxhash.xxh3_128_hexdigest(self.starts.tobytes() + self.ends.tobytes()))
        # A block that was fetched unchecked must not be taken for one that was compared with its checksums.
        return key(plain, file.checksums.salt) if isinstance(file, CheckedFile) else plain

    def make(self, block: int) -> Iterable[NDArray[Any]]:
        wanted, file = Range(int(self.starts[block]), int(self.ends[block]), _PART_BYTES), self._shard.file
        if isinstance(file, CheckedFile):
            page_bytes = _BLOCKS_PER_PAGE * int(size_for(self._grid.tokens // self._grid.parts * self._width))
            return file.parts(wanted, min(max(1 << (page_bytes.bit_length() - 1), _PAGE_BYTES[0]), _PAGE_BYTES[1]))
        assert isinstance(file.status, Object)
        return (np.frombuffer(part, np.uint8) for part in file.status.parts(wanted))

    @functools.cached_property
    def _bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        shard, first_token, width, grid = self._shard, self._first_token, self._width, self._grid
        cuts = grid.cuts(first_token, first_token + shard.tokens) - first_token
        lead = grid.overlap if first_token and 0 in cuts[:1] else 0  # all that the shard before needs of this one
        cuts = np.unique(np.concatenate([[0, min(lead, shard.tokens - 1)], cuts]))
        lasts = np.minimum(np.append(cuts[1:] + grid.overlap, shard.tokens), shard.tokens) - 1
        ends = _bytes_of(shard, lasts, width) + width
        starts = np.append(_bytes_of(shard, cuts, width), ends[-1])
        return starts, np.maximum(ends, starts[1:])


class Decoded:
    """Blocks that are decoded from a remote file. They ask for room only afterwards, as the file may need some too."""

    def __init__(self, blocks: Blocks, file: Object) -> None:
        self._blocks = blocks
        self._file = file
        self.key, self.starts = blocks.key, blocks.starts

    def make(self, block: int) -> Iterable[NDArray[Any]]:
        """A block is compared with its scan. If that fails, the fault may lie in the cache's copy of the file."""
        with contextlib.suppress(DataError, MissingError):
            return list(self._blocks.make(block))
        self._file.forget(0, self._file.st_size)
        return list(self._blocks.make(block))


def blocks_of(shard: Shard, first_token: int, width: int, grid: Grid) -> Blocks | None:
    if not isinstance(shard.status, Object) or not shard.tokens:
        return shard.blocks
    return Ranges(shard, first_token, width, grid) if shard.blocks is None else Decoded(shard.blocks, shard.status)


def _bytes_of(shard: Shard, tokens: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    if shard.runs is None:
        return shard.offset + tokens * width
    if shard.runs.regular:
        run, stride = shard.runs.regular
        return shard.offset + tokens // run * stride + tokens % run * width
    firsts, offsets = shard.runs.table()
    runs = np.searchsorted(firsts, tokens, "right") - 1
    return np.asarray(offsets[runs] + (tokens - firsts[runs]) * width, np.int64)
