"""Packing by concatenation: sample i starts at token `i * seq_len`."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ... import order
from ...dataset import Source, documents
from ...deliver import Output, Rows, Segments
from ...formats import Shards
from .base import Placement, Samples
from .indexes import MappedIndexes


class Windows(Samples):
    _indexes: MappedIndexes

    def __init__(
        self, sources: Sequence[Source], output: Output, short_rows: bool, verify: bool, own: Sequence[bool]
    ) -> None:
        """`own` says which of the sources are cut into windows."""
        super().__init__(sources, output)
        self._verify = verify
        inputs = [max(0, source.num_tokens - (output.row_tokens - output.seq_len)) for source in sources]
        self.counts = [-(-count // output.seq_len) if short_rows else count // output.seq_len for count in inputs]
        self.keeps_short_rows = short_rows
        self.has_short_rows = short_rows and any(count % output.seq_len for count in itertools.compress(inputs, own))
        self._input_ends = self.first_tokens + inputs
        self.plans = [None] * len(sources)
        self._needs_documents = output.needs_boundaries
        if self._needs_documents:
            self._shards = Shards.joined([source.layout.shards for source in sources])
            self._starts = self._shards.starts
            self._separators = np.array([documents.separator(source) for source in sources], np.int64)

    def for_one_thread(self) -> Self:
        own = copy.copy(self)
        if self._needs_documents:
            own._indexes = MappedIndexes(self.sources, self._shards, self._verify)
        return own

    def _place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        sizes = self._output.seq_len, self._output.row_tokens, self._output.row_bytes
        return Placement(*order.windows(source_ids, sample_ids, self.first_tokens, self._input_ends, *sizes))

    def segments(self, rows: Rows, placed: Placement) -> Segments | None:
        if not self._needs_documents:
            return self._whole_rows(placed.filled)
        return self._cut(rows.tokens, rows.source_ids, rows.sample_ids, placed.spans)

    def _cut(
        self, tokens: NDArray[Any], source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64], spans: NDArray[Any]
    ) -> Segments:
        """Steps that need too many indexes at once are taken in halves."""
        indexes = self._indexes
        job = (source_ids, spans, self._output.row_bytes, self._separators, self._starts, indexes.tables)
        if not indexes.has_room_for(missing := order.unmapped(*job)):
            indexes.drop_all()
            if not indexes.has_room_for(missing := order.unmapped(*job)) and (half := len(tokens) // 2):
                one, two = (
                    self._cut(tokens[s], source_ids[s], sample_ids[s], self.place(source_ids[s], sample_ids[s]).spans)
                    for s in (np.s_[:half], np.s_[half:])
                )
                first = np.append(one.first, one.first[-1] + two.first[1:])
                return Segments(first, np.append(one.ends, two.ends), np.append(one.runs_on, two.runs_on))
        try:
            for shard in missing:
                indexes.map(shard)
            mended = set()
            while isinstance(found := order.segments(tokens, *job, self._output.seq_len), int):
                indexes.mend(found, is_last_try=found in mended)
                mended.add(found)
        finally:
            indexes.drop_fetched()
        return Segments(*found)

    def _whole_rows(self, filled: NDArray[np.int32]) -> Segments | None:
        """One segment for each row but the padding rows. None if all rows are full."""
        if filled.min() == self._output.row_tokens:
            return None
        ends = filled[filled > 0] - np.int32(self._output.row_tokens - self._output.seq_len)
        return Segments(np.append(0, np.cumsum(filled > 0)), ends, np.ones(len(filled), np.uint8))

    def tokens_in(self, source: int, samples: int) -> int:
        """A short row counts as full until its epoch is over."""
        padding = self.counts[source] * self._output.seq_len - int(self._input_ends[source] - self.first_tokens[source])
        return super().tokens_in(source, samples) - samples // self.counts[source] * max(0, padding)
