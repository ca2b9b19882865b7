"""Steps, epochs and ranks over the one global order."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..arguments import MAX_INT
from . import _shuffle
from .epochs import Cursor, Edition, Epochs

_COUNTED_AT_ONCE = 2**18


@dataclass(frozen=True)
class Schedule:
    """Which samples one rank takes at each step. Each epoch has every sample of every source once.

    The shuffle orders windows. A window is one sample or, with `max_seq_len`, `parts` consecutive ones.
    """

    batch_size: int
    rank: int
    world_size: int
    shuffle: str | bool  # "full", "block" or False
    seed: int
    block_samples: int  # in windows
    lanes: int
    repeat: bool
    drop_last: bool
    editions: Sequence[Sequence[Edition]] = ((Edition(0, MAX_INT, MAX_INT, 0),),)  # of each source
    names: Sequence[str] = ("",)  # the sources are laid end to end in the order of these
    parts: int = 1
    every: int = 1  # this reader takes one step in so many, and leaves the others to readers like it

    @cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def stride(self) -> int:
        """The positions from one of this reader's steps to its next."""
        return self.global_batch * self.every

    @cached_property
    def epochs(self) -> Epochs:
        """The size of each epoch, in rows."""
        return Epochs((first, int(own[-1, 0]) * self.parts) for first, own in zip(*self._table, strict=True))

    @property
    def in_order(self) -> bool:
        """Whether this rank's steps follow one another in the stream."""
        return self.shuffle is False and self.stride == self.batch_size and len(self.editions) == 1

    @property
    def steps_per_turn(self) -> int:
        """The steps in which every lane walks one block. Read together, they make one large read of each block."""
        steps, rest = divmod(self.block_samples * self.parts * self.lanes, self.stride)
        return steps if self.shuffle == "block" and not rest else 1

    @property
    def ranks_per_lane(self) -> int:
        """Under block shuffle, how many ranks read from each block."""
        return min(self.world_size, self.global_batch // math.gcd(self.global_batch, self.lanes))

    @property
    def known_from(self) -> int:
        """The first position whose samples can be worked out. See `Steps.known`."""
        return 0

    def of_all_ranks(self, global_batch: int) -> Self:
        """This schedule as seen by a single rank that takes whole global batches."""
        return dataclasses.replace(self, batch_size=global_batch, rank=0, world_size=1, every=1)

    def steps_in(self, epoch: int) -> int:
        rows = self.epochs.size(epoch)
        return max(self.repeat, rows // self.global_batch if self.drop_last else -(-rows // self.global_batch))

    def steps_left(self, cursor: Cursor) -> int:
        """The steps that begin in this epoch. With `repeat` there is always one."""
        left = self.epochs.size(cursor.epoch) - cursor.position
        if self.drop_last and not self.repeat:
            left -= left % self.global_batch
        return -(-left // self.stride)

    def has_padding_rows(self, cursor: Cursor) -> bool:
        """Whether this epoch, or one of today's size, ends in a step that the samples do not fill."""
        left = (self.epochs.size(cursor.epoch) - cursor.position, self.epochs.size(MAX_INT))
        return not (self.drop_last or self.repeat) and any(rows % self.global_batch for rows in left)

    def at(self, total: int) -> Cursor:
        """The place after so many rows of all epochs."""
        return self.epochs.cursor(total)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        position, size = cursor.position + steps * self.stride, self.epochs.size(cursor.epoch)
        if position >= size and self.repeat:
            return self.at(self.epochs.total(Cursor(cursor.epoch, position)))
        return Cursor(cursor.epoch, min(position, size))

    def after(self, cursor: Cursor, steps: int) -> Cursor:
        """Like `advance`, but on through later epochs, in as many loops as the steps take."""
        if not self.repeat and steps > (left := self.steps_left(cursor)):
            epoch, earlier = self._steps.cursor(self._steps.total(Cursor(cursor.epoch + 1, steps - left - 1)))
            cursor, steps = Cursor(epoch, 0), earlier + 1
        return self.advance(cursor, steps)

    def steps_between(self, start: Cursor, stop: Cursor) -> int:
        """The steps from `start` on that begin before `stop`."""
        if self.repeat:
            return -((self.epochs.total(start) - self.epochs.total(stop)) // self.stride)
        if start.epoch == stop.epoch:
            return min(self.steps_left(start), -((start.position - stop.position) // self.stride))
        whole = self._steps.total(Cursor(stop.epoch, 0)) - self._steps.total(Cursor(start.epoch + 1, 0))
        return self.steps_left(start) + whole + self.steps_between(Cursor(stop.epoch, 0), stop)

    def next_step(self, cursor: Cursor) -> Cursor:
        """Where the next step begins: here, or at the start of the next epoch if this one is used up."""
        if self.steps_left(cursor):
            return cursor
        return Cursor(self._steps.cursor(self._steps.total(Cursor(cursor.epoch + 1, 0))).epoch, 0)

    def recut(self, cursor: Cursor, parts: int) -> Cursor:
        """Convert a cursor after a change of `seq_len`. Before the change, each window was cut into `parts` rows.

        The result is the first place in this schedule from which no token is repeated.
        """
        if parts == self.parts:
            return cursor
        first, width, rows = self._open_windows(cursor, parts)
        begun = -(-rows // width)
        return self.advance(Cursor(cursor.epoch, first * self.parts + -(-begun * self.parts // parts) * width), 0)

    def epochs_begun(self, cursor: Cursor) -> list[int]:
        """For each source, the first epoch of which nothing was handed out."""
        return [cursor.epoch + bool(cursor.position)] * len(self.editions)

    def drawn(self, cursor: Cursor) -> list[int]:
        """The rows that each source has given before a cursor. Inside an epoch they have to be counted."""
        whole = cursor.position == self.epochs.size(cursor.epoch)
        start = Cursor(cursor.epoch + whole, 0)
        drawn = np.array([self.rows_of(source).total(start) for source in range(len(self.editions))])
        for first in range(0, 0 if whole else cursor.position, _COUNTED_AT_ONCE):
            reader = self.of_all_ranks(min(_COUNTED_AT_ONCE, cursor.position - first))
            sources = self.sources[reader.draw(Cursor(cursor.epoch, first), 1)[0]]
            drawn += np.bincount(sources[sources >= 0], minlength=len(drawn))
        return [int(rows) for rows in drawn]

    def rows_of(self, source: int) -> Epochs:
        """The sizes of one source's epochs."""
        return Epochs((own.first_epoch, min(own.rows, own.windows * self.parts)) for own in self.editions[source])

    def first_window(self, edition: int) -> int:
        """Where an edition begins among the windows that are cut into blocks, in the last epoch that has it."""
        for own in self._table[1][::-1]:
            for place in np.flatnonzero(own[:, 2] == edition).tolist():
                return int(own[place - 1, 0]) if place else 0
        return 0

    @cached_property
    def sources(self) -> NDArray[np.int64]:
        """The source of each edition, by its number. Padding rows have the edition -1, and so the source -1."""
        owners = {edition.number: source for source, own in enumerate(self.editions) for edition in own}
        return np.array([owners.get(number, -1) for number in range(max(owners) + 2)], np.int64)

    def draw(self, cursor: Cursor, steps: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The editions and the samples of this rank's rows, as [steps, batch_size]. Padding rows have -1 in both."""
        first_epochs, editions = self._table
        return _shuffle.draw(
            np.array(first_epochs, np.int64),
            editions,
            self.shuffle,
            self.seed,
            self.block_samples,
            self.lanes,
            self.parts,
            cursor.epoch,
            cursor.position + self.rank * self.batch_size,
            steps,
            self.batch_size,
            self.stride,
            self.repeat,
        )

    def _open_windows(self, cursor: Cursor, parts: int) -> tuple[int, int, int]:
        """The windows in progress at a cursor: the first, how many there are, and the rows taken from them so far."""
        width = self.lanes if self.shuffle == "block" else 1
        first = cursor.position // (width * parts) * width
        return first, max(1, min(width, self._windows_in(cursor.epoch) - first)), cursor.position - first * parts

    def _windows_in(self, epoch: int) -> int:
        return self.epochs.size(epoch) // self.parts

    @cached_property
    def _steps(self) -> Epochs:
        return Epochs((first, self.steps_in(first)) for first in self._table[0])

    @cached_property
    def _table(self) -> tuple[list[int], NDArray[np.int64]]:
        """The epochs at which any size changes, and the editions from each of them on, as `_shuffle.draw` has them."""
        firsts = sorted({edition.first_epoch for edition in itertools.chain(*self.editions)})
        by_name = [own for _, own in sorted(zip(self.names, self.editions, strict=True))]
        serving = [[max(e for e in own if e.first_epoch <= first)[1:] for own in by_name] for first in firsts]
        table = np.array(serving, np.int64)
        table[:, :, 0] = table[:, :, 0].cumsum(axis=1)
        return firsts, table
