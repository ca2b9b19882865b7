"""The threads that read token shards ahead."""

import collections
import functools
import threading
import time

import numpy as np
from numpy.typing import NDArray

from ..deliver import Delivery
from ..engine import Counters, Ring
from ..engine.ring import MAX_SLOTS
from ..errors import PlastError
from ..order import Cursor, Schedule
from .chunks import Chunk, ChunkReader
from .memory import MAX_TURN_ROWS, steps_read_together
from .read_ahead import Outcome, ReadAhead
from .reader_count import ReaderCount

_MAX_CHUNK_ROWS = 16384  # bounds the memory for extents where rows are tiny
_VIEW_RINGS = 4  # a chunk of views spans so many times the ring
_GROWTH = 4  # chunks start at one step, so that the first batch comes at once, and grow by this factor


def _is_read(chunk: Chunk | Exception) -> bool:
    """Whether the engine has work to do for it."""
    return isinstance(chunk, Chunk) and not chunk.rows.is_view


class Readers(ReadAhead):
    """Reads tokens ahead from one cursor, on through later epochs.

    Each reader is a thread with an engine of its own. It takes a free slot and claims the next chunk. Where chunks
    begin does not depend on the readers, and a chunk or its error is handed over only after all earlier ones. So the
    consumer cannot tell how many readers there are. The first one starts the others.
    """

    def __init__(
        self,
        chunks: ChunkReader,
        ring: Ring,
        delivery: Delivery,
        counters: list[Counters],
        schedule: Schedule,
        cursor: Cursor,
        readers: int | str,
    ) -> None:
        self._chunks = chunks
        self._ring = ring
        self._counters = counters  # by the reader's number. It grows as they come
        self._schedule = schedule
        # Another epoch may never come, and its blocks would have been fetched for nothing.
        self.only_epoch = cursor.epoch if chunks.fetches and not schedule.repeat else None
        together = steps_read_together(schedule)
        self._slot_steps, slots = ring.slots(max(together, _MAX_CHUNK_ROWS // schedule.batch_size), together)
        if chunks.makes_views:  # they take no room, and each chunk stalls the consumer
            rows = min(_VIEW_RINGS * ring.size // chunks.row_bytes, MAX_TURN_ROWS)
            self._slot_steps, slots = max(1, rows // schedule.batch_size), slots[:3]
        self._count = ReaderCount(readers, len(slots), len(chunks.files.paths))
        self._open_readers: dict[int, ChunkReader] = {}
        self._busy_s = [0.0] * self._count.most
        self._lock = threading.Lock()  # for what follows
        self._cursor = cursor
        self._chunk_steps = 1
        self._claimed = self._handed_over = 0  # chunks
        self._early: dict[int, Outcome] = {}  # by the chunk's number
        super().__init__(delivery, slots)

    @property
    def had_several_readers(self) -> bool:
        return len(self._threads) > 1

    def _interrupt(self) -> None:
        for reader in list(self._open_readers.values()):
            reader.interrupt()

    def _work(self) -> None:
        self._read(0, self._open(0, self._ring))

    def _work_beside(self, number: int) -> None:
        try:
            reader = self._open(number, self._ring.with_own_staging())
        except PlastError:  # the others do its work
            self._count.limit(number)
        else:
            self._read(number, reader)

    def _open(self, number: int, ring: Ring) -> ChunkReader:
        with self._lock:
            self._counters.extend(Counters() for _ in range(len(self._counters), number + 1))
        return self._chunks.open(ring, self._counters[number], in_order=self._schedule.in_order)

    def _read(self, number: int, reader: ChunkReader) -> None:
        self._open_readers[number] = reader
        started: collections.deque[tuple[int, Chunk | Exception]] = collections.deque()
        depth, good = 0, True
        try:
            while good and (started or number < self._count.wanted) and not self.stopped:
                slot = None if started else self._free_slot()
                began = time.perf_counter()
                if slot is not None:
                    started += self._start(reader, slot)
                # A lone reader has more chunks behind the one that is awaited, which keeps the disk's queue full.
                while number == 0 and self._count.wanted == 1 and 0 < len(started) < depth and _is_read(started[-1][1]):
                    if (slot := self._free_slot(wait=False)) is None:
                        break
                    started += self._start(reader, slot)
                if started:
                    good = self._finish(reader, *started.popleft())
                    depth = min(depth * _GROWTH, MAX_SLOTS) if depth else 1
                self._busy_s[number] += time.perf_counter() - began
                if number == 0:
                    self._start_readers()
        finally:
            del self._open_readers[number]
            reader.close()

    def _start(self, reader: ChunkReader, slot: NDArray[np.uint8]) -> list[tuple[int, Chunk | Exception]]:
        """Claim the next chunk and ask the engine for it. Returns it with its number, or nothing if none is left."""
        schedule = self._schedule
        with self._lock:
            cursor = schedule.next_step(self._cursor)
            if self.only_epoch not in (None, cursor.epoch):
                return []
            # Chunks end on multiples of the slot's steps, where the blocks of a block shuffle end too.
            to_boundary = self._slot_steps - cursor.position // schedule.stride % self._slot_steps
            steps = min(self._chunk_steps, to_boundary, schedule.steps_left(cursor))
            steps = reader.steps_in_chunk(schedule, cursor, steps)
            self._cursor = schedule.advance(cursor, steps)
            self._chunk_steps = min(self._chunk_steps * _GROWTH, self._slot_steps)
            number, self._claimed = self._claimed, self._claimed + 1
        try:
            return [(number, reader.start(schedule, cursor, steps, slot))]
        except Exception as error:
            return [(number, error)]

    def _finish(self, reader: ChunkReader, number: int, chunk: Chunk | Exception) -> bool:
        """Hand over the chunk, or what went wrong with it, in its turn. Returns whether there is reason to read on."""
        outcome: Outcome
        try:
            if isinstance(chunk, Exception):
                raise chunk
            if not reader.finish(chunk, self._delivery):
                return False
            outcome, good = (chunk, self._delivery.send(chunk.slot, chunk.rows)), chunk.error is None
        except Exception as error:
            outcome, good = error, False
        with self._lock:
            self._early[number] = outcome
            while self._handed_over in self._early:
                self._hand_over(self._early.pop(self._handed_over))
                self._handed_over += 1
        return good

    def _start_readers(self) -> None:
        """Start the readers that are wanted and missing. One that is no longer wanted ends after its next chunk."""
        self._count.review(self._waited_s, sum(self._busy_s))
        for number in range(1, self._count.wanted):
            if not (self.stopped or (number in self._threads and self._threads[number].is_alive())):
                try:
                    self._start_thread(number, functools.partial(self._work_beside, number))
                except RuntimeError:  # the system allows no more threads
                    self._count.limit(number)
                    return
