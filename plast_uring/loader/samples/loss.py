"""Which tokens of a row are trained on. The engine reads their masks along with the tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._gather import places_as_bits
from ...dataset import Source
from ...dataset.masks import MaskMap, MaskReads
from ...deliver import Output, loss_bits_in


class PendingBits(NamedTuple):
    """A slot has [ tokens | loss bits | masks as they are stored ]. The last part is needed only until `finish`."""

    reads: MaskReads  # its spans are for the engine
    stored: NDArray[np.uint8]
    bits: NDArray[np.uint8]

    def finish(self) -> NDArray[np.uint8]:
        """Once the spans have been read: the rows' loss bits."""
        self.reads.gather(self.stored, self.bits)
        return self.bits


class Loss:
    """In the `ExtentMap` of a loader, `layout` follows those of the sources."""

    def __init__(self, sources: Sequence[Source], output: Output) -> None:
        self._output = output
        tokens = sum(int(source.shard_starts[-1]) for source in sources)
        self._masks = MaskMap([source.layout for source in sources], first_byte=tokens)
        self._widths = np.array([source.dtype.itemsize for source in sources], np.int64)
        self.layout = self._masks.layout

    def start(
        self, spans: NDArray[np.int64], source_ids: NDArray[np.int64], slot: NDArray[np.uint8], skipped: int
    ) -> PendingBits:
        """For rows with these spans, as `Samples.place` gave them, which begin at the byte `skipped` of the slot."""
        output = self._output
        end_of_tokens = skipped + source_ids.size * output.row_bytes
        bits = loss_bits_in(slot, end_of_tokens, source_ids.shape, output)
        first_stored = bits.ctypes.data + bits.nbytes - slot.ctypes.data
        spans = places_as_bits(spans, source_ids.ravel(), self._widths, output.row_bytes, 8 * output.loss_bytes)
        return PendingBits(self._masks.reads(spans, first_stored), slot[first_stored:], bits)
