"""Which tokens of a row are trained on. The engine reads their masks along with the tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...dataset import Source
from ...dataset.masks import MaskMap, MaskReads
from ...deliver import Output, loss_bits_in


class PendingBits(NamedTuple):
    """A slot has [ tokens | loss bits | masks as they are stored ]. The last part is needed only until `finish`."""

    spans: NDArray[np.int64]  # for the engine
    reads: MaskReads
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
        self._masks = MaskMap([source.layout for source in sources])
        self._first_mask = sum(int(source.shard_starts[-1]) for source in sources)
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
        rows, places = np.divmod(spans[:, 2], output.row_bytes)
        spans = spans.copy()
        spans[:, 2] = rows * (8 * output.loss_bytes) + places // self._widths[source_ids.ravel()[rows]]
        reads = self._masks.reads(spans)
        return PendingBits(
            reads.spans + np.array([self._first_mask, 0, first_stored]), reads, slot[first_stored:], bits
        )
