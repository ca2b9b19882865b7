"""What all packings share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...dataset import Source
from ...dataset.selection import Selection
from ...deliver import Output, Rows, Segments


class Placement(NamedTuple):
    spans: NDArray[np.int64]
    filled: NDArray[np.int32]  # the tokens that the spans put into each row
    segments: Segments | None = None  # if they are known before the tokens are


class Samples:
    """The samples of some sources, whose shards an `ExtentMap` joins into one stream in this order."""

    counts: list[int]
    plans: list[str | None]  # for each source, a digest of whatever decides its samples beside the tokens
    keeps_short_rows = False  # the tokens after a source's last full row make a row too
    has_short_rows = False

    def __init__(self, sources: Sequence[Source], output: Output) -> None:
        self.sources = sources
        self._output = output
        self.widths = np.array([source.dtype.itemsize for source in sources], np.int64)  # bytes in a token
        shifts = np.cumsum([0, *(source.shard_starts[-1] for source in sources[:-1])], dtype=np.int64)
        # Each source's tokens count on from its entry in `first_tokens`. They are those of the stream as they are,
        # unless some source is scattered over its shards. Then they count through `_selection`.
        self.is_scattered = any(len(source.tokens.outer) != 1 for source in sources)
        if self.is_scattered:
            self._selection = Selection.joined([source.tokens for source in sources], shifts.tolist())
            self.first_tokens = self._selection.count_before(shifts)
        else:
            self.first_tokens = shifts + [source.tokens.outer[0] for source in sources]

    def for_one_thread(self) -> Self:
        """A copy that may map files. The original maps none, so it pickles."""
        raise NotImplementedError

    def place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        """The spans of the stream that make up these rows, in their order."""
        placed = self._place(source_ids, sample_ids)
        if not self.is_scattered:
            return placed
        starts, lengths, places = placed.spans.T
        spans, skipped, starts, lengths = self._selection.cut(starts, lengths)
        widths = self.widths[source_ids.ravel()[places[spans] // self._output.row_bytes]]
        return placed._replace(spans=np.stack([starts, lengths, places[spans] + skipped * widths], axis=1))

    def spans_of(self, source: int, sample: int) -> list[tuple[int, int]]:
        """The ranges of its source's tokens that one sample has."""
        spans = self._place(np.array([[source]], np.int64), np.array([[sample]], np.int64)).spans
        first = int(self.first_tokens[source])
        return [(start - first, start - first + length) for start, length, _ in spans.tolist()]

    def _place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        """Like `place`, but the spans count from `first_tokens`."""
        raise NotImplementedError

    def segments(self, rows: Rows, placed: Placement) -> Segments | None:
        """The segments of rows that have been read as `place` has placed them."""
        return placed.segments

    def tokens_in(self, source: int, samples: int) -> int:
        return samples * self._output.seq_len


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The narrowest type that holds the ids of all. No id is negative."""
    return max(dtypes, key=lambda dtype: int(np.iinfo(dtype).max))
