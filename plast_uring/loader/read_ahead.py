"""The background threads that keep the ring full."""

import collections
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..deliver import Batches, Delivery
from ..engine import Backend, Counters, Engine, Ring
from ..engine.ring import MAX_SLOTS
from ..errors import ArgumentError, PlastError
from ..order import Cursor, Schedule
from .chunks import Chunk, Reader
from .reader_count import ReaderCount

_MAX_CHUNK_ROWS = 16384  # bounds the memory for plans where rows are tiny
_MAX_TURN_ROWS = 2**17  # the same, where a chunk is one turn of a block shuffle, or is made of views
_VIEW_RINGS = 4  # a chunk of views spans so many times `ring_size`
_GROWTH = 4  # chunks start at one step, so that the first batch comes at once, and grow by this factor
_SLOW_STEP_S = 0.001  # a consumer that is faster than this makes its batches sooner than it could be handed them

_Outcome = tuple[Chunk, Batches] | BaseException


def steps_read_together(schedule: Schedule) -> int:
    """Those that a slot should hold, so that each block of a block shuffle is one read."""
    return schedule.steps_per_turn if schedule.steps_per_turn * schedule.batch_size <= _MAX_TURN_ROWS else 1


def _is_read(chunk: Chunk | Exception) -> bool:
    """Whether the engine has work to do for it."""
    return isinstance(chunk, Chunk) and not chunk.rows.is_view


class ReadAhead:
    """A thread that fills slots with steps, until it is stopped or fails. A subclass says how, and may add threads.

    Slots go round between two queues. No thread holds a reference to the loader, so dropping that stops them. While
    the consumer takes its time, they also make up to `steps_ahead` batches for it.
    """

    def __init__(self, delivery: Delivery, slots: list[NDArray[np.uint8]], steps_ahead: int) -> None:
        self._delivery = delivery
        # A SimpleQueue may be used from a finalizer, and Ctrl-C gets through while it waits.
        self._free: queue.SimpleQueue[NDArray[np.uint8] | int | None] = queue.SimpleQueue()  # or steps to make
        self._filled: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        for slot in slots:
            self._free.put(slot)
        self._current: tuple[Chunk, Batches] | None = None
        self._step = 0
        self._steps_ahead = steps_ahead
        self._slow_steps = 0
        self._last_taken = 0.0
        self._waited_s = 0.0
        self._sent: dict[int, Batches] = {}  # by the id of the slot, oldest first
        self._pid = os.getpid()
        self.stopped = False
        self._threads: dict[int, threading.Thread] = {}
        self._start_thread(0, functools.partial(self._begin, slots))

    def take(self) -> tuple[Batches, int, float]:
        """The batches with the next step, its number there, and the seconds waited. Use them before the next call."""
        waited = 0.0
        if self._steps_ahead and time.perf_counter() - self._last_taken > _SLOW_STEP_S:
            self._slow_steps += 1
            if self._slow_steps > self._steps_ahead // 2:
                self._slow_steps = 0
                self._free.put(self._steps_ahead)
        while self._current is None or self._step == self._current[0].good_steps:
            if self._current is not None:
                chunk = self._current[0]
                if chunk.error is not None:
                    self._current = None  # the error's traceback will hold the loader, which could then never end
                    raise chunk.error
                self._free.put(chunk.slot)
            started = time.perf_counter()
            item = self._filled.get()
            seconds = time.perf_counter() - started
            waited, self._waited_s = waited + seconds, self._waited_s + seconds
            if isinstance(item, BaseException):
                raise item
            self._current, self._step = item, 0
        self._step += 1
        if self._steps_ahead:
            self._last_taken = time.perf_counter()
        return self._current[1], self._step - 1, waited

    def stop(self) -> None:
        """Tell the threads to drain their reads and end. Safe from any thread, and to repeat."""
        if self._pid == os.getpid():
            self.stopped = True
            self._interrupt()
            self._free.put(None)
            self._filled.put(ArgumentError("the loader was closed while a batch was awaited"))

    def join(self, timeout_s: float | None = None) -> bool:
        """Stop, and wait until the ring is no longer written to. Returns whether that is so."""
        self.stop()
        if self._pid == os.getpid() and threading.current_thread() not in list(self._threads.values()):
            deadline = None if timeout_s is None else time.monotonic() + timeout_s
            for thread in self._each_thread():
                thread.join(None if deadline is None else deadline - time.monotonic())
        return not any(thread.is_alive() for thread in self._each_thread())

    def _each_thread(self) -> Iterator[threading.Thread]:
        """The first starts the others, so they are all known only once it has ended."""
        yield self._threads[0]
        yield from list(self._threads.values())[1:]

    def _start_thread(self, number: int, work: Callable[[], None]) -> None:
        thread = self._threads[number] = threading.Thread(
            target=self._run, args=(work,), name="plast_uring reader", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            del self._threads[number]
            raise

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._filled.put(error)
        finally:
            if self.stopped:
                self._sent.clear()

    def _begin(self, slots: list[NDArray[np.uint8]]) -> None:
        self._delivery.adopt(slots)
        self._work()

    def _work(self) -> None:
        raise NotImplementedError

    def _interrupt(self) -> None:
        """End a wait that `_work` may be in."""

    def _free_slot(self, *, wait: bool = True) -> NDArray[np.uint8] | None:
        """A slot that may be written; batches are made meanwhile. None once stopped, or where it must not wait."""
        while not self.stopped:
            try:
                slot = self._free.get(wait)
            except queue.Empty:
                return None
            if isinstance(slot, int):
                for batches in list(self._sent.values()):
                    slot = slot and batches.make_ahead(slot)
            elif slot is not None and not self.stopped:
                self._sent.pop(id(slot), None)
                self._delivery.reclaim(slot)
                return slot
        self._free.put(None)  # which wakes the next thread that waits
        return None

    def _send(self, chunk: Chunk) -> None:
        self._hand_over((chunk, self._delivery.send(chunk.slot, chunk.rows)))

    def _hand_over(self, outcome: _Outcome) -> None:
        if not isinstance(outcome, BaseException):
            self._sent[id(outcome[0].slot)] = outcome[1]
        self._filled.put(outcome)


class Prefetch(ReadAhead):
    """Reads tokens ahead from one cursor, on through later epochs.

    Each reader is a thread with an engine of its own. It takes a free slot and claims the next chunk. Where chunks
    begin does not depend on the readers, and a chunk or its error is handed over only after all earlier ones. So the
    consumer cannot tell how many readers there are. The first one starts the others.
    """

    def __init__(
        self,
        reader: Reader,
        backend: Backend,
        ring: Ring,
        delivery: Delivery,
        counters: list[Counters],
        schedule: Schedule,
        cursor: Cursor,
        steps_ahead: int,
        readers: int | str,
    ) -> None:
        self._reader = reader
        self._backend = backend
        self._ring = ring
        self._counters = counters  # by the reader's number. It grows as they come
        self._schedule = schedule
        # Another epoch may never come, and its blocks would have been fetched for nothing.
        self.only_epoch = cursor.epoch if reader.fetches and not schedule.repeat else None
        together = steps_read_together(schedule)
        self._slot_steps, slots = ring.slots(max(together, _MAX_CHUNK_ROWS // schedule.batch_size), together)
        if reader.makes_views and backend.name == "mmap":  # they take no room, and each chunk stalls the consumer
            rows = min(_VIEW_RINGS * backend.ring_size // reader.row_bytes, _MAX_TURN_ROWS)
            self._slot_steps, slots, steps_ahead = max(1, rows // schedule.batch_size), slots[:3], 0
        self._count = ReaderCount(readers, len(slots), reader.num_files)
        self._engines: dict[int, Engine] = {}
        self._busy_s = [0.0] * self._count.most
        self._lock = threading.Lock()  # for what follows
        self._cursor = cursor
        self._chunk_steps = 1
        self._claimed = self._handed_over = 0  # chunks
        self._early: dict[int, _Outcome] = {}  # by the chunk's number
        super().__init__(delivery, slots, steps_ahead)

    @property
    def had_several_readers(self) -> bool:
        return len(self._threads) > 1

    def _interrupt(self) -> None:
        for engine in list(self._engines.values()):
            engine.interrupt()

    def _work(self) -> None:
        self._reader.share_open_files(self._count.wanted)
        self._read(0, self._open(0, self._ring), self._reader.for_one_thread())

    def _work_beside(self, number: int) -> None:
        try:
            engine = self._open(number, self._ring.with_own_staging())
        except PlastError:  # the others do its work
            self._count.limit(number)
        else:
            self._read(number, engine, self._reader.for_one_thread(self._count.most))

    def _open(self, number: int, ring: Ring) -> Engine:
        with self._lock:
            self._counters.extend(Counters() for _ in range(len(self._counters), number + 1))
        return self._backend.open(ring, self._counters[number], in_order=self._schedule.in_order)

    def _read(self, number: int, engine: Engine, reader: Reader) -> None:
        self._engines[number] = engine
        started: collections.deque[tuple[int, Chunk | Exception]] = collections.deque()
        depth, good = 0, True
        try:
            while good and (started or number < self._count.wanted) and not self.stopped:
                slot = None if started else self._free_slot()
                began = time.perf_counter()
                if slot is not None:
                    started += self._start(engine, reader, slot)
                # A lone reader has more chunks behind the one that is awaited, which keeps the disk's queue full.
                while number == 0 and self._count.wanted == 1 and 0 < len(started) < depth and _is_read(started[-1][1]):
                    if (slot := self._free_slot(wait=False)) is None:
                        break
                    started += self._start(engine, reader, slot)
                if started:
                    good = self._finish(engine, reader, *started.popleft())
                    depth = min(depth * _GROWTH, MAX_SLOTS) if depth else 1
                self._busy_s[number] += time.perf_counter() - began
                if number == 0:
                    self._start_readers()
        finally:
            del self._engines[number]
            engine.close()

    def _start(self, engine: Engine, reader: Reader, slot: NDArray[np.uint8]) -> list[tuple[int, Chunk | Exception]]:
        """Claim the next chunk, if there is one, and ask the engine for it. It comes with its number."""
        schedule = self._schedule
        with self._lock:
            cursor = schedule.next_step(self._cursor)
            if self.only_epoch not in (None, cursor.epoch):
                return []
            # Chunks end on multiples of the slot's steps, where the blocks of a block shuffle end too.
            to_boundary = self._slot_steps - cursor.position // schedule.stride % self._slot_steps
            steps = min(self._chunk_steps, to_boundary, schedule.steps_left(cursor))
            steps = reader.steps_in_chunk(engine, schedule, cursor, steps)
            self._cursor = schedule.advance(cursor, steps)
            self._chunk_steps = min(self._chunk_steps * _GROWTH, self._slot_steps)
            number, self._claimed = self._claimed, self._claimed + 1
        try:
            return [(number, reader.start(engine, schedule, cursor, steps, slot))]
        except Exception as error:
            return [(number, error)]

    def _finish(self, engine: Engine, reader: Reader, number: int, chunk: Chunk | Exception) -> bool:
        """Hand over the chunk, or what went wrong with it, in its turn. Returns whether there is reason to read on."""
        outcome: _Outcome
        try:
            if isinstance(chunk, Exception):
                raise chunk
            if not reader.finish(engine, chunk, self._delivery):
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
        """Those that are wanted and missing. One that is no longer wanted ends by itself, after its next chunk."""
        self._count.review(self._waited_s, sum(self._busy_s))
        self._reader.share_open_files(max(self._count.wanted, len(self._engines)))
        for number in range(1, self._count.wanted):
            if not (self.stopped or (number in self._threads and self._threads[number].is_alive())):
                try:
                    self._start_thread(number, functools.partial(self._work_beside, number))
                except RuntimeError:  # the system allows no more threads
                    self._count.limit(number)
                    return
