"""What the GPU is told about a chunk. It is written behind the tokens in their slot, and crosses in the same copy.

    [ tokens | loss bits, if any | row table: a line for each row | offsets of step 0 | offsets of step 1 | ... ]

A step's offsets are its `cu_seqlens`: 0, and then where each segment ends, counted through the whole batch. They are
32-bit words, and the padding of a row counts as one segment. A line of the row table has the int64 `COLUMNS`:

    tokens                the byte in the slot at which the row begins
    first, stop           the words in the slot that have the ends of the row's segments, without its padding
    runs_on               whether the last of these goes on into the token that follows
    sample_id, source_id  as in those fields
    loss_bits             the byte in the slot at which the row's loss bits begin

`Writer.tabulate` writes it. fields.cu reads it, and so does jax_fields.py.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._fields import Writer
from .output import Output
from .rows import Rows, num_targets

COLUMNS = ("tokens", "first", "stop", "runs_on", "sample_id", "source_id", "loss_bits")
LINE_BYTES = 8 * len(COLUMNS)


class RowTable(NamedTuple):
    start: int  # the byte in the slot at which it begins
    stop: int  # where the last step's offsets end
    offsets: list[list[int]]  # for each step: the byte at which they begin, their number, and the longest segment
    num_targets: list[int]  # for each step, if that field is asked for

    def counts(self, step: int) -> dict[str, Any]:
        """The fields that are Python ints."""
        return {"max_seqlen": self.offsets[step][2], "num_targets": self.num_targets and self.num_targets[step]}


def table_bytes(output: Output, batch_size: int) -> int:
    """The room that a slot needs for one batch, beside its tokens."""
    segments = output.segment_limit or batch_size * (output.seq_len if output.needs_documents else 1)
    return batch_size * LINE_BYTES + 4 * (segments + 1) + 8  # the last, for alignment


def write_table(rows: Rows, output: Output, slot: NDArray[np.uint8]) -> RowTable:
    """Write the table into the slot. It ends before any step with over `max_segments`, where the loader stops too."""
    writer = Writer(rows, output.seq_len)
    start, stop, offsets = writer.tabulate(slot, rows.sample_ids, rows.source_ids, output.segment_limit or 0)
    return RowTable(start, stop, offsets.tolist(), num_targets(output, writer))
