"""Packing by a plan: each row has whole documents, or pieces of those that are longer than a row."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ... import order
from ...dataset.dataset import Dataset
from ...deliver import Output, Segments
from .base import Placement, Samples
from .plan import Plan


class Packed(Samples):
    def __init__(self, datasets: Sequence[Dataset], output: Output, packing: str, cache_dir: str) -> None:
        super().__init__(datasets, output)
        self._plans = [Plan(dataset, packing, output.seq_len, cache_dir) for dataset in datasets]
        self.counts = [plan.rows for plan in self._plans]
        self.plans = [plan.digest for plan in self._plans]

    def for_one_thread(self, among: int = 1) -> Self:
        return self

    def place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        table = [  # rows of `Plan` in order/_packing.pyx
            (plan.address, plan.record_bytes, plan.rows, first, dataset.num_tokens, dataset.dtype.itemsize)
            for plan, first, dataset in zip(self._plans, self.first_tokens.tolist(), self.datasets, strict=True)
        ]
        found = order.unpack(np.array(table, np.int64), source_ids, sample_ids, self._output.seq_len, self.row_bytes)
        if isinstance(found, int):
            raise self._plans[found].discard()
        spans, first, ends, filled = found
        return Placement(spans, filled, Segments(first, ends, np.zeros(len(filled), np.uint8)))

    def tokens_in(self, source: int, samples: int) -> int:
        """By the mean of the source's rows."""
        return samples * self.datasets[source].num_tokens // self.counts[source]
