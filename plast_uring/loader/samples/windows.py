"""Packing by concatenation: sample i starts at token `i * seq_len`."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ... import order
from ...dataset import Source, documents
from ...deliver import Output, Rows, Segments
from ...formats import Boundaries, Shards
from .base import Placement, Samples

_MAX_MAPPED = 16384  # of the 65,530 mappings that Linux allows a process


class Windows(Samples):
    _tables: NDArray[np.int64]  # rows of `Table` in order/_windows.pyx
    _mapped: dict[int, Boundaries]
    _max_mapped: int

    def __init__(self, sources: Sequence[Source], output: Output, short_rows: bool, verify: bool) -> None:
        super().__init__(sources, output)
        self._verify = verify
        inputs = [max(0, source.num_tokens - (output.row_tokens - output.seq_len)) for source in sources]
        self.counts = [-(-count // output.seq_len) if short_rows else count // output.seq_len for count in inputs]
        self.keeps_short_rows = short_rows
        self.has_short_rows = short_rows and any(count % output.seq_len for count in inputs)
        self._input_ends = self.first_tokens + inputs
        self.plans = [None] * len(sources)
        self._needs_documents = output.needs_documents
        if self._needs_documents:
            self._shards = Shards.joined([source.layout.shards for source in sources])
            self._starts = self._shards.starts
            self._separators = np.array([documents.separator(source) for source in sources], np.int64)

    def for_one_thread(self, among: int = 1) -> Self:
        own = copy.copy(self)
        if self._needs_documents:
            own._tables, own._mapped = np.zeros((len(self._shards), 8), np.int64), {}
            own._max_mapped = _MAX_MAPPED // among
        return own

    def _place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        sizes = self._output.seq_len, self._output.row_tokens, self._output.row_bytes
        return Placement(*order.windows(source_ids, sample_ids, self.first_tokens, self._input_ends, *sizes))

    def segments(self, rows: Rows) -> Segments | None:
        if not self._needs_documents:
            return self._whole_rows(rows) if self.keeps_short_rows or rows.sample_ids[-1, -1] < 0 else None
        spans = self.place(rows.source_ids, rows.sample_ids).spans
        job = (rows.source_ids, spans, self._output.row_bytes, self._separators, self._starts, self._tables)
        if len(self._mapped) > self._max_mapped:
            self._tables[...] = 0
            self._mapped.clear()
        for shard in order.unmapped(*job):
            self._map(shard)
        found = order.segments(rows.tokens, *job, self._output.seq_len)
        mapped_again = set()
        while isinstance(found, int):
            if found in mapped_again or (mapping := self._mapped[found].mapping) is None:
                raise documents.damaged(self._mapped[found])
            mapping.file.check_afresh()
            self._map(found)
            mapped_again.add(found)
            found = order.segments(rows.tokens, *job, self._output.seq_len)
        return Segments(*found)

    def _map(self, shard: int) -> None:
        self._mapped[shard] = table = documents.boundaries(self._shards[shard])
        lengths = 0 if table.lengths is None else table.lengths.ctypes.data
        self._tables[shard, :4] = table.places.ctypes.data, lengths, len(table.places), table.unit
        if table.mapping is not None and self._verify:
            file, content, stored = table.mapping
            checks = content.ctypes.data, len(content), stored.ctypes.data, file.checksums.salt
            self._tables[shard, 4:] = np.array(checks, np.uint64).view(np.int64)

    def _whole_rows(self, rows: Rows) -> Segments | None:
        """One for each row that is no filler. None if all rows are full."""
        filled = self._place(rows.source_ids, rows.sample_ids).filled
        if filled.min() == self._output.row_tokens:
            return None
        ends = filled[filled > 0] - np.int32(self._output.row_tokens - self._output.seq_len)
        return Segments(np.append(0, np.cumsum(filled > 0)), ends, np.ones(len(filled), np.uint8))

    def tokens_in(self, source: int, samples: int) -> int:
        """A short row counts as full until its epoch is over."""
        padding = self.counts[source] * self._output.seq_len - int(self._input_ends[source] - self.first_tokens[source])
        return super().tokens_in(source, samples) - samples // self.counts[source] * max(0, padding)
