"""What all packings share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...dataset import Source
from ...deliver import Output, Rows, Segments


class Placement(NamedTuple):
    spans: NDArray[np.int64]
    filled: NDArray[np.int32]  # the tokens that the spans put into each row
    segments: Segments | None = None  # if they are known before the tokens are


class Samples:
    """The samples of some sources, whose shards an `ExtentMap` joins into one stream in this order."""

    counts: list[int]
    plans: list[str | None]  # for each source, a digest of whatever decides its samples beside the tokens

    def __init__(self, sources: Sequence[Source], output: Output) -> None:
        self.sources = sources
        self._output = output
        sizes = [int(source.shard_starts[-1]) for source in sources]
        self.first_tokens = np.cumsum([0, *sizes[:-1]], dtype=np.int64)
        self.first_tokens += np.array([source.first_token for source in sources], np.int64)

    def for_one_thread(self, among: int = 1) -> Self:
        """A copy that may map files, and shares the limit `among` so many. The original maps none, so it pickles."""
        raise NotImplementedError

    def place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        raise NotImplementedError

    def segments(self, rows: Rows) -> Segments | None:
        """For rows that have been read."""
        return rows.segments

    def tokens_in(self, source: int, samples: int) -> int:
        return samples * self._output.seq_len


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The narrowest type that holds the ids of all. No id is negative."""
    return max(dtypes, key=lambda dtype: int(np.iinfo(dtype).max))
