"""From steps to checked rows of tokens: the order says where they lie, and an engine fetches them."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..dataset.storage import Storage
from ..deliver import Delivery, IdCheck, Output, Rows, Writer, settle
from ..engine import Engine, MmapEngine
from ..errors import ArgumentError, PlastError
from ..order import Cursor, Schedule
from .samples import Samples


@dataclass
class Chunk:
    """The rows of consecutive steps in one epoch."""

    rows: Rows
    filled: NDArray[np.int32]  # the tokens that are read into each row
    slot: NDArray[np.uint8]  # unused if the rows are a view
    good_steps: int = 0
    error: PlastError | None = None  # what is wrong with the step after those

    def check_segments(self, output: Output) -> None:
        if (limit := output.max_segments) is None or not output.has_offsets:
            return
        counts = Writer(self.rows, output.seq_len).counts()
        for step in range(self.good_steps):
            if counts[step] > limit:
                self.good_steps = step
                self.error = ArgumentError(
                    f"this batch has {counts[step]} segments, and max_segments is {limit}. Raise it, and go on from "
                    "the loader's state: the order does not depend on it."
                )
                return


class _Run(NamedTuple):
    """Steps in stored order, counted in tokens."""

    start: int
    batch_tokens: int
    step_tokens: int  # from the start of one batch to that of the next
    steps: int


class Reader:
    """Each thread that reads takes a copy from `for_one_thread`."""

    def __init__(self, samples: Samples, storage: Storage, output: Output, *, views: bool) -> None:
        self._samples = samples
        self._storage = storage
        self._output = output
        self.makes_views = views
        self.fetches = any(dataset._layout.is_remote for dataset in samples.datasets)
        self.row_bytes = samples.row_bytes
        self.num_files = len(storage.files.paths)
        largest = int(np.iinfo(output.dtype).max)
        self._widths = np.array([dataset.dtype.itemsize for dataset in samples.datasets], np.int64)
        self._highest = np.array([min(dataset._highest_id, largest) for dataset in samples.datasets], np.uint64)

    def for_one_thread(self, among: int = 1) -> Self:
        own = copy.copy(self)
        own._samples = self._samples.for_one_thread(among)
        return own

    def share_open_files(self, readers: int) -> None:
        self._storage.files.readers[0] = readers

    def steps_in_chunk(self, engine: Engine, schedule: Schedule, cursor: Cursor, steps: int) -> int:
        """How many of the steps `start` can take. One that crosses the end of a shard or of the data is no view."""
        if self.makes_views and isinstance(engine, MmapEngine):
            return max(1, min(steps, self._viewable(schedule, cursor).steps))
        return steps

    def start(self, engine: Engine, schedule: Schedule, cursor: Cursor, steps: int, slot: NDArray[np.uint8]) -> Chunk:
        """Ask the engine for steps. Its chunks must be finished in the order they were started."""
        if self.makes_views and isinstance(engine, MmapEngine):
            run = self._viewable(schedule, cursor)
            if steps <= run.steps:
                return self._view(engine, run._replace(steps=steps), *schedule.draw(cursor, steps), slot)
        source_ids, sample_ids = schedule.draw(cursor, steps)
        spans, filled, segments = self._samples.place(source_ids, sample_ids)
        skipped, row_stride = 0, self._output.row_tokens
        if schedule.in_order and segments is None and cursor.position + sample_ids.size <= schedule.num_samples:
            # One span, placed as it lies in the pages of its file, so that even O_DIRECT reads it with no copy.
            start, stop = int(spans[0, 0]), int(spans[-1, 0] + spans[-1, 1])
            skipped, row_stride = self._storage.best_place(start), self._output.seq_len
            spans = np.array([[start, stop - start, skipped]], np.int64)
        self._storage.submit(engine, spans, slot)
        tokens = self._tokens(slot[skipped:], sample_ids, schedule.batch_size * row_stride, row_stride)
        return Chunk(Rows(tokens, sample_ids, source_ids, segments), filled, slot)

    def finish(self, engine: Engine, chunk: Chunk, delivery: Delivery) -> bool:
        """Wait for the rows, find their documents, and see to their ids. Returns False if interrupted."""
        rows = chunk.rows
        if not rows.is_view:
            if not self._storage.wait(engine):
                return False
            settle(rows.tokens, rows.source_ids, chunk.filled, self._widths)
        chunk.good_steps = len(rows.tokens)
        rows.check = IdCheck(self._highest[rows.source_ids], self._bad_token)
        if not delivery.checks_ids:
            chunk.good_steps = Writer(rows, self._output.seq_len).good_steps()
            if chunk.good_steps < len(rows.tokens):
                chunk.error = self._bad_token(rows, chunk.good_steps)
            rows.check = None
        rows.segments = self._samples.segments(rows)
        chunk.check_segments(self._output)
        return True

    def _bad_token(self, rows: Rows, step: int) -> PlastError:
        """For any thread."""
        ids = rows.tokens[step].view(f"u{rows.tokens.itemsize}")
        row, column = np.argwhere(ids > self._highest[rows.source_ids[step], None])[0]
        one = np.s_[step : step + 1, row : row + 1]
        source, stored = int(rows.source_ids[step, row]), rows.tokens[step, row, column]
        spans = self._samples.for_one_thread().place(rows.source_ids[one].copy(), rows.sample_ids[one].copy()).spans
        token = np.concatenate([np.arange(start, start + length) for start, length, _ in spans])[column]
        dataset = self._samples.datasets[source]
        value = int(stored.astype(dataset.dtype))
        return dataset._bad_token(int(token - self._samples.first_tokens[source]), value, self._output.dtype)

    def _viewable(self, schedule: Schedule, cursor: Cursor) -> _Run:
        """The steps from the cursor on that lie wholly in one shard. There may be none."""
        seq_len, batch_size = self._output.seq_len, schedule.batch_size
        first_sample = cursor.position + schedule.rank * batch_size
        start = int(self._samples.first_tokens[0]) + first_sample * seq_len
        batch_tokens = (batch_size - 1) * seq_len + self._output.row_tokens
        step_tokens = schedule.stride * seq_len
        steps = (schedule.num_samples - first_sample - batch_size) // schedule.stride + 1
        if steps > 0:
            steps = min(steps, (self._storage.viewable(start) - batch_tokens) // step_tokens + 1)
        return _Run(start, batch_tokens, step_tokens, steps)

    def _view(
        self,
        engine: MmapEngine,
        run: _Run,
        source_ids: NDArray[np.int64],
        sample_ids: NDArray[np.int64],
        slot: NDArray[np.uint8],
    ) -> Chunk:
        tokens = self._tokens(self._storage.view(engine, *run), sample_ids, run.step_tokens, self._output.seq_len)
        rows = Rows(tokens, sample_ids, source_ids, is_view=True)
        return Chunk(rows, np.full(sample_ids.size, self._output.row_tokens, np.int32), slot)

    def _tokens(self, memory: NDArray[np.uint8], ids: NDArray[np.int64], step_stride: int, row_stride: int) -> Any:
        dtype = self._samples.dtype
        strides = (step_stride * dtype.itemsize, row_stride * dtype.itemsize, dtype.itemsize)
        return np.ndarray((*ids.shape, self._output.row_tokens), dtype, memory, 0, strides)
