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
    def __init__(
        self, sources: Sequence[Source], output: Output, packings: Sequence[str], too_long: str, cache_dir: str
    ) -> None:
        """A source whose packing is "concat" gets no plan, and has no rows here."""
        super().__init__(sources, output)
        self._plans = {
            number: PackingPlan(source, packing, output.seq_len, cache_dir, too_long)
            for number, (source, packing) in enumerate(zip(sources, packings, strict=True))
            if packing != "concat"
        }
        self.counts, self.plans = [0] * len(sources), [None] * len(sources)
        for number, plan in self._plans.items():
            self.counts[number], self.plans[number] = plan.rows, plan.digest

    def for_one_thread(self) -> Self:
        return self

    def _place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        mended = set()
        while True:
            table = np.zeros((len(self.sources), 6), np.int64)  # rows of `Plan` in order/_packing.pyx
            for number, plan in self._plans.items():
                first, tokens = self.first_tokens[number], self.sources[number].num_tokens
                table[number] = plan.address, plan.record_bytes, plan.rows, first, tokens, self.widths[number]
            found = order.unpack(table, source_ids, sample_ids, self._output.seq_len, self._output.row_bytes)
            if not isinstance(found, int):
                break
            if found in mended:
                raise self._plans[found].failure()
            self._plans[found].mend(int(table[found, 0]))
            mended.add(found)
        spans, first, ends, filled = found
        return Placement(spans, filled, Segments(first, ends, np.zeros(len(filled), np.uint8)))

    def tokens_in(self, source: int, samples: int) -> int:
        """An estimate, from the mean number of tokens in the source's rows."""
        return samples * self._plans[source].tokens // self.counts[source]
