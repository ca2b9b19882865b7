"""A mixture in which some sources are packed by a plan, and the others are cut into windows."""

import copy
import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...deliver import Rows, Segments
from .base import Placement, Samples
from .packed import Packed
from .windows import Windows


class Mixed(Samples):
    """Passes all rows to both kinds of packing. Each sees the other kind's rows as padding rows."""

    def __init__(self, packed: Packed, windows: Windows) -> None:
        super().__init__(packed.sources, packed._output)
        self._packed, self._windows = packed, windows
        self._is_packed = np.array([plan is not None for plan in packed.plans])
        self.counts = np.where(self._is_packed, packed.counts, windows.counts).tolist()
        self.plans = packed.plans
        self.keeps_short_rows, self.has_short_rows = windows.keeps_short_rows, windows.has_short_rows

    def for_one_thread(self) -> Self:
        own = copy.copy(self)
        own._windows = self._windows.for_one_thread()
        return own

    def _place(self, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> Placement:
        packed = self._packed._place(*self._only(True, source_ids, sample_ids))
        windows = self._windows._place(*self._only(False, source_ids, sample_ids))
        return Placement(np.concatenate([packed.spans, windows.spans]), packed.filled + windows.filled, packed.segments)

    def segments(self, rows: Rows, placed: Placement) -> Segments | None:
        source_ids, sample_ids = self._only(False, rows.source_ids, rows.sample_ids)
        if (sample_ids < 0).all() or (sample_ids >= 0).all():
            return placed.segments if sample_ids[0, 0] < 0 else self._windows.segments(rows, placed)
        own = dataclasses.replace(rows, source_ids=source_ids, sample_ids=sample_ids)
        packed, windows = placed.segments, self._windows.segments(own, self._windows.place(source_ids, sample_ids))
        assert packed is not None and windows is not None
        in_window = sample_ids.ravel() >= 0
        first = packed.first + windows.first
        ends, of_windows = np.empty(first[-1], np.int32), np.repeat(in_window, np.diff(first))
        ends[of_windows], ends[~of_windows] = windows.ends, packed.ends
        return Segments(first, ends, windows.runs_on & in_window)

    def tokens_in(self, source: int, samples: int) -> int:
        return (self._packed if self._is_packed[source] else self._windows).tokens_in(source, samples)

    def _only(self, packed: bool, source_ids: NDArray[np.int64], sample_ids: NDArray[np.int64]) -> tuple[Any, Any]:
        own = self._is_packed[source_ids] == packed
        return np.where(own, source_ids, -1), np.where(own, sample_ids, -1)
