"""Where each token lies: in which shard, run and block. It also reads tokens, for callers that have no engine."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._gather import copy_ranges
from ..engine import PAGE, BlockRoom, Checks, Files
from ..files import parallel
from ..files.cache import Cache
from ..formats import Layout, Shard, Shards
from ..order._extents import into_blocks, locate
from .blocks.cached import CachedBlocks
from .blocks.ranges import Grid, blocks_of

_READ_BYTES = 4 * 2**20
_PLAIN_GRID = Grid(2**17)


class ExtentMap:
    """The shards of one or more datasets, joined into one stream. Each dataset keeps its own width.

    Files are numbered as the shards are, and the blocks of all shards follow them. Threads share it.
    """

    def __init__(
        self, layouts: Sequence[Layout], cache: Cache | None, grids: Sequence[Grid] = (), verify: bool = True
    ) -> None:
        self._arguments = (layouts, cache, grids, verify)
        self._verify = verify
        self.shards = shards = Shards.joined([layout.shards for layout in layouts])
        self.starts = shards.starts
        self.widths = np.repeat([own.dtype.itemsize for own in layouts], [len(own.shards) for own in layouts])
        self._tables: dict[int, NDArray[np.int64]] = {}
        self._runs = None  # rows of `Runs` in _extents.pyx, which point into the tables
        for number, shard in shards.unusual.items():
            if shard.runs is not None:
                self._runs = np.zeros((len(shards), 4), np.int64) if self._runs is None else self._runs
                if shard.runs.regular:
                    self._runs[number, :2] = shard.runs.regular
                else:
                    self._tables[number] = table = shard.runs.table()
                    self._runs[number, 2:] = table.shape[1] - 1, table.ctypes.data
        self.blocks = None
        if not all(layout.in_place for layout in layouts):
            assert cache is not None
            sources = []
            for layout, grid in zip(layouts, grids or [_PLAIN_GRID] * len(layouts), strict=True):
                firsts = itertools.accumulate((shard.tokens for shard in layout.shards), initial=0)
                for shard, first in zip(layout.shards, firsts, strict=False):
                    own = shard if verify else shard._replace(block_checksums=None)
                    sources.append(blocks_of(own, first, layout.dtype.itemsize, grid))
            self.blocks = CachedBlocks(sources, np.diff(self.starts) * self.widths, cache)
            self.blocks.require(1, "the largest block")

    def __reduce__(self) -> tuple[Any, ...]:
        return ExtentMap, self._arguments

    def files(self) -> Files:
        """The files as an engine takes them. A shard that is read through blocks has the size 0."""
        files = self.shards.files
        known = files.table[:, [0, 2, 3]]
        known[[number for number, shard in self.shards.unusual.items() if shard.blocks or shard.is_remote], 0] = 0
        checks = None
        if self._verify:
            at = np.flatnonzero(files.are_checked & (known[:, 0] > 0))
            sidecars, offsets, salts = files.sidecars or (files, np.empty(0, np.int64), np.empty(0, np.uint64))
            paths = [sidecars.paths[number] for number in at.tolist()]
            checks = Checks(at, paths, sidecars.sizes[at], offsets[at], salts[at], self._read_again)
        room = BlockRoom() if self.blocks is None else self.blocks.room()
        return Files.from_columns(files.paths, known, room, checks)

    def require_room(self, lanes: int) -> None:
        """Refuse a cache that cannot keep a block for each of the lanes that this process walks side by side."""
        layouts, _, grids, _ = self._arguments
        parts = max((grid.parts for grid, own in zip(grids, layouts, strict=False) if own.is_remote), default=1)
        if self.blocks is not None:
            self.blocks.require(
                lanes * parts, f"one block for each of {lanes} lanes (the places that block shuffle reads side by side)"
            )

    def extents(self, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        """Spans are rows of (first token, tokens, byte in the slot)."""
        extents = locate(spans, self.starts, self.shards.offsets, self.widths, self._runs)
        if self.blocks is None:
            return extents
        self.blocks.cut(extents[:, 0])
        return into_blocks(extents, self.blocks.first_blocks, self.blocks.bounds)

    def find(self, token: int) -> tuple[int, int, int]:
        """The number of a token's shard, its byte there, and the tokens from it to the end of its run."""
        number = int(np.searchsorted(self.starts, token, "right")) - 1
        shard, within = self.shards[number], token - int(self.starts[number])
        first, end, offset = 0, shard.tokens, shard.offset
        if number in self._tables:
            firsts, offsets = self._tables[number]
            run = int(np.searchsorted(firsts, within, "right")) - 1
            first, end, offset = int(firsts[run]), int(firsts[run + 1]), int(offsets[run])
        elif shard.runs is not None and shard.runs.regular:
            tokens, stride = shard.runs.regular
            run = within // tokens
            first, end, offset = run * tokens, (run + 1) * tokens, offset + run * stride
        return number, offset + (within - first) * int(self.widths[number]), end - within

    def aligned_place(self, token: int) -> int:
        """Where in a slot's first page a span from this token should begin, so that O_DIRECT needs no copy."""
        shard, offset, _ = self.find(token)
        return offset % PAGE - offset % int(self.widths[shard])

    def viewable(self, token: int) -> int:
        """How many tokens from this one lie together in a local file, so that an array can map them."""
        shard, offset, tokens = self.find(token)
        own = self.shards[shard]
        return 0 if own.blocks or own.is_remote or offset % self.widths[shard] else tokens

    def read(self, start: int, stop: int, out: NDArray[np.uint8]) -> None:
        if start == stop:
            return
        extents = self.extents(np.array([[start, stop - start, 0]], np.int64))

        def read_file(own: NDArray[np.int64]) -> None:
            file = int(own[0, 0])
            if self.blocks is not None and file >= len(self.shards):
                self.blocks.copy(file - len(self.shards), own, out)
            else:
                for near in np.split(own, np.flatnonzero(np.diff(own[:, 1] // _READ_BYTES)) + 1):
                    _read_together(self.shards[file], near, out)

        by_file = np.split(extents, np.flatnonzero(np.diff(extents[:, 0])) + 1)
        remote = self.blocks is not None and self.blocks.any_fetched
        list(parallel.in_order(read_file, by_file, remote=True) if remote else map(read_file, by_file))

    def _read_again(self, file: int, offset: int, out: NDArray[np.uint8]) -> None:
        """Read bytes again after an engine has found that they fail their checksum. Raises if they are still wrong."""
        if self.blocks is not None and file >= len(self.shards):
            self.blocks.copy(file - len(self.shards), np.array([[file, offset, len(out), 0]]), out)
        else:
            self.shards[file].file.read_into(offset, out.data)


def _read_together(shard: Shard, extents: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
    _, offsets, lengths, places = extents.T
    first, size = int(offsets[0]), int(offsets[-1] + lengths[-1] - offsets[0])
    if len(extents) == 1:
        shard.file.read_into(first, out[places[0] : places[0] + size].data)
    else:
        content = np.empty(size, np.uint8)
        shard.file.read_into(first, content.data)
        copy_ranges(content, offsets - first, lengths, out, places)
