"""What a loader holds in one process: the ring, the way to the device, and the threads that fill them."""

import errno
import threading

from ..deliver import Batches, Delivery, GpuDelivery, Output, Target, table_bytes
from ..engine import Backend, Counters, Ring
from ..order import Cursor, Schedule
from .chunks import Reader
from .read_ahead import Prefetch, ReadAhead

_AHEAD_STEPS = 16
_AHEAD_BYTES = 16 * 2**20
_CLOSE_TIMEOUT_S = 5.0  # past this a hung disk keeps its thread and the ring, and the program goes on


class BasePipeline:
    """Allocates once, at the first batch. It holds no reference to its loader, whose end closes it."""

    def __init__(self, output: Output, target: Target, ring_size: int, row_bytes: int, readers: int | str = 1) -> None:
        self._output = output
        self._target = target
        self._ring_size = ring_size
        self._row_bytes = row_bytes
        self._readers = readers
        self._memory: tuple[Delivery, Ring] | None = None
        self._prefetch: ReadAhead | None = None
        self._ended = False

    def stop(self) -> None:
        """Discard what was read ahead. Safe from any thread."""
        if (prefetch := self._prefetch) is not None:
            prefetch.stop()

    def close(self) -> None:
        prefetch, memory = self._prefetch, self._memory
        self._prefetch = self._memory = None
        # If the thread lives on, it holds the delivery, which is released when the thread lets go of it.
        if memory is not None and (prefetch is None or prefetch.join(_CLOSE_TIMEOUT_S)):
            memory[0].close()

    def end(self) -> None:
        """The loader is gone or, if it is still used after this, the program is exiting."""
        self._ended = True
        self.close()

    def dismiss_daemon(self) -> None:
        """At exit, end a daemon thread that still takes batches. Python reports every exception but this one."""
        if self._ended and threading.current_thread().daemon:
            raise SystemExit

    def _idle_memory(self, schedule: Schedule) -> tuple[Delivery, Ring]:
        """For a new thread, once the last one has ended."""
        self.dismiss_daemon()
        if self._prefetch is not None:
            self._prefetch.join()
        self._memory = self._memory or self._allocate(schedule)
        return self._memory

    def _steps_ahead(self, schedule: Schedule) -> int:
        """How many batches may be made on the host before they are asked for."""
        output = self._output
        batch_bytes = max(1, len(output.patterns)) * schedule.batch_size * output.seq_len * output.dtype.itemsize
        return 0 if self._target.gpu is not None else min(_AHEAD_STEPS, max(1, _AHEAD_BYTES // batch_bytes))

    def _allocate(self, schedule: Schedule) -> tuple[Delivery, Ring]:
        batch_bytes, size = schedule.batch_size * self._row_bytes, self._ring_size
        if self._target.gpu is None:
            delivery = Delivery(self._output, self._target)
        else:
            delivery = GpuDelivery(self._output, self._target, schedule.batch_size)
            # The tables come on top, so that as many tokens are read ahead. Little of their room is ever used.
            table = table_bytes(self._output, schedule.batch_size)
            size, batch_bytes = size + size * min(table, 2 * batch_bytes) // batch_bytes, batch_bytes + table
        readers = self._readers if isinstance(self._readers, int) else 1  # those of "auto" make do with the ring
        return delivery, Ring(size, batch_bytes, delivery.allocate, readers)


class Pipeline(BasePipeline):
    """For token shards."""

    _prefetch: Prefetch | None

    def __init__(
        self,
        reader: Reader,
        backend: Backend,
        counters: list[Counters],
        output: Output,
        target: Target,
        readers: int | str,
    ) -> None:
        super().__init__(output, target, backend.ring_size, reader.row_bytes, readers)
        self._reader = reader
        self._backend = backend
        self._counters = counters

    def take(self, schedule: Schedule, cursor: Cursor) -> tuple[Batches, int, float]:
        """The next step, as `Prefetch.take` gives it. After `stop`, reading starts again at the cursor."""
        if self._prefetch is None or self._prefetch.stopped or self._prefetch.only_epoch not in (None, cursor.epoch):
            delivery, ring = self._idle_memory(schedule)
            ahead = self._steps_ahead(schedule)
            self._prefetch = Prefetch(
                self._reader, self._backend, ring, delivery, self._counters, schedule, cursor, ahead, self._readers
            )
        try:
            return self._prefetch.take()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or not self._prefetch.had_several_readers:
                raise
        self._readers = 1  # they took the last descriptors from one another, and one alone makes do with fewer
        self.stop()
        return self.take(schedule, cursor)

    def one_step(self, schedule: Schedule, cursor: Cursor, counters: Counters) -> list[object]:
        """The fields of a step, read in the calling thread and through a ring of its own."""
        delivery = Delivery(self._output, self._target)
        batch_bytes = schedule.batch_size * self._reader.row_bytes
        ring = Ring(min(self._backend.ring_size, 8 * batch_bytes), batch_bytes, delivery.allocate)
        engine = self._backend.open(ring, counters, in_order=False)
        try:
            reader = self._reader.for_one_thread()
            chunk = reader.start(engine, schedule, cursor, 1, ring.slots(1)[1][0])
            reader.finish(engine, chunk, delivery)
        finally:
            engine.close()
        if chunk.error is not None:
            raise chunk.error
        return delivery.send(chunk.slot, chunk.rows).fields(0)
