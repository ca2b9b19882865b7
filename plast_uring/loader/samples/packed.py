"""Packing by a plan: each row has whole documents, or pieces of those that are longer than a row."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ... import order
from ...dataset import Source
from ...deliver import Output, Segments
from .base import Placement, Samples
from .plan import PackingPlan


class Packed(Samples):
    def __init__(self, sources: Sequence[Source], output: Output, packing: str, cache_dir: str) -> None:
        super().__init__(sources, output)
        self._plans = [PackingPlan(source, packing, output.seq_len, cache_dir) for source in sources]
        self.counts = [plan.rows for plan in self._plans]
        self.plans = [plan.digest for plan in self._plans]

    def for_one_thread(self) -> Self:
        return self

    def _place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        mended = set()
        while True:
            table = [  # rows of `Plan` in order/_packing.pyx
                (plan.address, plan.record_bytes, plan.rows, first, source.num_tokens, source.dtype.itemsize)
                for plan, first, source in zip(self._plans, self.first_tokens.tolist(), self.sources, strict=True)
            ]
            found = order.unpack(
                np.array(table, np.int64), source_ids, sample_ids, self._output.seq_len, self._output.row_bytes
            )
            if not isinstance(found, int):
                break
            if found in mended:
                raise self._plans[found].failure()
            self._plans[found].mend(table[found][0])
            mended.add(found)
        spans, first, ends, filled = found
        return Placement(spans, filled, Segments(first, ends, np.zeros(len(filled), np.uint8)))

    def tokens_in(self, source: int, samples: int) -> int:
        """By the mean of the source's rows."""
        return samples * self.sources[source].num_tokens // self.counts[source]
