"""The producer for token shards: a cursor in the global order, and the batch that stands there."""

import contextlib
import dataclasses
import errno
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..deliver import Batches, Delivery
from ..engine import Counters, Ring
from ..order import Cursor, History
from . import advice, memory, state
from .chunks import Chunk, ChunkReader
from .producer import Producer
from .readers import Readers
from .resume import packed_as, resumed
from .steps import START, Steps


class ShardProducer(Producer[Cursor]):
    _read_ahead: Readers | None

    def __init__(self, steps: Steps) -> None:
        config, layouts = steps.settings.config, [source.layout for source in steps.samples.sources]
        self.steps = steps
        self._chunks = ChunkReader(steps)
        self._counters: list[Counters] = []  # one for each reader
        self._own_counters = Counters()  # of batch_at
        self._named_at: int | None = None  # the batches handed out when set_epoch or seek last named the epoch
        self._has_skipped = False
        self._trained_before = np.zeros(len(steps.data.sources), np.int64)  # by source, before the chunk in hand
        self._trained_in_hand: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None  # each row's source and count
        self._order_was_judged = False
        # Blocks are fetched and decoded by threads of their own, within limits that each further reader would multiply.
        readers = config.readers if all(layout.in_place for layout in layouts) else 1
        ring_size = memory.ring_bytes(layouts, steps.schedule, steps.output, config)
        super().__init__(steps.settings, steps.output, START, ring_size, readers)
        if self._chunks.makes_views:
            self._steps_ahead = 0
        _warn(advice.on_arguments(steps))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trained_before": self._trained(), "_trained_in_hand": None}

    @property
    def backend(self) -> str:
        return self._chunks.backend.name

    @property
    def epoch(self) -> int:
        return self.position.epoch

    def settled(self) -> dict[str, Any]:
        return {"packing": self.steps.packing, "repeat": self.steps.schedule.repeat, "order": self.steps.order}

    def steps_per_epoch(self) -> int:
        return self.steps.schedule.steps_in(self.epoch)

    def steps_left(self) -> int:
        return self.steps.schedule.steps_left(self.position)

    def begin_loop(self) -> None:
        """If the epoch is used up, go to the next one, unless `set_epoch` or `seek` has just chosen this one."""
        if not self._order_was_judged:  # only now, since a loaded state may have named another order
            self._order_was_judged = True
            _warn(advice.on_order(self.steps, self.position))
        if self._named_at != self.handed_out:
            self._go_to(self.steps.schedule.next_step(self.position))

    def seek(self, step: int) -> None:
        self._jump(self.steps.within_epoch(self.epoch, step, self.steps_per_epoch()))
        self._named_at = self.handed_out

    def samples_before(self) -> int:
        return self.steps.position(self.position)

    def seek_samples(self, samples: int) -> None:
        cursor = self.steps.at_position(samples)
        self.steps.check_padding(cursor)
        self._jump(cursor)

    def skip(self, steps: int) -> None:
        schedule = self.steps.schedule
        steps = arguments.integer(
            "steps", steps, 0, (arguments.MAX_INT // 2 - self.position.position) // schedule.stride
        )
        self._has_skipped = True
        self._jump(schedule.after(self.position, steps))

    def finish_epoch(self) -> None:
        """Count the rest of the epoch as handed out: copies of this loader took it."""
        self._go_to(self.steps.schedule.advance(self.position, self.steps_left()))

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
        if epoch != self.epoch and self.steps.blend is None:
            self._jump(Cursor(epoch, 0))
        self._named_at = self.handed_out

    def state_dict(self) -> dict[str, Any]:
        return self.steps.save(self.position)

    def load_state_dict(self, state_dict: Mapping[str, Any], spread: int = 0) -> None:
        saved = state.read(state_dict)
        steps = packed_as(self.steps, saved) if self.settings.packing == "auto" else self.steps
        steps, cursor = resumed(steps, saved, spread=spread)
        chunks = self._chunks if _reads_alike(steps, self.steps) else ChunkReader(steps)
        if steps.output != self.output:
            self.close()
            self._set_output(steps.output)
        if cursor.epoch != self.epoch:  # if it is the same it stays named: some trainers call set_epoch first
            self._named_at = None
        self.move(cursor)
        self.steps, self._chunks = steps, chunks
        _warn(advice.on_resume(steps))

    def take_turns(self, first: int, every: int) -> None:
        """Be one of `every` copies that take the steps in turn, and begin `first` steps from here."""
        schedule = self.steps.schedule
        self.move(dataclasses.replace(schedule, every=1).advance(self.position, first))
        self.steps = dataclasses.replace(self.steps, schedule=dataclasses.replace(schedule, every=every))

    def stats(self) -> dict[str, Any]:
        values = np.sum([counters.values for counters in (self._own_counters, *self._counters)], axis=0)
        totals = super().stats() | dict(zip(Counters.NAMES, values.tolist(), strict=True))
        totals["checked"] = self._chunks.is_checked
        if self.steps.names:
            drawn = self.steps.schedule.drawn(self.position)
            totals["sources"] = {name: self._given_by(i, drawn[i]) for i, name in enumerate(self.steps.names)}
        if self.output.loss_bytes:
            trained = self._trained().tolist()
            totals["trained_tokens"] = sum(trained)
            for name, count in zip(self.steps.names, trained, strict=False):
                totals["sources"][name]["trained_tokens"] = count
        return totals

    def _trained(self) -> NDArray[np.int64]:
        """By source, the tokens with loss in the batches that were handed out."""
        before, taken = self._trained_before, self._hand.taken
        if self._trained_in_hand is None or not taken:
            return before
        sources, counts = (column[:taken].ravel() for column in self._trained_in_hand)
        return before + np.bincount(np.maximum(sources, 0), counts, len(before)).astype(np.int64)

    def _hold(self, start: Cursor, batches: Batches | None = None, steps: int = 0) -> None:
        trained = self._trained()
        super()._hold(start, batches, steps)
        self._trained_before = trained

    def _start_of(self, chunk: Chunk, position: Cursor) -> Cursor:
        self._trained_in_hand = None if chunk.trained is None else (chunk.rows.source_ids, chunk.trained)
        return position

    def _given_by(self, source: int, rows: int) -> dict[str, Any]:
        epochs = self.steps.schedule.rows_of(source)
        epoch, position = epochs.cursor(rows)
        tokens = self.steps.samples.tokens_in(source, rows)
        return {
            "samples": rows,
            "tokens": tokens,
            "epochs": (epoch * epochs.size(epoch) + position) / epochs.size(epoch),
        }

    def _jump(self, cursor: Cursor) -> None:
        """Move where the caller asked. In a new run that has taken no batch, the earlier steps count as taken."""
        steps, schedule, before = self.steps, self.steps.schedule, self.position
        if self.handed_out or steps.is_resumed or self._has_skipped:
            history = steps.history.moved(schedule, before, cursor)
        else:
            history = History.begun(schedule, START)
            history = history.going_on(schedule, history.step_at(schedule, cursor), cursor)
        if cursor.epoch != before.epoch:
            self._named_at = None
        self._go_to(cursor)
        self.steps = dataclasses.replace(steps, history=history)

    def _go_to(self, cursor: Cursor) -> None:
        """Move to a cursor. What was read ahead is kept if the next step stays the same."""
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


def _reads_alike(one: Steps, other: Steps) -> bool:
    """Whether a `ChunkReader` for one serves the other."""
    fields = ("shuffle", "block_samples", "lanes", "parts", "editions")
    return one.samples is other.samples and all(getattr(one.schedule, f) == getattr(other.schedule, f) for f in fields)


def _warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=4)
