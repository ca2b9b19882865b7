"""The producer for token shards: a cursor in the global order, and the batch that stands there."""

import contextlib
import dataclasses
import errno
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..deliver import Delivery
from ..engine import Counters, Ring
from ..order import Cursor
from . import memory
from .chunks import ChunkReader
from .producer import Producer
from .readers import Readers
from .steps import Steps


class ShardProducer(Producer[Cursor]):
    _read_ahead: Readers | None

    def __init__(self, steps: Steps) -> None:
        config, layouts = steps.settings.config, [source.layout for source in steps.samples.sources]
        self.steps = steps
        self._chunks = ChunkReader(steps)
        self._counters: list[Counters] = []  # one for each reader
        self._own_counters = Counters()  # of batch_at
        self._named_at: int | None = None  # the batches handed out when set_epoch or seek last named the epoch
        # Blocks are fetched and decoded by threads of their own, within limits that each further reader would multiply.
        readers = config.readers if all(layout.in_place for layout in layouts) else 1
        ring_size = memory.ring_bytes(layouts, steps.schedule, steps.output, config)
        super().__init__(steps.settings, steps.output, Cursor(0, 0), ring_size, readers)
        if self._chunks.makes_views:
            self._steps_ahead = 0

    @property
    def backend(self) -> str:
        return self._chunks.backend.name

    @property
    def epoch(self) -> int:
        return self.position.epoch

    def steps_per_epoch(self) -> int:
        return self.steps.schedule.steps_per_epoch

    def steps_left(self) -> int:
        return self.steps.schedule.steps_left(self.position)

    def begin_loop(self) -> None:
        """A loop that begins at the end of an epoch is the next one, unless this epoch has just been named."""
        if self._named_at != self.handed_out:
            self._go_to(self.steps.schedule.next_step(self.position))

    def seek(self, step: int) -> None:
        self._go_to(self.steps.within_epoch(self.epoch, step, self.steps_per_epoch()))
        self._named_at = self.handed_out

    def batch_at(self, step: int) -> Any:
        """Read in the calling thread, and through a ring of its own."""
        schedule, cursor = self.steps.schedule, self.steps.within_epoch(self.epoch, step, self.steps_per_epoch() - 1)
        delivery = Delivery(self.output, self.settings.target)
        ring = memory.ring_for_one_step(self._ring_size, self.output, schedule.batch_size)
        with contextlib.closing(self._chunks.open(ring, self._own_counters, in_order=False)) as reader:
            chunk = reader.start(schedule, cursor, 1, ring.slots(1)[1][0])
            reader.finish(chunk, delivery)
        if chunk.error is not None:
            raise chunk.error
        return delivery.send(chunk.slot, chunk.rows).batch(0)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch and not self.steps.names:
            self._go_to(Cursor(epoch, 0))
        self._named_at = self.handed_out

    def state_dict(self) -> dict[str, Any]:
        return self.steps.save(self.position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        steps, cursor = self.steps.load(state_dict)
        if cursor.epoch != self.epoch:  # if it is the same it stays named: some trainers call set_epoch first
            self._named_at = None
        self.move(cursor)
        self.steps = steps

    def take_turns(self, first: int, every: int) -> None:
        """Be one of `every` copies that take the steps in turn, and begin `first` steps from here."""
        schedule = self.steps.schedule
        self.move(dataclasses.replace(schedule, every=1).advance(self.position, first))
        self.steps = dataclasses.replace(self.steps, schedule=dataclasses.replace(schedule, every=every))

    def stats(self) -> dict[str, Any]:
        values = np.sum([counters.values for counters in (self._own_counters, *self._counters)], axis=0)
        totals = super().stats() | dict(zip(Counters.NAMES, values.tolist(), strict=True))
        if self.steps.names:
            samples, drawn = self.steps.samples, self.steps.schedule.drawn(self.position.position)
            totals["sources"] = {
                name: {"samples": rows, "tokens": samples.tokens_in(i, rows), "epochs": rows / samples.counts[i]}
                for i, (name, rows) in enumerate(zip(self.steps.names, drawn, strict=True))
            }
        return totals

    def _go_to(self, cursor: Cursor) -> None:
        """Keeps what was read ahead, if the next step stays the same."""
        next_step, before = self.steps.schedule.next_step, self.position
        if next_step(cursor) != next_step(before):
            self.move(cursor)
        elif cursor != before:  # between the end of an epoch and the start of the next, where a chunk ends too
            self._hold(cursor)

    def _next_chunk(self) -> bool:
        if not self.steps_left():
            self._named_at = None
            self.begin_loop()
            return False
        if self._read_ahead is not None and self._read_ahead.only_epoch not in (None, self.epoch):
            self.stop()
        try:
            return super()._next_chunk()
        except OSError as error:
            several = self._read_ahead is not None and self._read_ahead.had_several_readers
            if error.errno not in (errno.EMFILE, errno.ENFILE) or not several:
                raise
        self._readers = 1  # they took the last descriptors from one another, and one alone makes do with fewer
        self.stop()
        return super()._next_chunk()

    def _start_reading(self, delivery: Delivery, ring: Ring, position: Cursor) -> Readers:
        return Readers(self._chunks, ring, delivery, self._counters, self.steps.schedule, position, self._readers)

    def _advance(self, start: Cursor, steps: int) -> Cursor:
        return self.steps.schedule.advance(start, steps)
