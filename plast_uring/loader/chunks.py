"""From steps to checked rows of tokens: the order says where they lie, and an engine fetches them."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..dataset.block_sizes import grid_for
from ..dataset.blocks.feeder import Feeder
from ..dataset.blocks.ranges import Grid
from ..dataset.extents import ExtentMap
from ..deliver import Delivery, IdCheck, Output, Rows, Writer, settle
from ..engine import Backend, Counters, Engine, MmapEngine, Ring
from ..errors import ArgumentError, PlastError
from ..files.cache import Cache
from ..order import Cursor, Schedule
from .samples.base import Placement
from .samples.left_out import LeftOut
from .samples.loss import Loss, PendingBits
from .steps import Steps

_MASK_GRID = Grid(2**16)  # remote masks are fetched in blocks of so many bytes


@dataclass
class Chunk:
    """The rows of consecutive steps in one epoch."""

    rows: Rows
    slot: NDArray[np.uint8]  # unused if the rows are a view
    good_steps: int = 0
    error: PlastError | None = None  # what is wrong with the step after those
    placed: Placement | None = None  # where the engine reads the rows from; None for a view
    pending_bits: PendingBits | None = None
    trained: NDArray[np.int64] | None = None  # the tokens with loss in each row, for data with masks

    def check_segments(self, output: Output) -> None:
        if (limit := output.segment_limit) is None:
            return
        counts = Writer(self.rows, output.seq_len).counts()
        for step in range(self.good_steps):
            if counts[step] > limit:
                self.good_steps = step
                self.error = ArgumentError(
                    f"this batch has {counts[step]} segments, and max_segments is {limit}. Make a new loader with a "
                    "higher max_segments, and load this one's state_dict() into it. The order stays the same."
                )
                return


class _Run(NamedTuple):
    """Steps in stored order, counted in tokens."""

    start: int
    batch_tokens: int
    step_tokens: int  # from the start of one batch to that of the next
    steps: int


class ChunkReader:
    """Reads chunks. The loader keeps one with no engine, which can be pickled, and each reader `open`s a copy."""

    _engine: Engine | Feeder

    def __init__(self, steps: Steps) -> None:
        sources, schedule, output, settings = steps.samples.sources, steps.schedule, steps.output, steps.settings
        self._samples = steps.samples
        self._output = output
        self._config = config = settings.config
        self.row_bytes = output.row_bytes
        self.fetches = any(source.layout.is_remote for source in sources)
        self.is_checked = bool(config.verify) and all(source.layout.is_checked for source in sources)
        for source in sources if config.verify is True else ():
            source.layout.require_checksums()
        self._highest = np.array([min(s.highest_id, int(np.iinfo(output.dtype).max)) for s in sources], np.uint64)
        self._sources = None if len(sources) == len(schedule.editions) else schedule.sources
        firsts = [schedule.first_window(number) for number in range(len(sources))]
        grids = [
            grid_for(*own, schedule, output.seq_len, output.row_tokens, config)
            for own in zip(sources, firsts, strict=True)
        ]
        cache = Cache(config.cache_dir, config.cache_size)
        layouts = [source.layout for source in sources]
        self._loss = Loss(steps.samples, output, bool(config.verify)) if output.loss_bytes else None
        leaves_out = output.loss_bytes and any(source.left_out.size for source in sources)
        self._left_out = LeftOut(steps.samples, output) if leaves_out else None
        if self._loss is not None and self._loss.has_masks:
            layouts, grids = [*layouts, self._loss.layout], [*grids, _MASK_GRID]
        self._extents = ExtentMap(layouts, cache, grids, bool(config.verify))
        if schedule.shuffle == "block":
            self._extents.require_room(min(schedule.lanes, schedule.batch_size))
        self.files = self._extents.files()
        views = not settings.copy and not schedule.shuffle and not steps.names and sources[0].layout.in_place
        views &= output.dtype == output.stored_dtype and not output.needs_documents and settings.target.takes_views
        views &= not steps.samples.is_scattered and not output.loss_bytes and "loss_mask" not in output.fields
        self.backend = Backend(self.files, config, prefer_mmap=views)
        self.makes_views = views and self.backend.name == "mmap"

    def open(self, ring: Ring, counters: Counters, *, in_order: bool) -> Self:
        """A copy with an engine, for the calling thread."""
        own, blocks = copy.copy(self), self._extents.blocks
        own._samples = self._samples.for_one_thread()
        engine = self.backend.open(ring, counters, in_order=in_order)
        own._engine = engine if blocks is None else Feeder(engine, self.files, blocks, self._config)
        return own

    def interrupt(self) -> None:
        self._engine.interrupt()

    def close(self) -> None:
        self._engine.close()

    def steps_in_chunk(self, schedule: Schedule, cursor: Cursor, steps: int) -> int:
        """How many of these steps fit into one chunk. A view cannot cross the end of a shard or of the data."""
        if self.makes_views:
            return max(1, min(steps, self._viewable(schedule, cursor).steps))
        return steps

    def start(self, schedule: Schedule, cursor: Cursor, steps: int, slot: NDArray[np.uint8]) -> Chunk:
        """Ask the engine for steps. Its chunks must be finished in the order they were started."""
        if self.makes_views:
            run = self._viewable(schedule, cursor)
            if steps <= run.steps:
                return self._view(run._replace(steps=steps), *schedule.draw(cursor, steps), slot)
        source_ids, sample_ids = schedule.draw(cursor, steps)
        placed = self._samples.place(source_ids, sample_ids)
        spans, skipped, row_stride = placed.spans, 0, self._output.row_tokens
        is_one_run = schedule.in_order and placed.segments is None and not self._samples.is_scattered
        is_one_run &= self._samples.widths[0] == self._output.stored_dtype.itemsize
        in_epoch = cursor.position + sample_ids.size <= schedule.epochs.size(cursor.epoch)
        if is_one_run and in_epoch and sample_ids[-1, -1] >= 0:
            # One span, placed as it lies in the pages of its file, so that even O_DIRECT reads it with no copy.
            start, stop = int(spans[0, 0]), int(spans[-1, 0] + spans[-1, 1])
            skipped, row_stride = self._extents.aligned_place(start), self._output.seq_len
            spans = np.array([[start, stop - start, skipped]], np.int64)
        extents = self._extents.extents(spans)
        bits = None if self._loss is None else self._loss.start(placed.spans, source_ids, slot, skipped)
        if bits is not None and bits.reads is not None and len(bits.reads.spans):
            extents = np.concatenate([extents, self._extents.extents(bits.reads.spans)])
        self._engine.submit(extents, slot)
        tokens = self._tokens(slot[skipped:], sample_ids, schedule.batch_size * row_stride, row_stride)
        return Chunk(Rows(tokens, sample_ids, source_ids, placed.segments), slot, placed=placed, pending_bits=bits)

    def finish(self, chunk: Chunk, delivery: Delivery) -> bool:
        """Wait for the rows, find their documents, and arrange to check their ids. Returns False if interrupted."""
        rows, placed = chunk.rows, chunk.placed
        if placed is not None:
            if not self._engine.wait():
                return False
            settle(rows.tokens, rows.source_ids, placed.filled, self._samples.widths)
            if chunk.pending_bits is not None:
                rows.loss_bits = chunk.pending_bits.finish()
        chunk.good_steps = len(rows.tokens)
        rows.check = IdCheck(self._highest[rows.source_ids], functools.partial(self._bad_token, rows.source_ids))
        if not delivery.checks_ids or (self._left_out and not self._left_out.pads_with_a_valid_id):
            chunk.good_steps = Writer(rows, self._output.seq_len).good_steps()
            if chunk.good_steps < len(rows.tokens):
                chunk.error = self._bad_token(rows.source_ids, rows, chunk.good_steps)
            rows.check = None
        if placed is not None:
            rows.segments = self._samples.segments(rows, placed)
            if self._left_out is not None:
                self._left_out.blank(rows, placed.spans)
        if self._sources is not None:  # so far they were editions, each of which is read as a source of its own
            rows.source_ids = self._sources[rows.source_ids]
        chunk.check_segments(self._output)
        if rows.loss_bits is not None:
            chunk.trained = Writer(rows, self._output.seq_len).count_targets(self._output.loss_pattern)
        return True

    def _bad_token(self, source_ids: NDArray[np.int64], rows: Rows, step: int) -> PlastError:
        """The error for the first id of a step that is out of range. Any thread may call this."""
        ids = rows.tokens[step].view(f"u{rows.tokens.itemsize}")
        row, column = np.argwhere(ids > self._highest[source_ids[step], None])[0]
        source, stored = int(source_ids[step, row]), rows.tokens[step, row, column]
        spans = self._samples.spans_of(source, int(rows.sample_ids[step, row]))
        token, own = np.concatenate([np.arange(*span) for span in spans])[column], self._samples.sources[source]
        return own.bad_token(int(token), int(stored.astype(own.dtype)), self._output.dtype)

    def _viewable(self, schedule: Schedule, cursor: Cursor) -> _Run:
        """The steps from the cursor on that lie wholly in one shard. There may be none."""
        seq_len, batch_size = self._output.seq_len, schedule.batch_size
        first_sample = cursor.position + schedule.rank * batch_size
        start = int(self._samples.first_tokens[0]) + first_sample * seq_len
        batch_tokens = (batch_size - 1) * seq_len + self._output.row_tokens
        step_tokens = schedule.stride * seq_len
        full_rows = schedule.rows_of(0).size(cursor.epoch) - self._samples.has_short_rows
        steps = (full_rows - first_sample - batch_size) // schedule.stride + 1
        if steps > 0:
            steps = min(steps, (self._extents.viewable(start) - batch_tokens) // step_tokens + 1)
        return _Run(start, batch_tokens, step_tokens, steps)

    def _view(
        self,
        run: _Run,
        source_ids: NDArray[np.int64],
        sample_ids: NDArray[np.int64],
        slot: NDArray[np.uint8],
    ) -> Chunk:
        assert isinstance(self._engine, MmapEngine)
        (shard, offset, _), width = self._extents.find(run.start), self._output.stored_dtype.itemsize
        mapped = self._engine.view(shard, offset, run.batch_tokens * width, run.step_tokens * width, run.steps)
        tokens = self._tokens(mapped, sample_ids, run.step_tokens, self._output.seq_len)
        return Chunk(Rows(tokens, sample_ids, source_ids, is_view=True), slot)

    def _tokens(self, memory: NDArray[np.uint8], ids: NDArray[np.int64], step_stride: int, row_stride: int) -> Any:
        dtype = self._output.stored_dtype
        strides = (step_stride * dtype.itemsize, row_stride * dtype.itemsize, dtype.itemsize)
        return np.ndarray((*ids.shape, self._output.row_tokens), dtype, memory, 0, strides)
