"""What all packings share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...dataset.dataset import Dataset
from ...deliver import Output, Rows, Segments


class Placement(NamedTuple):
    spans: NDArray[np.int64]
    filled: NDArray[np.int32]  # the tokens that the spans put into each row
    segments: Segments | None = None  # if they are known before the tokens are


class Samples:
    """The samples of some sources, whose shards `Storage` joins into one stream in this order."""

    counts: list[int]
    plans: list[str | None]  # for each source, a digest of whatever decides its samples beside the tokens

    def __init__(self, datasets: Sequence[Dataset], output: Output) -> None:
        self.datasets = datasets
        self._output = output
        self.dtype = common_dtype(dataset.dtype for dataset in datasets)
        self.row_bytes = output.row_tokens * self.dtype.itemsize
        sizes = [int(dataset._starts[-1]) for dataset in datasets]
        self.first_tokens = np.cumsum([0, *sizes[:-1]], dtype=np.int64)
        self.first_tokens += np.array([dataset._first for dataset in datasets], np.int64)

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
