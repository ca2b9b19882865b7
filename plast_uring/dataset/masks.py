"""Where the loss mask of each token of a stream lies. The masks are a stream of bytes, which is read as tokens are."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._gather import gather_bits, plan_moves
from ..formats import Layout, Shard, Shards
from ..order._extents import locate
from .extents import ExtentMap


class MaskReads(NamedTuple):
    """How to get the masks of some tokens: read `spans` into a buffer of `size` bytes, and then `gather`."""

    spans: NDArray[np.int64]  # of the masks' stream
    size: int  # at most a byte for each token
    moves: NDArray[np.int64]

    def gather(self, buffer: NDArray[np.uint8], bits: NDArray[np.uint8]) -> None:
        """Copy the masks from `buffer` into `bits`, which is whole 64-bit words. Bits with no token become 0."""
        gather_bits(buffer[: self.size], self.moves, bits.reshape(-1).view(np.uint64))


class MaskMap:
    """Finds the masks of shards that are joined as in an `ExtentMap`. In a shard without a mask, every token counts."""

    def __init__(self, layouts: Sequence[Layout], first_byte: int = 0) -> None:
        """`first_byte` is where the masks begin, in a stream that has others' tokens before them."""
        self._starts = np.append(0, np.cumsum(np.concatenate([layout.shards.tokens for layout in layouts])))
        count = len(self._starts) - 1
        self._zeros, self._ones = np.zeros(count, np.int64), np.ones(count, np.int64)
        self._first_bytes = np.zeros(count, np.int64)  # of each shard's mask, in the masks' stream
        self._strides = np.zeros(count, np.int64)  # the bits from one token to the next; 0 without a mask
        masks: list[Shard] = []
        first_shard, size = 0, first_byte
        for layout in layouts:
            for number, shard in enumerate(layout.shards, first_shard) if layout.masks else ():
                if layout.masks and shard.mask is not None:
                    self._first_bytes[number], self._strides[number] = size, layout.masks.bits
                    masks.append(shard.mask)
                    size += shard.mask.tokens
            first_shard += len(layout.shards)
        self.layout = Layout("masks", np.dtype(np.uint8), Shards.of(masks), cache=layouts[0].cache)

    def reads(self, spans: NDArray[np.int64], first_place: int = 0) -> MaskReads:
        """Spans are rows of (first token, tokens, the first one's place among the bits that are gathered).

        `first_place` is the byte of a slot at which the buffer begins.
        """
        pieces = locate(spans, self._starts, self._zeros, self._ones)
        return MaskReads(*plan_moves(pieces, self._first_bytes, self._strides, first_place))

    def read(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Read the mask of a range of tokens directly, for callers that have no engine."""
        reads = self.reads(np.array([[start, stop - start, 0]], np.int64))
        buffer, bits = np.empty(reads.size, np.uint8), np.empty(-(-(stop - start) // 64) * 8, np.uint8)
        if reads.size:  # the masks of neighbouring shards are neighbours too
            self._extents.read(int(reads.spans[0, 0]), int(reads.spans[0, 0]) + reads.size, buffer)
        reads.gather(buffer, bits)
        return np.unpackbits(bits, count=stop - start, bitorder="little").view(np.bool_)

    def read_stored(self) -> NDArray[np.uint8]:
        """The whole stream."""
        stream = np.empty(int(self.layout.shards.starts[-1]), np.uint8)
        self._extents.read(0, len(stream), stream)
        return stream

    @functools.cached_property
    def _extents(self) -> ExtentMap:
        return ExtentMap([self.layout], self.layout.cache)
