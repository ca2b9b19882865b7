"""The documents that `Dataset.without` names keep their places in the rows, and become padding there."""

import numpy as np
from numpy.typing import NDArray

from ...dataset.selection import Selection
from ...deliver import Output, Rows
from ._blanking import blank
from .base import Samples

_RANGES_PER_GUIDE = 2


class LeftOut:
    """Knows the tokens that are left out, numbered as an `ExtentMap` joins the shards of these sources."""

    def __init__(self, samples: Samples, output: Output) -> None:
        sources, self._widths, self._output = samples.sources, samples.widths, output
        sizes = [int(source.shard_starts[-1]) for source in sources]
        parts = [source.left_out.below(size) for source, size in zip(sources, sizes, strict=True)]
        tokens, total = Selection.joined(parts, np.cumsum([0, *sizes[:-1]]).tolist()), sum(sizes)
        # The last range lies beyond all tokens, and ends every search.
        self._ranges = np.vstack([np.stack([tokens.outer, tokens.outer + tokens.lengths], axis=1), [total, total + 1]])
        self._shift = (total * _RANGES_PER_GUIDE // len(self._ranges)).bit_length()
        self._guide = self._ranges[:, 1].searchsorted(np.arange((total >> self._shift) + 1) << self._shift, "right")
        self.pads_with_a_valid_id = all(output.pad_id <= source.highest_id for source in sources)

    def blank(self, rows: Rows, spans: NDArray[np.int64]) -> None:
        """Replace left-out tokens by padding, and clear their loss bits. `spans` is what `Samples.place` gave."""
        assert rows.loss_bits is not None
        tokens, output = rows.tokens.view(f"u{rows.tokens.itemsize}"), self._output
        widths = self._widths[rows.source_ids.ravel()]
        where = spans, widths, output.row_bytes, self._ranges, self._guide, self._shift
        blank(tokens, rows.loss_bits, output.pad_id, *where)
