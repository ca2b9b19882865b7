"""Which tokens of a row are trained on. Their masks are read along with the tokens, or held in memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._gather import copy_ranges, places_as_bits
from ...dataset.masks import MaskMap, MaskReads
from ...deliver import Output, loss_bits_in
from .base import Samples

HELD_BYTES = 2**26  # a checked read costs about as much for a mask as for its tokens, so small masks are read only once


class PendingBits(NamedTuple):
    """A slot has [ tokens | loss bits | masks as they are stored ]. The last part is needed only until `finish`."""

    reads: MaskReads | None  # its spans are for the engine; None if no source has masks
    stored: NDArray[np.uint8]
    bits: NDArray[np.uint8]

    def finish(self) -> NDArray[np.uint8]:
        """Once the spans have been read: the rows' loss bits."""
        if self.reads is None:
            self.bits.fill(0xFF)
        else:
            self.reads.gather(self.stored, self.bits)
        return self.bits


class Loss:
    """Gives rows their loss bits. In the `ExtentMap` of a loader, `layout` follows those of the sources."""

    def __init__(self, samples: Samples, output: Output, verify: bool) -> None:
        sources, self._widths, self._output = samples.sources, samples.widths, output
        self.has_masks = any(source.layout.masks for source in sources)  # else the bits are only for `LeftOut` to clear
        self._first_byte = sum(int(source.shard_starts[-1]) for source in sources)
        self._masks = MaskMap([source.layout for source in sources], self._first_byte)
        self.layout = layout = self._masks.layout
        self._holds = verify and layout.is_checked and layout.in_place and layout.shards.starts[-1] <= HELD_BYTES
        self._held: NDArray[np.uint8] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def start(
        self, spans: NDArray[np.int64], source_ids: NDArray[np.int64], slot: NDArray[np.uint8], skipped: int
    ) -> PendingBits:
        """Plan the reads of masks for rows that have these spans, and that begin at byte `skipped` of the slot."""
        output = self._output
        end_of_tokens = skipped + source_ids.size * output.row_bytes
        bits = loss_bits_in(slot, end_of_tokens, source_ids.shape, output)
        first_stored = bits.ctypes.data + bits.nbytes - slot.ctypes.data
        if not self.has_masks:
            return PendingBits(None, slot[first_stored:], bits)
        spans = places_as_bits(spans, source_ids.ravel(), self._widths, output.row_bytes, 8 * output.loss_bytes)
        reads = self._masks.reads(spans, first_stored)
        if self._holds:
            if self._held is None:
                self._held = self._masks.read_stored()
            starts, lengths, places = reads.spans.T
            copy_ranges(self._held, starts - self._first_byte, lengths, slot, places)
            reads = reads._replace(spans=reads.spans[:0])
        return PendingBits(reads, slot[first_stored:], bits)
